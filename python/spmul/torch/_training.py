"""The operators that start from a dense weight, and pack it at each call."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spmul import _native
from spmul._core.arrays.torch_library import TYPES
from spmul._core.operators import define, define_product, run_with_derivatives
from spmul.torch._ops import empty_product, multiply, weight_gradient
from spmul.torch._tracing import needs_operator

_TWO_OF_FOUR = 0


class _Pack(NamedTuple):
    """For a weight that is known to be 2:4. It does not wait for the GPU, so a CUDA graph can capture it."""

    weight: Tensor

    def run(self) -> Tensor:
        packed, weight = self.describe(), self.weight.detach()
        _native.Weight(packed, TYPES[weight.dtype], weight.shape, _TWO_OF_FOUR, 0, 0, False).compress(weight, False)
        return packed

    def describe(self) -> Tensor:
        size = _native.packed_bytes(TYPES[self.weight.dtype], [*map(int, self.weight.shape)], _TWO_OF_FOUR, 0, 0)
        return self.weight.new_empty(size, dtype=torch.uint8)


class _PrunedLinear(NamedTuple):
    """The same product from a dense weight that is known to be 2:4, and that may need a gradient."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def run(self) -> Tensor:
        rows, cols = self.weight.shape
        return multiply(self.x, _Pack(self.weight).run(), rows, cols, self.weight.dtype, self.bias, None)

    def describe(self) -> Tensor:
        rows, cols = self.weight.shape
        return empty_product(self.x, rows, cols, self.weight.dtype)

    def saved(self, wanted: Container[str]) -> Container[str]:
        return ("weight", "x") if "weight" in wanted else ("weight",)

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        found = {"bias": dy} if "bias" in wanted else {}
        if "x" in wanted:
            found["x"] = dy @ self.weight
        if "weight" in wanted:
            found["weight"] = weight_gradient(dy, self.x)
        return found

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        if "x" in given:
            yield _pruned_linear(given["x"].to(self.x.dtype), self.weight)
        if "weight" in given:  # It need not be 2:4.
            yield functional.linear(self.x, given["weight"].to(self.x.dtype))
        if "bias" in given:
            yield given["bias"]

    def stacked(self) -> "_PrunedLinear":
        return self


pack = define("pack(Tensor weight) -> Tensor", _Pack)
_pruned_linear = define_product("pruned_linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor", _PrunedLinear)


def pruned_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.ops.spmul.pruned_linear`, by the cheapest route that gives the same."""
    if needs_operator(x):
        return _pruned_linear(x, weight, bias)
    return run_with_derivatives(_PrunedLinear(x, weight, bias))
