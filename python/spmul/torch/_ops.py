"""The layers' operators in `torch.ops.spmul`, through which autograd, `torch.func` and compilers see the kernels.

A packed weight travels as a uint8 tensor with its sizes and type. Importing this module defines the operators of
`spmul.linear` and `spmul.matmul` too, which an exported program may hold.
"""

import math
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spmul import _native
from spmul._core.activation import Activation
from spmul._core.arrays.torch_library import TYPES
from spmul._core.errors import ArgumentError, DTypeError
from spmul._core.operators import define, define_product, run_with_derivatives
from spmul._structured.epilogue import result_width
from spmul._structured.operators import expand
from spmul._structured.settings import settings
from spmul.torch._input_gradient import ask_about_transpose, sparse_input_gradient
from spmul.torch._packing import TWO_OF_FOUR
from spmul.torch._tracing import needs_operator

__all__ = ["FusedLinear", "expand", "fused_linear", "linear", "multiply", "quantize_rows"]


def quantize_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`x` in an 8-bit type, and a scale for each row as [..., 1]."""
    if x.is_meta:
        return x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return _native.quantize_rows(x.detach(), TYPES[dtype])


def multiply(
    x: Tensor,
    packed: Tensor,
    rows: int,
    cols: int,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    bits: int = 0,
    group_size: int = 0,
    activation: str | Activation | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    input_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    residual_is_factor: bool = False,
) -> Tensor:
    """`spmul.linear`. With a `scale` the weight has 8 bits, and an `x` with no `input_scale` is converted to them."""
    weight = _native.Weight(packed, TYPES[dtype], (rows, cols), TWO_OF_FOUR, bits, group_size, False)
    if scale is not None and input_scale is None:
        options = settings(activation, x.dtype, None, False, None, gated, residual_is_factor)
        y: Tensor = _native.quantized_linear(x, weight, options, bias, scale, residual)
    elif bits and x.dtype != dtype and x.is_floating_point():
        options = settings(activation, torch.float32, None, False, None, gated, residual_is_factor)
        y = _native.linear(x.to(dtype), weight, options, bias, None, None, None, residual)
        y = y.to(x.dtype)
    else:
        options = settings(activation, out_dtype or dtype, None, False, None, gated, residual_is_factor)
        y = _native.linear(x, weight, options, bias, scale, input_scale, None, residual)
    return y


def empty_product(x: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    if x.dim() == 0 or x.shape[-1] != cols:
        raise ArgumentError(f"x is {list(x.shape)}, but the weight is [{rows}, {cols}]; expected {cols} columns")
    if dtype.itemsize > 1 and x.dtype != dtype:
        raise DTypeError(f"x has type {x.dtype}; expected the weight's, {dtype}")
    return x.new_empty((*x.shape[:-1], rows))


def weight_gradient(dy: Tensor, x: Tensor) -> Tensor:
    if x.dim() == 2:
        return torch.mm(dy.t(), x)
    tokens = math.prod(x.shape[:-1])
    return dy.reshape(tokens, dy.shape[-1]).T @ x.reshape(tokens, x.shape[-1])


class _Linear(NamedTuple):
    """`multiply`. In its derivatives, the rounding of x to the weight's type counts as the identity."""

    x: Tensor
    packed: Tensor
    rows: int
    cols: int
    dtype: torch.dtype
    bias: Tensor | None = None
    scale: Tensor | None = None
    bits: int = 0
    group_size: int = 0

    def run(self) -> Tensor:
        return multiply(*self)

    def describe(self) -> Tensor:
        return empty_product(self.x, self.rows, self.cols, self.x.dtype if self.bits else self.dtype)

    def saved(self, wanted: Container[str]) -> Container[str]:
        return ("packed", "scale", "x") if "scale" in wanted else ("packed", "scale")

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        found = {"bias": dy} if "bias" in wanted else {}
        if "x" in wanted:
            found["x"] = self._input_gradient(dy)
        if "scale" in wanted and self.scale is not None:
            by_weight = weight_gradient(dy.float(), self.x.float()) * self._dense(None, torch.float32)
            found["scale"] = by_weight.sum_to_size(self.scale.numel(), 1).reshape(self.scale.shape)
        return found

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        if "x" in given and self.x.dtype == self.dtype:
            yield _linear(*self._replace(x=given["x"].to(self.dtype), bias=None))
        elif "x" in given:
            yield functional.linear(given["x"], self._dense(self.scale, given["x"].dtype))
        if "scale" in given:
            yield functional.linear(self.x, self._dense(given["scale"], self.x.dtype))
        if "bias" in given:
            yield given["bias"]

    def stacked(self) -> "_Linear":
        return self

    def _input_gradient(self, dy: Tensor) -> Tensor:
        return dy @ self._dense(self.scale, dy.dtype)

    def _dense(self, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        weight = expand(self.packed, self.rows, self.cols, self.dtype, self.bits, self.group_size)
        return (weight if scale is None else weight.float() * scale.reshape(-1, 1)).to(dtype)


class _AskedLinear(_Linear):
    """Its forward pass has asked whether the transpose is 2:4. Any other call might find an older weight's answer."""

    def _input_gradient(self, dy: Tensor) -> Tensor:
        dx = sparse_input_gradient(dy, self.packed, self.rows, self.cols)
        return super()._input_gradient(dy) if dx is None else dx


_linear = define_product(
    "linear(Tensor x, Tensor packed, SymInt rows, SymInt cols, ScalarType dtype, Tensor? bias=None, Tensor? scale=None,"
    " int bits=0, int group_size=0) -> Tensor",
    _Linear,
)


class FusedLinear(NamedTuple):
    """`multiply`, with no derivatives. It is for graphs whose derivatives the compiler has already written out."""

    x: Tensor
    packed: Tensor
    rows: int
    cols: int
    dtype: torch.dtype
    bias: Tensor | None = None
    scale: Tensor | None = None
    bits: int = 0
    group_size: int = 0
    activation: str | None = None
    gated: bool = False
    residual: Tensor | None = None
    input_scale: Tensor | None = None
    out_dtype: torch.dtype | None = None
    residual_is_factor: bool = False

    def run(self) -> Tensor:
        return multiply(*self)

    def describe(self) -> Tensor:
        shape = (*self.x.shape[:-1], result_width(self.rows, self.gated))
        return self.x.new_empty(shape, dtype=self.out_dtype or self.x.dtype)


fused_linear = define(
    "fused_linear(Tensor x, Tensor packed, SymInt rows, SymInt cols, ScalarType dtype, Tensor? bias=None,"
    " Tensor? scale=None, int bits=0, int group_size=0, str? activation=None, bool gated=False, Tensor? residual=None,"
    " Tensor? input_scale=None, ScalarType? out_dtype=None, bool residual_is_factor=False) -> Tensor",
    FusedLinear,
)
_dispatch_fused = vars(fused_linear)["_op"]


def _call_fused(x: Tensor, *arguments: Any, **named: Any) -> Tensor:
    return (_dispatch_fused if needs_operator(x) else multiply)(x, *arguments, **named)


# Inductor's code calls the operator from Python. The dispatcher would convert each argument to C++ and back, only to
# reach `multiply`, which takes as long as launching the kernel does.
vars(fused_linear)["_op"] = _call_fused


def linear(
    x: Tensor,
    packed: Tensor,
    rows: int,
    cols: int,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    bits: int = 0,
    group_size: int = 0,
) -> Tensor:
    """`torch.ops.spmul.linear`, by the cheapest route that gives the same."""
    if needs_operator(x):
        return _linear(x, packed, rows, cols, dtype, bias, scale, bits, group_size)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, bias, scale)):
        has_asked = x.requires_grad and scale is None and not bits and ask_about_transpose(packed, rows, cols, dtype)
        kind = _AskedLinear if has_asked else _Linear
        return run_with_derivatives(kind(x, packed, rows, cols, dtype, bias, scale, bits, group_size))
    return multiply(x, packed, rows, cols, dtype, bias, scale, bits, group_size)
