"""The library's log."""

import atexit
from collections.abc import Callable

from spmul import _native
from spmul._core.errors import DTypeError, choose

_LEVELS = {"off": 0, "error": 1, "warning": 2, "info": 3}

_callback: Callable[[str, str], object] | None = None


def set_log(level: str, callback: Callable[[str, str], object] | None = None) -> None:
    """Sends messages up to `level` ("off", "error", "warning" or "info") to `callback(level, message)`, or to stderr.

    At "info" each product logs the kernel that it runs. Until this is called, the variable SPMUL_LOG sets the level.
    """
    global _callback
    code = choose("level", level, _LEVELS)
    if callback is not None and not callable(callback):
        raise DTypeError(f"callback is a {type(callback).__name__}; expected a function of a level and a message")
    _callback = callback
    _native.set_log(code, callback is not None)


def deliver(level: int, message: str) -> None:
    """Called by the extension, on the thread that caused the message."""
    if callback := _callback:
        callback(list(_LEVELS)[level], message)


@atexit.register
def _detach() -> None:
    """The library outlives the interpreter, and must not call into it then."""
    if _callback is not None:
        set_log("off")
