"""`prune`: checks the options, picks the layers and the calibration data, and runs the pipeline."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from spmul._core.errors import ArgumentError, choose
from spmul.models._corpus import Column, Text
from spmul.models._data import input_batches, token_count
from spmul.models._folder import check_output, original_name, save_model, whole_folder
from spmul.models._load import read_model
from spmul.models._options import EIGHT_BIT_TYPES, FLOAT_TYPES, Device, DType, check_count, device_named, type_named
from spmul.models._pruning.blocks import Batch, find_blocks, linear_layers, weight_of
from spmul.models._pruning.pipeline import METHODS, Recipe, most_sensitive, prune_blocks
from spmul.models._pruning.resume import SETTINGS, Journal
from spmul.models._source import Source
from spmul.torch import sparsify
from spmul.torch._model_layers import Layers

# A layer's Hessian is well estimated from this many tokens for each of its inputs.
_TOKENS_PER_INPUT = 10
_TOKEN_STEP = 16384


@dataclass(frozen=True, kw_only=True)
class PruneReport:
    """What `prune` did."""

    pruned: tuple[str, ...]
    """The layers that are now 2:4."""
    kept_dense: tuple[str, ...]
    """The blocks' other linear layers."""
    tokens: int
    """How many tokens, or image patches, it calibrated on."""


