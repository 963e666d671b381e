"""`spmul dropin`."""

import os
import signal
from typing import Annotated

import typer

from spmul._core.errors import ArgumentError
from spmul.cli._terminal import messages
from spmul.compat._dropin import PATH, environment_with_dropin

# Whatever follows the program's name is the program's, even if it looks like an option.
SETTINGS = {"allow_interspersed_args": False}


def dropin(
    command: Annotated[list[str] | None, typer.Argument(help="The program and its arguments.")] = None,
    path: Annotated[bool, typer.Option("--path", help="Print the path of the library instead.")] = False,
) -> None:
    """Run a program with spmul's libcusparseLt in place of NVIDIA's."""
    if path == bool(command):
        raise ArgumentError("expected either a command, as in `spmul dropin python train.py`, or --path")
    if not command:
        print(PATH)
        return
    environment = environment_with_dropin(os.environ)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        messages.print(f"error: cannot run {command[0]!r}: {reason}", style="red", markup=False, soft_wrap=True)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None  # As a shell would.
