"""`spmul convert`."""

from pathlib import Path
from typing import Annotated

import typer

from spmul._core.extras import require
from spmul.cli._model_options import Model, reporting
from spmul.cli._options import OUT_FLAGS
from spmul.cli._terminal import messages, results, size_text


def convert(
    model: Model,
    out: Annotated[Path, typer.Option(*OUT_FLAGS, help="A new or empty folder.")],
    format: Annotated[str, typer.Option(help="packed; or dense, which any other tool can load.")] = "packed",
) -> None:
    """Rewrite a pruned model as a packed or a dense folder, with no change to a value."""
    models = require("spmul.models", "spmul convert")
    with reporting(), messages.status("Converting"):
        layers = models.convert(model, out, format=format)
    size = size_text(sum(path.stat().st_size for path in out.glob("*.safetensors")))
    results.print(
        f"Wrote {out} ({size}), a {format} folder with {len(layers)} 2:4 layers.", markup=False, soft_wrap=True
    )