def prune(
    model: Source,
    out: Source,
    *,
    method: str = "refine",
    text: Text | None = None,
    column: Column = None,
    images: Source | None = None,
    tokens: int | None = None,
    context: int | None = None,
    epochs: int = 2,
    skip: str | Iterable[str] = (),
    keep_dense: float = 0.0,
    dtype: DType = None,
    bits: int | None = None,
    format: str = "packed",
    device: Device = None,
    progress: Callable[[int, int], object] | None = None,
) -> PruneReport:
    """Prunes the linear layers of a model's blocks to 2:4, and writes the result to a folder.

    If it is interrupted, the same call goes on after the last finished block.

    Args:
        model: A folder, or the name of a hub model. It is only read.
        out: A new or empty folder.
        method: "refine", "sparsegpt", "wanda" or "magnitude".
        text: Calibration text: a file, gzipped or not, or the data set `NAME[:CONFIG[:SPLIT]]`. Without it a language
            model calibrates on text that it writes itself.
        images: A folder of calibration images, for a vision model.
        tokens: How many tokens to calibrate on. By default about ten for each input of the widest layer.
        context: The tokens in one sample. By default 1024, or what the model can take.
        epochs: How often "refine" trains each block on the calibration data.
        skip: Layers or modules to leave dense, by name or part of it, as in "down_proj". Shell wildcards work.
        keep_dense: This fraction of the weights, in the most sensitive layers, stays dense too.
        dtype: The model's floating-point type; or "int8" or "fp8", for 8-bit weights and inputs in the pruned layers.
        bits: 4 also rounds the kept weights to 4 bits, with a scale for each 128 inputs.
        format: "packed", or "dense" for an ordinary checkpoint with zeros in it.
        device: Where each block is worked on. By default the GPU, if there is one.
        progress: Called with the number of finished blocks and the number of all blocks.
    """
    choose("method", method, dict.fromkeys(METHODS))
    is_packed = choose("format", format, {"packed": True, "dense": False})
    check_count("tokens", tokens, least=2)
    check_count("context", context, least=2)
    check_count("epochs", epochs, least=0)
    if not isinstance(keep_dense, int | float) or not 0 <= keep_dense < 1:
        raise ArgumentError(f"keep_dense is {keep_dense!r}; expected a fraction from 0 to below 1")
    float_type, eight_bit = _types(dtype, bits, is_packed=is_packed)
    recipe = Recipe(method=method, epochs=epochs if method == "refine" else 0, quantizes=bits is not None)
    where, out = device_named(device), Path(out)
    check_output(out, SETTINGS)
    source = whole_folder(model)

    network = read_model(source, torch.device("cpu"), float_type, pack=False).requires_grad_(False)
    layers = _block_layers(network)
    sizes = {name: weight_of(layers[name]).numel() for name in _chosen(network, layers, skip)}
    batches: list[Batch] = []
    if recipe.needs_inputs or keep_dense:
        widest = max(weight_of(layers[name]).shape[1] for name in sizes)
        tokens = tokens or -(-widest * _TOKENS_PER_INPUT // _TOKEN_STEP) * _TOKEN_STEP
        batches = input_batches(
            network, source, text=text, column=column, images=images, tokens=tokens, context=context, device=where
        )
        if (count := token_count(network, batches)) < widest:
            warnings.warn(f"too little text: {count} tokens for layers with up to {widest} inputs", stacklevel=2)
    names = sizes.keys() - (most_sensitive(network, batches, sizes, keep_dense, where) if keep_dense else set())

    settings = {"model": _files(source), "text": _digest(batches), "layers": sorted(names), "dtype": str(network.dtype)}
    journal = Journal(out, settings | asdict(recipe))
    total, tell = len(find_blocks(network)), progress or (lambda *_: None)
    tell(0, total)
    for done, _ in enumerate(prune_blocks(network, batches, names, recipe, where, journal), 1):
        tell(done, total)

    report = PruneReport(
        pruned=tuple(name for name in layers if name in names),
        kept_dense=tuple(name for name in layers if name not in names),
        tokens=token_count(network, batches),
    )
    del layers  # Packing frees each dense weight in turn.
    if is_packed:
        dense = [name for name in linear_layers(network) if name not in names]
        sparsify(network, skip=dense, quantize=eight_bit, bits=bits)
    save_model(
        network, out, source, {"original": original_name(model, source), "method": method, "tokens": report.tokens}
    )
    return report


def _types(dtype: DType, bits: int | None, *, is_packed: bool) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The floating-point type and the 8-bit type, of which `dtype` names one."""
    named = type_named(dtype, FLOAT_TYPES | EIGHT_BIT_TYPES)
    if bits not in (None, 4):
        raise ArgumentError(f"bits is {bits!r}; expected 4 (for 8 bits, give the dtype int8 or fp8)")
    if named not in EIGHT_BIT_TYPES.values():
        return named, None
    if bits is not None or not is_packed:
        other = "format is 'dense'" if bits is None else f"bits is {bits}"
        raise ArgumentError(f"dtype is {dtype!r} and {other}; expected a floating-point dtype of 16 or 32 bits with it")
    return None, named


def _block_layers(model: Any) -> dict[str, torch.nn.Module]:
    if model.config.is_encoder_decoder:
        raise ArgumentError(
            f"{type(model).__name__} has an encoder and a decoder; expected one stack of blocks "
            "(spmul.torch.sparsify prunes any model by magnitude)"
        )
    blocks = find_blocks(model)
    layers = {f"{prefix}.{n}": m for prefix, block in blocks.items() for n, m in linear_layers(block).items()}
    reached = sum(weight_of(layer).numel() for layer in layers.values())
    share = reached / sum(parameter.numel() for block in blocks.values() for parameter in block.parameters())
    if share < 0.5:  # As in a mixture of experts that stacks its experts in one tensor.
        warnings.warn(
            f"only {share:.0%} of the blocks' weights are in linear layers; the rest stay dense", stacklevel=3
        )
    return layers


def _chosen(model: Any, names: Iterable[str], skip: str | Iterable[str]) -> list[str]:
    """The layers that `skip` does not name, and that a `SparseLinear` can replace."""
    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*") or fnmatchcase(name, pattern)}
        if not matches:
            raise ArgumentError(f"skip names {pattern!r}; expected part of a name such as {next(iter(names))!r}")
        skipped |= matches
    layers = Layers(model)
    obstacles = {name: layers.obstacle(name) for name in names if name not in skipped and name in layers.aliases}
    for name, obstacle in obstacles.items():
        if obstacle:
            warnings.warn(f"{name} stays dense: {obstacle}", stacklevel=3)
    if not (chosen := [name for name, obstacle in obstacles.items() if not obstacle]):
        raise ArgumentError("no layer is left to prune: each is skipped, or cannot be packed")
    return chosen


def _files(folder: Path) -> list[list[object]]:
    """Enough to tell, on resuming, that the weights have changed."""
    paths = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
    return [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in paths]


def _digest(batches: Sequence[Batch]) -> str:
    digest = hashlib.sha256()
    for batch in batches:
        for tensor in batch.values():
            digest.update(str(tensor.shape).encode() + tensor.contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
