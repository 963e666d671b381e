"""`spmul eval`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from spmul._core.extras import require
from spmul._io.plots import check_plot
from spmul.cli._eval_plot import plot_errors
from spmul.cli._eval_tables import show
from spmul.cli._model_options import TEXT_HELP, Column, Context, Images, Model, reporting
from spmul.cli._options import DeviceChoice, DeviceOption, choose_device
from spmul.cli._terminal import messages, note


def evaluate(
    model: Model,
    original: Annotated[str | None, typer.Option(help="The dense model. By default the one it came from.")] = None,
    text: Annotated[str | None, typer.Option(help=f"Held-out text: {TEXT_HELP}")] = None,
    column: Column = None,
    images: Images = None,
    tokens: Annotated[int | None, typer.Option(help="Use this many tokens of the text. By default all.")] = None,
    context: Context = None,
    prompt: Annotated[list[str] | None, typer.Option(help="A question for both models. May be repeated.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The type to compute in. By default float32 on the CPU, else the model's.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw each layer's error in a PNG, SVG or PDF file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    device: DeviceOption = DeviceChoice.auto,
) -> None:
    """Compare a pruned model with its original: outputs, perplexity, answers, size and speed."""
    models = require("spmul.models", "spmul eval")
    check_plot(plot)
    with reporting(), messages.status("Measuring"):
        found = models.evaluate(
            model,
            original=original,
            text=text,
            column=column,
            images=images,
            tokens=tokens,
            context=context,
            prompts=prompt or None,
            device=choose_device(device),
            dtype=dtype,
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        show(found)
    if text is None and found.model.decode_speed is not None:
        note("Give --text for the perplexity.")
    if found.original is None:
        note("Give --original to compare with the dense model.")
    if plot is not None:
        plot_errors(found.layer_errors, plot)
