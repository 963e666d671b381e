"""Prunes Hugging Face models to 2:4, loads them with packed layers, and shows what that cost and gained.

Importing this module lets transformers' `from_pretrained` and `save_pretrained` handle packed models.
"""

from spmul._core.extras import require as _require

_require("transformers", "spmul.models")
_require("torch", "spmul.models")

from spmul.models import _plugin  # noqa: E402
from spmul.models._convert import convert  # noqa: E402
from spmul.models._evaluate import Evaluation, Figures, evaluate  # noqa: E402
from spmul.models._generate import generate  # noqa: E402
from spmul.models._load import load  # noqa: E402
from spmul.models._outputs import Comparison  # noqa: E402
from spmul.models._pruning.prune import PruneReport, prune  # noqa: E402
from spmul.models._recovery.recover import RecoverReport, recover  # noqa: E402

_plugin.register()

__all__ = [
    "Comparison",
    "Evaluation",
    "Figures",
    "PruneReport",
    "RecoverReport",
    "convert",
    "evaluate",
    "generate",
    "load",
    "prune",
    "recover",
]
