"""What the commands for Hugging Face models share."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from spmul.cli._terminal import messages, note

Model = Annotated[str, typer.Argument(help="A folder, or the name of a model on Hugging Face.")]
Images = Annotated[Path | None, typer.Option(help="A folder of images, for a vision model.")]
Context = Annotated[int | None, typer.Option(help="The tokens in one window. By default 1024, or the model's limit.")]
Column = Annotated[list[str] | None, typer.Option(help="The column of --text to read. Repeat it to join several.")]

TEXT_HELP = "a file of text, JSON Lines, CSV or Parquet, or the data set NAME[:CONFIG[:SPLIT]]."


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        messages.print(record.getMessage(), style=style, soft_wrap=True)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Prints warnings as notes, and what `spmul.models` logs, such as the data that it read."""
    log = logging.getLogger("spmul.models")
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        log.addHandler(printer := _Printer())
        undo.callback(log.removeHandler, printer)
        yield
