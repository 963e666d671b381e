"""`spmul demo`."""

from collections.abc import Sequence
from typing import Annotated

import typer
from rich.text import Text

from spmul._bench.demo.layers import Role, random_roles, roles_in
from spmul._bench.demo.trial import Trial, run_trial
from spmul._core.arrays import Type, destination, library_named, type_of
from spmul._core.errors import choose
from spmul._core.extras import install_command, is_installed
from spmul._io.hub import OfflineError, find_checkpoint
from spmul.cli._options import DeviceChoice, DeviceOption, choose_device, describe_device
from spmul.cli._terminal import note, progress, results, size_text, table

# The largest relative error that rounding to each type explains, with room to spare.
_TOLERANCES = {Type.float16: 2e-3, Type.bfloat16: 2e-2, Type.float32: 1e-4}


def _load(model: str) -> tuple[str, list[Role]]:
    try:
        return model, roles_in(find_checkpoint(model))
    except OfflineError as error:
        note(f"No network, so this uses random weights of distilgpt2's shapes. {error}")
    return "random weights", random_roles()


def _show(title: str, roles: Sequence[Role], trials: Sequence[Trial]) -> None:
    headings = "pruning\nerror", "kernel\nerror", "dense\nµs", "spmul\nµs", "speed-\nup"
    rows = table("layer", "shape", "count", *headings)
    for role, trial in zip(roles, trials, strict=True):
        errors = f"{trial.pruning_error:.0%}", f"{trial.kernel_error:.0e}"
        dense, ours = trial.dense_microseconds, trial.microseconds
        times = f"{dense:.1f}", f"{ours:.1f}", f"{dense / ours:.2f}x"
        rows.add_row(Text(role.name), "{}x{}".format(*role.shape), str(len(role.readers)), *errors, *times)

    def total(field: str) -> float:
        return sum(len(role.readers) * float(getattr(trial, field)) for role, trial in zip(roles, trials, strict=True))

    before, after = total("dense_bytes"), total("packed_bytes")
    dense, ours = total("dense_microseconds"), total("microseconds")
    results.print(Text(title, "bold"), soft_wrap=True)
    results.print(rows)
    results.print(f"Size: {size_text(before)} dense, {size_text(after)} compressed ({after / before:.0%}).")
    results.print(f"Time: {dense:.0f} µs dense, {ours:.0f} µs with spmul ({dense / ours:.2f}x).")
    results.print(
        "Pruning error is what dropping the smaller half of each layer changes in its output, and kernel error is "
        "spmul's distance from the exact pruned product. `spmul prune` keeps more of a model's quality.",
        style="dim",
    )


def demo(
    model: Annotated[
        str, typer.Argument(help="A safetensors checkpoint: its folder, or its name on Hugging Face.")
    ] = "distilbert/distilgpt2",
    tokens: Annotated[int, typer.Option(min=1, max=1 << 16, help="How many tokens each layer multiplies.")] = 1,
    blocks: Annotated[int, typer.Option(min=1, help="How many layers of each kind to check.")] = 6,
    dtype: Annotated[
        str | None, typer.Option(help="fp16, bf16 or fp32.", show_default="fp16 on a GPU, fp32 on the CPU")
    ] = None,
    device: DeviceOption = DeviceChoice.auto,
) -> None:
    """Prune, compress and multiply a real model's layers, and compare size, error and time with dense."""
    where, has_torch = choose_device(device), is_installed("torch")
    element = type_of(dtype or ("fp16" if where == "cuda" else "fp32"), "--dtype")
    tolerance = choose("--dtype", element.name, {key.name: value for key, value in _TOLERANCES.items()})
    if not has_torch:
        note(f"PyTorch is missing, so this runs on the CPU against NumPy. For a GPU: {install_command('torch')}")
    library, gpu = destination(library_named("numpy"), where, "torch" if has_torch else "numpy")
    source, roles = _load(model)
    with progress() as bar:
        trials = [
            run_trial([read() for read in role.readers[:blocks]], tokens, element, library, gpu)
            for role in bar.track(roles, description="layers")
        ]
    _show(f"{source}: {element}, {tokens} token{'s' * (tokens > 1)}, on {describe_device(where)}", roles, trials)
    if not all(trial.kernel_error <= tolerance for trial in trials):
        note(f"A kernel error is not below {tolerance:.0e}: a weight overflows {element}, or spmul is at fault.")
        raise typer.Exit(1)
