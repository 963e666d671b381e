"""The operator behind `grouped_linear`.

Its rules cover the product alone. When a derivative is wanted, the epilogue runs in PyTorch's own operators instead.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spmul import _native
from spmul._core.arrays.torch_library import TYPES
from spmul._core.errors import ArgumentError, GradientError
from spmul._core.operators import define_product, skip_dispatcher, wants_derivative
from spmul._core.tracing import is_observed
from spmul._structured.epilogue import checked_operand, finish, result_width
from spmul._structured.grouped_dense import dense_grouped_linear, is_grouped
from spmul._structured.operators import activation_of, expand, native_arguments


class Grouped(NamedTuple):
    """The arguments are those of `structured_matmul`, but for `ends` and `wide`."""

    x: Tensor
    packed: Tensor
    shape: Sequence[int]
    dtype: torch.dtype
    out_dtype: torch.dtype
    ends: Tensor
    bias: Tensor | None = None
    weight_scale: Tensor | None = None
    input_scale: Tensor | None = None
    residual: Tensor | None = None
    gated: bool = False
    activation: str | None = None
    threshold: float = 0.0
    upper_bound: float | None = None
    scale: float = 1.0
    bits: int = 0
    group_size: int = 0
    pattern: int = 0
    fast: bool = False
    family: str | None = None
    plan: str | None = None
    records_stream: bool = False
    wide: torch.dtype | None = None  # x has this type, and each row is rounded to the weight's 8 bits first.

    def run(self) -> Tensor:
        weight, options = native_arguments(self)
        x, input_scale = self.x, self.input_scale
        if self.wide is not None:
            x, input_scale = _native.quantize_rows(x, TYPES[self.dtype])
        y: Tensor = _native.linear(
            x, weight, options, self.bias, self.weight_scale, input_scale, None, self.residual, self.ends
        )
        return y

    def describe(self) -> Tensor:
        x, weight, ends = list(self.x.shape), list(self.shape), list(self.ends.shape)
        if len(weight) != 3 or x[1:] != weight[2:] or ends != weight[:1]:
            raise ArgumentError(
                f"x is {x}, the weight {weight} and ends {ends}; expected [rows, in], [groups, out, in] and [groups]"
            )
        return self.x.new_empty((self.x.shape[0], result_width(self.shape[1], self.gated)), dtype=self.out_dtype)

    def unfused(self) -> Tensor | None:
        return _unfused(self) if _has_epilogue(self) and self.out_dtype.is_floating_point else None

    def saved(self, wanted: Container[str]) -> Container[str]:
        return "packed", "ends"

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        # Only in bfloat16, which has dy's range, does PyTorch's grouped product not wait for the GPU.
        x_type = self.wide or self.dtype
        dtype = x_type if x_type in (torch.bfloat16, dy.dtype) else torch.float32
        ends = self.ends.clamp(0, dy.shape[0]).cummax(0).values  # PyTorch's kernel would follow bad ends.
        dx = dense_grouped_linear(dy.to(dtype), self._dense(dtype).mT, ends)
        return {"x": dx * torch.where((ends == self.ends).all(), 1.0, torch.nan)}

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        if _has_epilogue(self):
            raise GradientError("a compiled graph has hidden its forward mode from grouped_linear; run it uncompiled")
        if self.wide is None:
            yield _grouped_linear(*self._replace(x=given["x"].to(self.dtype)))
        else:
            yield dense_grouped_linear(given["x"].float(), self._dense(torch.float32), self.ends)

    def stacked(self) -> None:
        return None

    def _dense(self, dtype: torch.dtype) -> Tensor:
        groups, rows, cols = self.shape
        return expand(self.packed, rows, cols, self.dtype, self.bits, self.group_size, self.pattern, [groups]).to(dtype)


_grouped_linear = define_product(
    "grouped_linear(Tensor x, Tensor packed, SymInt[] shape, ScalarType dtype, ScalarType out_dtype, Tensor ends,"
    " Tensor? bias=None, Tensor? weight_scale=None, Tensor? input_scale=None, Tensor? residual=None, bool gated=False,"
    " str? activation=None, float threshold=0.0, float? upper_bound=None, float scale=1.0, int bits=0,"
    " int group_size=0, int pattern=0, bool fast=False, str? family=None, str? plan=None, bool records_stream=False,"
    " ScalarType? wide=None) -> Tensor",
    Grouped,
)
skip_dispatcher(_grouped_linear, Grouped)


def _has_epilogue(call: Grouped) -> bool:
    parts = call.bias, call.weight_scale, call.input_scale, call.residual, call.activation
    return call.gated or any(part is not None for part in parts)


def for_each_row(values: Tensor, rows: int, ends: Tensor) -> Tensor:
    """Each row's entry of `values` [groups, features]. An embedding's gradient, unlike indexing's, is repeatable."""
    groups = torch.searchsorted(ends.contiguous(), torch.arange(rows, device=ends.device, dtype=ends.dtype), right=True)
    return functional.embedding(groups.clamp(max=ends.shape[0] - 1), values)


def _spread(name: str, operand: Tensor, *shape: int) -> Tensor:
    return checked_operand(name, operand, shape).float().expand(shape)


def _unfused(call: Grouped) -> Tensor:
    bare = call._replace(bias=None, weight_scale=None, input_scale=None, residual=None, gated=False, activation=None)
    z = sums = _grouped_linear(*bare._replace(out_dtype=torch.float32, family=None, plan=None))
    (rows, features), groups, device = z.shape, call.shape[0], z.device
    if (scale := call.weight_scale) is not None:
        is_stood_up = scale.ndim == 3 and 1 in scale.shape[1:]
        scale = _spread("weight_scale", scale.flatten(1) if is_stood_up else scale, groups, features)
        z = z * for_each_row(scale.to(device), rows, call.ends)
    if (scale := call.input_scale) is not None:
        z = z * _spread("input_scale", scale.unsqueeze(1) if scale.ndim == 1 else scale, rows, 1).to(device)
    if call.bias is not None:
        z = z + for_each_row(_spread("bias", call.bias, groups, features), rows, call.ends)
    y = finish(z, activation_of(call), call.gated, call.residual)
    later = sums.detach()[:, : y.shape[1]]  # Zeros, or NaN if the ends are bad.
    return torch.where(is_grouped(rows, call.ends), y, later).to(call.out_dtype)


def multiply(call: Grouped) -> Tensor:
    """By the cheapest route that gives the result and every derivative that is wanted."""
    is_plain = not is_observed() and type(call.x) is Tensor and not call.x.is_meta and not wants_derivative(*call)
    return call.run() if is_plain else _grouped_linear(*call)
