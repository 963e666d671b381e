"""A layer's 4- or 8-bit weight. Its levels are never rounded a second time, so these go around its dense form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spmul._core.arrays import Type, library_named, move, type_of
from spmul._core.errors import ArgumentError
from spmul._structured import weight as _weights
from spmul._structured.formats import quantized as _levels
from spmul._structured.formats.quantized import Quantization
from spmul._structured.weight import Sparse24


def scale_type(dtype: torch.dtype, present: torch.dtype | None = None) -> torch.dtype:
    """That of the weight in a layer of type `dtype`. bfloat16 has float32's range."""
    return dtype if dtype.itemsize == 2 else present or torch.bfloat16


def converted(weight: Sparse24, dtype: torch.dtype) -> Sparse24:
    """The same levels in PyTorch's memory, with their scales rounded to `dtype`."""
    device = weight.device
    if weight._type != type_of(dtype):
        levels, scales = weight._to_levels()
        rounded = move(move(scales, library_named("torch"), None).to(dtype), library_named("numpy"), None)
        weight = _weights.from_levels(levels, rounded, weight._quantization)
    return weight.to(device, framework="torch")


def sliced(weight: Sparse24, rows: slice, cols: slice) -> Sparse24:
    size, width = weight.group_size, weight.shape[1]
    first, end, _ = cols.indices(width)
    if size and first < end and (first % size or (end % size and end != width)):
        raise ArgumentError(
            f"inputs {first} to {end} would split a group of {size} that shares a scale; "
            "split the layer before it is quantized, or choose a smaller group_size"
        )
    levels, scales = weight._to_levels()
    kept = slice(first // size, -(-end // size)) if size else slice(1)
    part = _weights.from_levels(
        levels[rows, cols], scales[rows, kept if first < end else slice(0)], weight._quantization
    )
    return part.to(weight.device, framework="torch")


def state_of(weight: Sparse24, prefix: str) -> dict[str, Tensor]:
    torch_library = library_named("torch")
    gpu = torch_library.gpu(weight._buffer)
    return {prefix + part: move(array, torch_library, gpu) for part, array in weight._to_parts().items()}


def meta_state(
    shape: tuple[int, int], dtype: torch.dtype, quantization: Quantization, prefix: str
) -> dict[str, Tensor]:
    parts: dict[str, tuple[Type, tuple[int, ...]]] = quantization.describe_parts(shape, type_of(dtype))
    return {
        prefix + part: torch.empty(sizes, dtype=library_named("torch").dtype(element), device="meta")
        for part, (element, sizes) in parts.items()
    }


def find_weight(state: Mapping[str, Any], prefix: str) -> Sparse24 | None:
    """The state's weight, if it has levels."""
    weight = state.get(prefix + "weight")
    if weight is None and _levels.parts_of(prefix, state) is _levels.PARTS:
        return _weights.from_parts(prefix, state)
    return weight if isinstance(weight, Sparse24) and weight.bits else None
