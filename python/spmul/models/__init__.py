"""Prunes Hugging Face models to 2:4, loads them with packed layers, and shows what that cost and gained."""

from spmul._core.extras import require as _require

_require("transformers", "spmul.models")
_require("torch", "spmul.models")

from spmul.models._evaluate import Evaluation, Figures, evaluate  # noqa: E402
from spmul.models._generate import generate  # noqa: E402
from spmul.models._load import load  # noqa: E402
from spmul.models._pruning.prune import PruneReport, prune  # noqa: E402

__all__ = ["Evaluation", "Figures", "PruneReport", "evaluate", "generate", "load", "prune"]
