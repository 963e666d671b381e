"""`spmul doctor`."""

from spmul._machine import build_info
from spmul.cli._terminal import results


def doctor() -> None:
    """Show what was built."""
    results.print(build_info())
