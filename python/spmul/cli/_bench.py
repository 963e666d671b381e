"""`spmul bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

import spmul
from spmul._bench import report
from spmul._bench.report import Result
from spmul._bench.suite import OURS, SUITES, Case, Options
from spmul._core.arrays import type_of
from spmul._core.errors import choose
from spmul._core.extras import require
from spmul._io.atomic import check_destination
from spmul._io.plots import check_plot
from spmul.cli._options import (
    OUT_FLAGS,
    DeviceChoice,
    DeviceOption,
    choose_device,
    describe_device,
    parse_layers,
)
from spmul.cli._terminal import note, progress, results, table

_SUITES_HELP = "; ".join(f"{name}: {suite.summary}" for name, suite in SUITES.items())


def _describe_machine(options: Options) -> dict[str, str]:
    import torch

    from spmul._bench import cusparselt

    machine = {
        "device": describe_device(options.device),
        "spmul": f"spmul {spmul.__version__}",
        "torch": f"PyTorch {torch.__version__}",
    }
    if options.device == "cuda" and options.uses_cusparselt and (version := cusparselt.version()):
        machine["cusparselt"] = f"cuSPARSELt {version}"
    return machine


def _run(suite: str, case: Case) -> Result:
    try:
        return Result(suite, case.label, case.measure(), point=case.point)
    except (spmul.Error, RuntimeError, MemoryError) as error:
        reason = (str(error) or type(error).__name__).splitlines()[0]
        note(f"{suite}, {case.label}: {reason}")
        return Result(suite, case.label, {}, reason)


def _table(suite: str, rows: Sequence[Result]) -> Table:
    rivals = report.rivals(rows)
    made = table("case", f"{OURS} µs", *(f"{rival} µs" for rival in rivals), title=f"{suite}: {SUITES[suite].summary}")
    for row in rows:
        times, speedups = row.microseconds, row.speedups
        others = (f"{times[rival]:.1f} {speedups[rival]:5.2f}x" if rival in times else "-" for rival in rivals)
        made.add_row(row.case, "failed" if row.error else f"{times[OURS]:.1f}", *others)
    summaries = ("{:.2f}x / {:.2f}x".format(*report.summary(rows, rival)) for rival in rivals)
    made.add_row("speed-up: mean / worst", "", *summaries, style="bold")
    return made


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=_SUITES_HELP, show_default="those for the device")] = None,
    layer: Annotated[list[str] | None, typer.Option(metavar="OUTxIN", help="A weight's shape; repeatable.")] = None,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help="A token count; repeatable.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="An element type, such as bf16; repeatable.")] = None,
    device: DeviceOption = DeviceChoice.auto,
    cusparselt: Annotated[bool, typer.Option(help="Race cuSPARSELt too, where PyTorch has it.")] = True,
    seconds: Annotated[float, typer.Option(min=0.001, max=60, help="How long to time each entrant in a case.")] = 0.1,
    out: Annotated[Path | None, typer.Option(*OUT_FLAGS, help="Write the results to this JSON file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the speed-ups in this .png, .svg or .pdf file.")] = None,
) -> None:
    """Check spmul's results, then race it against dense PyTorch and cuSPARSELt."""
    chosen = {name: choose("the suite", name, SUITES) for name in suites or ()}
    layers, types = parse_layers(layer), [type_of(name, "--dtype") for name in dtype or ()]
    check_destination(out)
    check_plot(plot)
    require("torch", "spmul bench").manual_seed(0)

    options = Options(choose_device(device), seconds, layers, tokens or (), types, cusparselt)
    chosen = chosen or {name: suite for name, suite in SUITES.items() if options.device in suite.default_on}
    machine = _describe_machine(options)
    results.print(", ".join(machine.values()), end="\n\n", soft_wrap=True)
    measured: list[Result] = []
    try:
        for name, suite in chosen.items():
            with progress() as bar:
                for case in bar.track(suite.load(options), description=name):
                    measured.append(_run(name, case))
            results.print(_table(name, [row for row in measured if row.suite == name]))
    finally:
        if out is not None and measured:  # An interrupted run keeps what it measured.
            report.write_json(out, machine, measured)
    if plot is not None:
        from spmul._bench.plot import write_plot

        write_plot(plot, ", ".join(machine.values()), measured)
    if any(row.error for row in measured):
        raise typer.Exit(1)
