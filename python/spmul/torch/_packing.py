"""The operators that pack a dense weight. None waits for the GPU, so a CUDA graph can capture them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spmul import _native
from spmul._core.arrays.torch_library import TYPES
from spmul._core.operators import define
from spmul.torch import _transposable

TWO_OF_FOUR = 0


@functools.lru_cache(maxsize=1024)
def _packed_bytes(dtype: torch.dtype, *shape: int) -> int:
    return _native.packed_bytes(TYPES[dtype], shape, TWO_OF_FOUR, 0, 0)


def empty_packed(beside: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(_packed_bytes(dtype, *map(int, shape)), dtype=torch.uint8, device=beside.device)


def as_weight(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> _native.Weight:
    return _native.Weight(packed, TYPES[dtype], shape, TWO_OF_FOUR, 0, 0, False)


class Pack(NamedTuple):
    """For a weight that is known to be 2:4."""

    weight: Tensor

    def run(self) -> Tensor:
        packed, weight = self.describe(), self.weight.detach()
        as_weight(packed, weight.shape, weight.dtype).compress(weight, False)
        return packed

    def describe(self) -> Tensor:
        return empty_packed(self.weight, self.weight.shape, self.weight.dtype)


pack = define("pack(Tensor weight) -> Tensor", Pack)


def pack_masked(weight: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    """If the mask keeps three weights of four, every product with the result is NaN."""
    packed = empty_packed(weight, weight.shape, dtype)
    _native.compress_masked(weight.detach(), mask, as_weight(packed, weight.shape, dtype), None)
    return packed


def _empty_both_ways(weight: Tensor, mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return empty_packed(weight, weight.shape, dtype), empty_packed(weight, weight.shape[::-1], dtype)


def _pack_both_ways(weight: Tensor, mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `pack_masked`, with the transpose. That is of use only if `is_transposable` says so of it afterwards."""
    (rows, cols), (packed, transposed) = weight.shape, _empty_both_ways(weight, mask, dtype)
    outputs = as_weight(packed, (rows, cols), dtype), as_weight(transposed, (cols, rows), dtype)
    overfull = _native.compress_masked(weight, mask, *outputs)
    if _transposable.can_ask(transposed):
        _transposable.record(transposed, overfull)
    return packed, transposed


traced_pack_both_ways = torch.library.custom_op("spmul::pack_both_ways", _pack_both_ways, mutates_args=())
traced_pack_both_ways.register_fake(_empty_both_ways)
