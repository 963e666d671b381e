"""`spmul prune`."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from spmul._core.extras import require
from spmul.cli._model_options import TEXT_HELP, Column, Context, Images, Model, reporting
from spmul.cli._options import OUT_FLAGS, DeviceChoice, DeviceOption, choose_device
from spmul.cli._terminal import messages, note, progress, results, size_text

_MOST_NAMED = 4


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted. The same command goes on after the last finished block.")
        raise


def _listed(layers: Sequence[str]) -> str:
    """Many layers are counted by kind, as in `30 of layers.*.mlp.up_proj`."""
    if len(layers) <= _MOST_NAMED:
        return ", ".join(layers)
    kinds = Counter(re.sub(r"\b\d+\b", "*", name) for name in layers)
    return ", ".join(f"{count} of {kind}" for kind, count in kinds.items())


def prune(
    model: Model,
    out: Annotated[Path, typer.Option(*OUT_FLAGS, help="A new folder; or an interrupted run's, to resume it.")],
    method: Annotated[str, typer.Option(help="refine, sparsegpt, wanda or magnitude.")] = "refine",
    text: Annotated[
        str | None, typer.Option(help=f"Calibration text: {TEXT_HELP} By default the model writes it.")
    ] = None,
    column: Column = None,
    images: Images = None,
    tokens: Annotated[
        int | None,
        typer.Option(help="Calibration tokens. By default ten for each input of the widest layer, and more on a GPU."),
    ] = None,
    context: Context = None,
    chat_share: Annotated[
        float | None,
        typer.Option(
            help="The share of the tokens that a chat model writes as conversations: 0.25 beside --text, else 0.5."
        ),
    ] = None,
    epochs: Annotated[int, typer.Option(help="How often refine trains each block on the calibration data.")] = 2,
    skip: Annotated[
        list[str] | None, typer.Option(help="Layers to leave dense, such as down_proj or 'layers.0'. May be repeated.")
    ] = None,
    keep_dense: Annotated[float, typer.Option(help="The fraction of weights, the most sensitive, to leave dense.")] = 0,
    dtype: Annotated[str | None, typer.Option(help="float16, bfloat16 or float32; or int8 or fp8 layers.")] = None,
    bits: Annotated[int | None, typer.Option(help="4 also rounds the kept weights to 4 bits.")] = None,
    format: Annotated[str, typer.Option(help="packed; or dense, which any other tool can load.")] = "packed",
    device: DeviceOption = DeviceChoice.auto,
) -> None:
    """Prune a Hugging Face model to 2:4, one block at a time."""
    models = require("spmul.models", "spmul prune")
    start = time.monotonic()
    with _resumable(), reporting(), progress() as bar:
        task = bar.add_task("Reading the model and the calibration data", total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, description="Pruning blocks" if done < total else "Saving", completed=done, total=total)
            if done and bar.disable:
                messages.print(f"block {done} of {total} done after {time.monotonic() - start:.0f} s")

        report = models.prune(
            model,
            out,
            method=method,
            text=text,
            column=column,
            images=images,
            tokens=tokens,
            context=context,
            chat_share=chat_share,
            epochs=epochs,
            skip=skip or (),
            keep_dense=keep_dense,
            dtype=dtype,
            bits=bits,
            format=format,
            device=choose_device(device),
            progress=show,
        )
    size = size_text(sum(path.stat().st_size for path in out.glob("*.safetensors")))
    calibration = f" on {report.tokens} tokens" if report.tokens else ""
    lines = [f"Pruned {len(report.pruned)} layers by {method}{calibration}, and wrote {out} ({size})."]
    if rare := report.rare_experts:
        rarest = min(rare, key=rare.get)
        lines.append(
            f"{len(rare)} experts got too few tokens, down to {rare[rarest]} for {rarest}, and were calibrated on a "
            "sample of all tokens too. More --tokens, or more varied --text, would reach more of them."
        )
    if report.kept_dense:
        lines.append(f"Left dense: {_listed(report.kept_dense)}")
    results.print("\n".join(lines), markup=False, soft_wrap=True)
