"""Grouped products with dense weights, for gradients and for experts that are not packed.

PyTorch's `grouped_mm` computes them. By itself it takes only aligned sizes, compiles only in bfloat16, has no forward
mode, and leaves the rows after the last end unwritten.
"""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spmul._core.operators import define_product, skip_dispatcher

_ALIGNMENT = 8  # Elements in 16 bytes of the narrowest type.


def is_grouped(rows: int, ends: Tensor) -> Tensor:
    """[rows, 1]: whether each row comes before the last end."""
    return (torch.arange(rows, device=ends.device) < ends[-1]).unsqueeze(1)


def _aligned(array: Tensor) -> Tensor:
    """Rows, or a stack of weights, with zeros after each axis of features."""
    if array.ndim == 3 and array.stride(1) == 1 < array.stride(2):
        return _aligned(array.mT).mT
    shape = (len(array), *(size + -size % _ALIGNMENT for size in array.shape[1:]))
    has_whole_strides = array.stride() == torch.empty(shape, device="meta").stride()
    if shape == array.shape and has_whole_strides and array.data_ptr() % 16 == 0:
        return array
    padded = array.new_zeros(shape)
    padded[tuple(map(slice, array.shape))] = array
    return padded


class _Linear(NamedTuple):
    """Each group of x's rows times the transpose of its weight."""

    x: Tensor
    weight: Tensor
    ends: Tensor

    def run(self) -> Tensor:
        if not (self.x.numel() and self.weight.numel()):
            return self.describe().zero_()
        y = functional.grouped_mm(_aligned(self.x), _aligned(self.weight).mT, offs=self.ends.int().contiguous())
        return torch.where(is_grouped(len(y), self.ends), y[:, : self.weight.shape[1]], 0).contiguous()

    def describe(self) -> Tensor:
        return self.x.new_empty((self.x.shape[0], self.weight.shape[1]))

    def saved(self, wanted: Container[str]) -> Container[str]:
        return self._fields if "weight" in wanted else ("weight", "ends")

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        found = {"x": dense_grouped_linear(dy, self.weight.mT, self.ends)} if "x" in wanted else {}
        return found | ({"weight": _grouped_outer(dy, self.x, self.ends)} if "weight" in wanted else {})

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        for name, tangent in given.items():
            yield dense_grouped_linear(*self._replace(**{name: tangent.to(self.x.dtype)}))

    def stacked(self) -> None:
        return None


class _Outer(NamedTuple):
    """For each group, the sum of its rows' outer products: a weight's gradient."""

    left: Tensor
    right: Tensor
    ends: Tensor

    def run(self) -> Tensor:
        if not (self.left.numel() and self.right.numel()):
            return self.describe().zero_()
        sums = functional.grouped_mm(_aligned(self.left).T, _aligned(self.right), offs=self.ends.int().contiguous())
        return sums[:, : self.left.shape[1], : self.right.shape[1]].contiguous()

    def describe(self) -> Tensor:
        return self.left.new_empty((self.ends.shape[0], self.left.shape[1], self.right.shape[1]))

    def saved(self, wanted: Container[str]) -> Container[str]:
        return self._fields

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        found = {"left": dense_grouped_linear(self.right, dy, self.ends)} if "left" in wanted else {}
        return found | ({"right": dense_grouped_linear(self.left, dy.mT, self.ends)} if "right" in wanted else {})

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        for name, tangent in given.items():
            yield _grouped_outer(*self._replace(**{name: tangent.to(self.left.dtype)}))

    def stacked(self) -> None:
        return None


dense_grouped_linear = define_product("dense_grouped_linear(Tensor x, Tensor weight, Tensor ends) -> Tensor", _Linear)
_grouped_outer = define_product("grouped_outer(Tensor left, Tensor right, Tensor ends) -> Tensor", _Outer)
skip_dispatcher(dense_grouped_linear, _Linear)
