"""`spmul tune`."""

import itertools
import json
import statistics
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import spmul
from spmul._core.arrays import Array, Type, type_of
from spmul._io.atomic import check_destination, replacing
from spmul.cli._options import (
    OUT_FLAGS,
    DeviceChoice,
    DeviceOption,
    choose_device,
    describe_device,
    parse_layers,
)
from spmul.cli._terminal import note, progress, results, table


def _random(shape: tuple[int, int], element: Type, device: str) -> Array:
    """Real data, because a GPU multiplies zeros faster."""
    if device == "cpu":
        return (np.random.default_rng(0).standard_normal(shape, np.float32) * 8).astype(element.numpy)
    import torch

    return torch.randn(shape, device=device).mul_(8).to(getattr(torch, element.name))


def _gain(plan: spmul.Plan) -> float | None:
    return plan.default_microseconds / plan.microseconds if plan.microseconds and plan.default_microseconds else None


def _row(shape: tuple[int, int], tokens: int, plan: spmul.Plan, kernel: str) -> list[str]:
    times = ["-"] * 3
    if gain := _gain(plan):
        times = [f"{plan.default_microseconds:.1f}", f"{plan.microseconds:.1f}", f"{gain:.2f}x"]
    return ["{}x{}".format(*shape), kernel.partition(":")[0], str(tokens), *times]


def tune(
    layers: Annotated[list[str], typer.Argument(metavar="OUTxIN...", help="The weights' shapes, such as 4096x14336.")],
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="A token count; repeatable.", show_default="1, 64, 1024")
    ] = None,
    dtype: Annotated[str, typer.Option(help="The type of the weights and the inputs.")] = "bf16",
    out_dtype: Annotated[str | None, typer.Option(help="The type of the results.")] = None,
    pattern: Annotated[str, typer.Option(help="2:4, or 1:2 for TF32.")] = "2:4",
    fast: Annotated[bool, typer.Option("--fast", help="Permit TF32 and fp8's short accumulator.")] = False,
    device: DeviceOption = DeviceChoice.auto,
    out: Annotated[Path | None, typer.Option(*OUT_FLAGS, help="Write the plans to this JSON file.")] = None,
) -> None:
    """Time the likely kernel configurations for some layers, and save the fastest as plans."""
    shapes, element = parse_layers(layers), type_of(dtype, "--dtype")
    check_destination(out)
    where = choose_device(device)
    if where == "cpu":
        note("The CPU has one plan for each product, so there is nothing to time.")
    rows = table("layer", "kernel", "tokens", "default µs", "tuned µs", "gain", labels=2, title=describe_device(where))
    plans: list[dict[str, Any]] = []
    gains: list[float] = []
    try:
        with progress() as bar:
            for shape, count in bar.track(list(itertools.product(shapes, tokens or (1, 64, 1024))), description="tune"):
                w = spmul.compress(spmul.prune(_random(shape, element, where), pattern=pattern), pattern=pattern)
                x = _random((count, shape[1]), element, where)
                plan = spmul.tune(x, w, out_dtype=out_dtype, fast=fast)
                rows.add_row(*_row(shape, count, plan, spmul.explain(x, w, out_dtype=out_dtype, fast=fast, plan=plan)))
                plans.append({"shape": shape, "tokens": count, "dtype": element.name, "plan": plan.to_json()})
                gains += filter(None, [_gain(plan)])
    finally:
        if out is not None and plans:  # An interrupted run keeps the plans that it found.
            with replacing(out) as file:
                file.write(json.dumps(plans, indent=2).encode() + b"\n")
    results.print(rows)
    if gains:
        results.print(f"Gain: {statistics.geometric_mean(gains):.3f}x in geometric mean, {max(gains):.2f}x at most.")
