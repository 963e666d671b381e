"""How the commands talk: results go to stdout, and notes and progress to stderr."""

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

results = Console(highlight=False)
messages = Console(stderr=True, highlight=False)


def note(text: str) -> None:
    messages.print(text, style="yellow", markup=False, soft_wrap=True)


def progress() -> Progress:
    """A bar that disappears when it is done, and is never drawn into a file."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=messages, transient=True, disable=not messages.is_terminal)


def table(*headings: str, labels: int = 1, title: str | None = None) -> Table:
    """A table whose first `labels` columns are text, and whose others are figures."""
    made = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        made.add_column(heading, justify="left" if index < labels else "right", overflow="fold")
    return made


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
