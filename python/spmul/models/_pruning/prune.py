"""`prune`: checks the options, picks the layers and the calibration data, and runs the pipeline."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from spmul._core.errors import ArgumentError, choose
from spmul.models import _data
from spmul.models._corpus import Column, Text
from spmul.models._folder import check_output
from spmul.models._options import (
    EIGHT_BIT_TYPES,
    FLOAT_TYPES,
    Device,
    DType,
    check_count,
    device_named,
    is_packed_format,
    type_named,
)
from spmul.models._pruning.blocks import find_blocks, linear_layers, weight_of
from spmul.models._pruning.calibration import Calibration, default_tokens, read_calibration
from spmul.models._pruning.layers import block_layers, check_blocks, check_weights, choose_layers
from spmul.models._pruning.origin import origin_of, take_layers
from spmul.models._pruning.pipeline import METHODS, Recipe, most_sensitive, prune_blocks
from spmul.models._pruning.resume import SETTINGS, Journal
from spmul.models._resuming import fingerprint
from spmul.models._source import Source
from spmul.torch import sparsify


@dataclass(frozen=True, kw_only=True)
class PruneReport:
    """What `prune` did."""

    pruned: tuple[str, ...]
    """The layers that are now 2:4."""
    kept_dense: tuple[str, ...]
    """The blocks' other linear layers."""
    tokens: int
    """How many tokens, or image patches, it calibrated on."""
    rare_experts: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The experts that got too few tokens, and how many. They were calibrated on a sample of all tokens too."""


@torch.inference_mode(False)
def prune(
    model: Source | torch.nn.Module,
    out: Source | None = None,
    *,
    tokenizer: Any = None,
    method: str = "refine",
    text: Text | None = None,
    column: Column = None,
    images: Source | None = None,
    tokens: int | None = None,
    context: int | None = None,
    chat_share: float | None = None,
    epochs: int = 2,
    skip: str | Iterable[str] = (),
    keep_dense: float = 0.0,
    dtype: DType = None,
    bits: int | None = None,
    format: str = "packed",
    device: Device = None,
    progress: Callable[[int, int], object] | None = None,
) -> PruneReport:
    """Prunes the linear layers and the experts of a model's blocks to 2:4, and writes the result to a folder.

    If it is interrupted, the same call goes on after the last finished block.

    Args:
        model: A folder, the name of a hub model, or a transformers model in memory. With `out`, it is only read.
        out: A new or empty folder. Without it, a model in memory is pruned in place.
        tokenizer: The tokenizer or image processor, if it is not the one in the model's folder.
        method: "refine", "sparsegpt", "wanda" or "magnitude".
        text: Calibration text: a file of text, JSON Lines, CSV or Parquet; the data set `NAME[:CONFIG[:SPLIT]]`; or a
            list or a `Dataset`. Without it a language model calibrates on text that it writes itself.
        column: The column of `text` to read, or several to join. By default the one that holds the text.
        images: A folder of calibration images, for a vision model.
        tokens: How many tokens to calibrate on. By default about ten for each input of the widest layer, and on a
            GPU 262,144 if they fit.
        context: The tokens in one sample. By default 1024, or what the model can take.
        chat_share: The share of the tokens that are conversations which the model writes, if it has a chat template.
            By default a quarter beside `text`, and else a half.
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
    is_packed = is_packed_format(format)
    check_count("tokens", tokens, least=2)
    check_count("context", context, least=2)
    check_count("epochs", epochs, least=0)
    _check_fraction("keep_dense", keep_dense)
    _check_fraction("chat_share", 0 if chat_share is None else chat_share)
    float_type, eight_bit = _types(dtype, bits, is_packed=is_packed)
    recipe = Recipe(method=method, epochs=epochs if method == "refine" else 0, quantizes=bits is not None)
    where, out = device_named(device), None if out is None else Path(out).expanduser()
    if out is not None:
        check_output(out, SETTINGS)
    origin = origin_of(model, float_type, tokenizer, in_place=out is None)
    network = origin.network

    shapes = {name: weight_of(layer).shape for name, layer in block_layers(network).items()}
    chosen = {name: shapes[name] for name in choose_layers(network, shapes, skip)}
    check_weights(network)
    calibration = Calibration([])
    if recipe.needs_inputs or keep_dense:
        _data.check_inputs(network, text, images)
        calibration = read_calibration(
            network,
            origin.processor(),
            text=text,
            column=column,
            images=images,
            tokens=tokens or default_tokens([shape[-1] for shape in chosen.values()], where),
            context=context,
            chat_share=chat_share,
        )
        check_blocks(network, calibration.sample(), where, trains=recipe.epochs > 0)
    settings = {
        "model": origin.stamp() if out else None,
        "text": fingerprint(tensor for batch in calibration.given for tensor in batch.values()),
        "written text": calibration.writing and asdict(calibration.writing),
        "layers": sorted(chosen),
        "keep_dense": keep_dense or None,
        "dtype": str(network.dtype),
    }
    journal = Journal(out, settings | asdict(recipe))

    batches = calibration.batches(network, where)
    count, widest = _data.token_count(network, batches), max(shape[-1] for shape in chosen.values())
    if 0 < count < widest:
        warnings.warn(f"too little text: {count} tokens for layers with up to {widest} inputs", stacklevel=3)
    sizes = {name: shape.numel() for name, shape in chosen.items()}
    names = sizes.keys() - (most_sensitive(network, batches, sizes, keep_dense, where) if keep_dense else set())
    total, tell = len(find_blocks(network)), progress or (lambda *_: None)
    tell(0, total)
    for done, _ in enumerate(prune_blocks(network, batches, names, recipe, where, journal), 1):
        tell(done, total)

    if out is None:
        take_layers(model, network, names, float_type)
    if is_packed:
        result: Any = model if out is None else network
        dense = [name for name in linear_layers(result) if name not in names]
        sparsify(result, skip=dense, quantize=eight_bit, bits=bits)
    if out is not None:
        origin.save(out, {"method": method, "tokens": count})
    return PruneReport(
        pruned=tuple(name for name in shapes if name in names),
        kept_dense=tuple(name for name in shapes if name not in names),
        tokens=count,
        rare_experts=journal.rare_experts,
    )


def _check_fraction(name: str, value: float) -> None:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise ArgumentError(f"{name} is {value!r}; expected a fraction from 0 to below 1")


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
