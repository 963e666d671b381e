"""`spmul recover`."""

import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spmul._core.extras import require
from spmul.cli._model_options import TEXT_HELP, Column, Images, Model, reporting
from spmul.cli._options import OUT_FLAGS, DeviceChoice, DeviceOption, choose_device
from spmul.cli._terminal import messages, note, progress, results, table

if TYPE_CHECKING:
    from spmul.models import RecoverReport

_BAR_WIDTH = 40


def recover(
    model: Model,
    out: Annotated[Path, typer.Option(*OUT_FLAGS, help="A new folder; or an interrupted run's, to resume it.")],
    teacher: Annotated[str | None, typer.Option(help="The model to learn from. By default the original.")] = None,
    text: Annotated[
        str | None, typer.Option(help=f"Text to train on: {TEXT_HELP} A language model needs none.")
    ] = None,
    column: Column = None,
    images: Images = None,
    tokens: Annotated[
        int | None,
        typer.Option(help="Tokens to write and train on. By default four for each pruned weight, within 20 minutes."),
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="The time to take, in place of --tokens.")] = None,
    context: Annotated[int | None, typer.Option(help="The tokens in one sample. By default up to 1024.")] = None,
    learning_rate: Annotated[
        float | None, typer.Option(help="The largest step, as a fraction of a typical weight.")
    ] = None,
    batch: Annotated[int | None, typer.Option(help="The tokens in one pass. Fewer need less memory.")] = None,
    format: Annotated[str | None, typer.Option(help="packed or dense. By default the input's.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the curve in this PNG, SVG or PDF file.")] = None,
    device: DeviceOption = DeviceChoice.auto,
) -> None:
    """Win back what pruning cost, by training the model to follow its dense original."""
    models = require("spmul.models", "spmul recover")
    start, is_first = time.monotonic(), os.environ.get("RANK", "0") == "0"  # torchrun's processes share a terminal.
    with contextlib.ExitStack() as stack:
        bar = progress()
        if is_first:
            stack.enter_context(reporting())
            stack.enter_context(bar)
        task, stages = bar.add_task("Reading the models and the data", total=None), set()

        def show(stage: str, fraction: float, divergence: float | None) -> None:
            bar.update(task, description=stage.capitalize(), completed=round(100 * fraction), total=100)
            if stage == "writing" and stage not in stages:
                messages.print("The teacher is writing text to train on.")
            if divergence is not None:
                messages.print(f"{fraction:4.0%} after {time.monotonic() - start:.0f} s: divergence {divergence:.4f}")
            stages.add(stage)

        try:
            report = models.recover(
                model,
                out,
                teacher=teacher,
                text=text,
                column=column,
                images=images,
                tokens=tokens,
                minutes=minutes,
                context=context,
                learning_rate=learning_rate,
                batch=batch,
                format=format,
                plot=plot,
                device=choose_device(device),
                progress=show,
            )
        except KeyboardInterrupt:
            if is_first:
                note("Interrupted. The same command goes on from the last checkpoint.")
            raise
    if is_first:
        _show(report, out)


def _show(report: "RecoverReport", out: Path) -> None:
    curve, largest = table("Tokens", "Held-out divergence", "", labels=3), max(value for _, value in report.curve) or 1
    for tokens, divergence in report.curve:
        curve.add_row(f"{tokens:,}", f"{divergence:.4f}", "#" * round(_BAR_WIDTH * divergence / largest))
    results.print(curve)
    written = f", of which the teacher wrote {report.written:,}" if report.written else ""
    results.print(
        f"The divergence from the teacher went from {report.before:.4f} to {report.after:.4f} in "
        f"{report.seconds:.0f} s and {report.tokens:,} tokens{written}. Wrote {out}.",
        soft_wrap=True,
    )
