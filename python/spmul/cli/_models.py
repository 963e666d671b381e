"""`spmul prune`, `spmul eval` and `spmul generate`."""

import contextlib
import dataclasses
import json
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from spmul._core.extras import require
from spmul.cli import _evaluation
from spmul.cli._options import OUT_FLAGS, DeviceChoice, DeviceOption, check_plot, choose_device
from spmul.cli._terminal import messages, note, progress, results, size_text

Model = Annotated[str, typer.Argument(help="A folder, or the name of a model on Hugging Face.")]
Images = Annotated[Path | None, typer.Option(help="A folder of images, for a vision model.")]
Context = Annotated[int | None, typer.Option(help="The tokens in one window. By default 1024, or the model's limit.")]

_TEXT = "a file, gzipped or not, or the data set NAME[:CONFIG[:SPLIT]]."


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        yield


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note("Interrupted. The same command goes on after the last finished block.")
        raise


def prune(
    model: Model,
    out: Annotated[Path, typer.Option(*OUT_FLAGS, help="A new folder; or an interrupted run's, to resume it.")],
    method: Annotated[str, typer.Option(help="refine, sparsegpt, wanda or magnitude.")] = "refine",
    text: Annotated[str | None, typer.Option(help=f"Calibration text: {_TEXT} By default the model writes it.")] = None,
    images: Images = None,
    tokens: Annotated[
        int | None, typer.Option(help="Calibration tokens. By default about ten for each input of the widest layer.")
    ] = None,
    context: Context = None,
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
    with _resumable(), _warnings_as_notes(), progress() as bar:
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
            images=images,
            tokens=tokens,
            context=context,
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
    if report.kept_dense:
        lines.append(f"Left dense: {', '.join(report.kept_dense)}")
    results.print("\n".join(lines), markup=False, soft_wrap=True)


def evaluate(
    model: Model,
    original: Annotated[str | None, typer.Option(help="The dense model. By default the one it came from.")] = None,
    text: Annotated[str | None, typer.Option(help=f"Text for the perplexity: {_TEXT}")] = None,
    images: Images = None,
    tokens: Annotated[int | None, typer.Option(help="Use this many tokens of the text. By default all.")] = None,
    context: Context = None,
    dtype: Annotated[
        str | None, typer.Option(help="The type to compute in. By default float32 on the CPU, else the model's.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw each layer's error in a PNG, SVG or PDF file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    device: DeviceOption = DeviceChoice.auto,
) -> None:
    """Show a pruned model's perplexity, size and speed beside the original's, and each layer's error."""
    models = require("spmul.models", "spmul eval")
    check_plot(plot)
    with _warnings_as_notes(), messages.status("Measuring"):
        found = models.evaluate(
            model,
            original=original,
            text=text,
            images=images,
            tokens=tokens,
            context=context,
            device=choose_device(device),
            dtype=dtype,
        )
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=2))
    else:
        _evaluation.show(found)
    if text is None and found.model.decode_speed is not None:
        note("Give --text for the perplexity.")
    if found.original is None:
        note("Give --original to compare with the dense model.")
    if plot is not None:
        _evaluation.plot(found, plot)


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The start of the text; - reads it from standard input.")],
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to write.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token; more samples.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens with this much probability.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Give the prompt as a message in the chat template.")] = False,
    dtype: Annotated[str | None, typer.Option(help="float16, bfloat16 or float32. By default the model's.")] = None,
    device: DeviceOption = DeviceChoice.auto,
) -> None:
    """Continue a prompt, and print the text as it is written."""
    models = require("spmul.models", "spmul generate")
    piece = ""
    with _warnings_as_notes():
        for piece in models.generate(
            models.load(model, device=choose_device(device), dtype=dtype),
            sys.stdin.read() if prompt == "-" else prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            chat=chat,
        ):
            print(piece, end="", flush=True)
    print()
    if not piece:
        note("The model ended its text at once.")
