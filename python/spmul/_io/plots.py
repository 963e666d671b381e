"""Writes matplotlib's figures."""

from pathlib import Path
from typing import Any

from spmul._core.errors import choose
from spmul._core.extras import require
from spmul._io.atomic import check_destination, replacing


def check_plot(path: Path | None, *, new_folder: Path | None = None) -> None:
    """Fails before the work that makes the figure. By the end of that, `new_folder` will exist."""
    if path is not None:
        if new_folder is None or new_folder.exists() or path.resolve().parent != new_folder.resolve():
            check_destination(path)
        choose("the plot's ending", path.suffix.lower(), dict.fromkeys((".png", ".svg", ".pdf")))
        require("matplotlib", "a plot")


def save_plot(figure: Any, path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
