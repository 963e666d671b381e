"""The `spmul` command. Each subcommand is a module that imports its heavy packages only when it runs."""

import os
import sys
import traceback
from typing import Annotated, NoReturn

import typer

import spmul
from spmul.cli import (
    _bench,
    _convert,
    _demo,
    _doctor,
    _dropin,
    _eval,
    _generate,
    _inspect,
    _multiply,
    _prefix,
    _prune,
    _recover,
    _tune,
)
from spmul.cli._terminal import escape_all_output, messages

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.command()(_demo.demo)
app.command()(_bench.bench)
app.command()(_tune.tune)
app.command()(_prune.prune)
app.command()(_recover.recover)
app.command("eval")(_eval.evaluate)
app.command()(_generate.generate)
app.command()(_convert.convert)
app.command()(_multiply.multiply)
app.command()(_inspect.inspect)
app.command()(_doctor.doctor)
app.command()(_prefix.prefix)
app.command(context_settings=_dropin.SETTINGS)(_dropin.dropin)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"spmul {spmul.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the release.")] = False,
) -> None:
    """Sparse matrix multiplication on GPUs and CPUs."""


def _is_for_the_user(error: Exception) -> bool:
    """A fault of spmul's own keeps its traceback, and SPMUL_DEBUG=1 shows every one."""
    if os.environ.get("SPMUL_DEBUG") == "1" or isinstance(error, spmul.InternalError):
        return False
    is_gpu_full = type(error).__name__ == "OutOfMemoryError"  # PyTorch's is only a RuntimeError.
    return is_gpu_full or isinstance(error, spmul.Error | OSError | MemoryError)


def _stop(message: str, status: int) -> NoReturn:
    messages.print(" ".join(message.split()), style="red", soft_wrap=True)
    sys.exit(status)


def main() -> None:
    escape_all_output()
    try:
        app(prog_name="spmul")
    except KeyboardInterrupt:
        _stop("interrupted", 130)
    except Exception as error:
        if not _is_for_the_user(error):
            sys.excepthook = traceback.print_exception  # Python's own hook adds colours, which would be spelled out.
            raise
        _stop(f"error: {str(error) or type(error).__name__}", 1)
