"""How the commands talk: results go to stdout, and notes and progress to stderr.

Names, replies and generated text come from strangers, and a terminal obeys the control characters in them. So whatever
a command or a library prints has them spelled out, as in `\\x1b`, and brackets are never taken for rich's markup.
"""

import re
import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.file_proxy import FileProxy
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

# All but tabs and line ends. A surrogate stands for a raw byte of a file's name, which may be a control too.
_CONTROL = re.compile(r"(?![\t\n]|\r\n)[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# How tqdm, which draws the hub's downloads, starts a write: back to the line's start, or up to an earlier bar.
_BAR_MOVE = re.compile(r"\r|(?:\x1b\[A)+\Z")


def escaped(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _EscapingConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escaped(text), **options)  # Before the layout, so that a column is wide enough.

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=escaped(segment.text))


results = _EscapingConsole(highlight=False, markup=False, emoji=False)
messages = _EscapingConsole(stderr=True, highlight=False, markup=False, emoji=False)


class _EscapingStream(FileProxy):
    """Rich writes its own colours to the stream behind a `FileProxy`, and leaves one in place while it draws a bar."""

    def __init__(self, stream: Any, *, has_bars: bool) -> None:
        super().__init__(messages, getattr(stream, "rich_proxied_file", stream))
        self._has_bars = has_bars

    @property
    def encoding(self) -> Any:  # type: ignore[override]
        return getattr(self.rich_proxied_file, "encoding", None)

    def write(self, text: str) -> int:
        start = move.end() if self._has_bars and (move := _BAR_MOVE.match(text)) else 0
        self.rich_proxied_file.write(text[:start] + escaped(text[start:]))
        return len(text)

    def flush(self) -> None:
        if not self.rich_proxied_file.closed:
            self.rich_proxied_file.flush()


def escape_all_output() -> None:
    """From now on, `print`, warnings and logs are escaped as the two consoles are."""
    if sys.stdout and sys.stderr:  # Python has no stream for a descriptor that the shell closed.
        sys.stdout, sys.stderr = _EscapingStream(sys.stdout, has_bars=False), _EscapingStream(sys.stderr, has_bars=True)


def note(text: str) -> None:
    messages.print(text, style="yellow", soft_wrap=True)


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
