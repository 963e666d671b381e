"""The operators behind `linear` and `matmul` with a 2:4 weight.

The forward pass is the usual kernel. The gradient of the dense factor sums along the weight's ungrouped axis, so it
expands the weight.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spmul import _native
from spmul._core.activation import Activation
from spmul._core.arrays.torch_library import TYPES
from spmul._core.errors import ArgumentError
from spmul._core.operators import define, define_product, skip_dispatcher
from spmul._structured.epilogue import result_tangent, result_width, slopes, sums_gradient
from spmul._structured.plan import Plan
from spmul._structured.settings import settings


class _Expand(NamedTuple):
    """The dense form of a packed weight. `pattern` is a value of spmul_pattern."""

    packed: Tensor
    rows: int
    cols: int
    dtype: torch.dtype
    bits: int = 0
    group_size: int = 0
    pattern: int = 0
    batches: Sequence[int] = ()

    def run(self) -> Tensor:
        shape = (*self.batches, self.rows, self.cols)
        weight = _native.Weight(self.packed, TYPES[self.dtype], shape, self.pattern, self.bits, self.group_size, False)
        dense: Tensor = weight.to_dense()
        return dense

    def describe(self) -> Tensor:
        return self.packed.new_empty((*self.batches, self.rows, self.cols), dtype=self.dtype)


expand = define(
    "expand(Tensor packed, SymInt rows, SymInt cols, ScalarType dtype, int bits=0, int group_size=0, int pattern=0,"
    " SymInt[] batches=[]) -> Tensor",
    _Expand,
)

# Before the activation, the result is a sum of these products. "x" stands for the product of x and the weight.
_TERMS = (("x", "weight_scale", "input_scale", "alpha"), ("c", "beta"), ("bias",))
_OPERANDS = tuple(name for term in _TERMS for name in term)


def activation_of(call: Any) -> Activation | None:
    """From the four arguments in which an operator takes it."""
    if call.activation is None:
        return None
    upper_bound = math.inf if call.upper_bound is None else call.upper_bound
    return Activation(call.activation, threshold=call.threshold, upper_bound=upper_bound, scale=call.scale)


def native_arguments(call: Any) -> tuple[_native.Weight, _native.Settings]:
    """From the arguments that the operators for plain and grouped products share."""
    layout = TYPES[call.dtype], call.shape, call.pattern, call.bits, call.group_size
    plan = None if call.plan is None else Plan(call.plan)
    return (
        _native.Weight(call.packed, *layout, call.records_stream),
        settings(activation_of(call), call.out_dtype, plan, call.fast, call.family, call.gated),
    )


class _Matmul(NamedTuple):
    """`spmul.linear`, or `spmul.matmul` if the weight is on the left or there is an `alpha`, a `beta` or a `c`."""

    x: Tensor
    packed: Tensor
    shape: Sequence[int]
    dtype: torch.dtype
    out_dtype: torch.dtype
    bias: Tensor | None = None
    weight_scale: Tensor | None = None
    input_scale: Tensor | None = None
    fast: bool = False
    bits: int = 0
    group_size: int = 0
    pattern: int = 0
    is_left: bool = False
    alpha: Tensor | None = None
    beta: Tensor | None = None
    c: Tensor | None = None
    activation: str | None = None
    threshold: float = 0.0
    upper_bound: float | None = None  # Saved graphs have no spelling for infinity.
    scale: float = 1.0
    family: str | None = None  # The option `kernel`. Inductor cannot pass an argument of that name.
    plan: str | None = None
    records_stream: bool = False  # For the buffer of a Sparse24, which may be dropped while a stream reads it.
    gated: bool = False
    residual: Tensor | None = None

    def run(self) -> Tensor:
        weight, options = native_arguments(self)
        if not self.is_left and self.alpha is self.beta is self.c is None:
            scales = self.weight_scale, self.input_scale
            y = _native.linear(self.x, weight, options, self.bias, *scales, None, self.residual)
        elif self.weight_scale is self.input_scale is self.residual is None and not self.gated:
            beta = 0 if self.beta is self.c is None else self.beta
            y = _native.matmul(self.x, weight, options, self.is_left, self.alpha, beta, self.c, self.bias, None)
        else:
            raise ArgumentError("scales, gated and residual do not go with is_left, alpha, beta or c")
        return y  # type: ignore[no-any-return]

    def describe(self) -> Tensor:
        *batches, rows, cols = self.shape
        is_column = self.is_left and self.x.ndim > 1
        if self.x.ndim == 0 or self.x.shape[-2 if is_column else -1] != cols:
            what = "rows" if is_column else "columns"
            raise ArgumentError(
                f"x is {list(self.x.shape)}, but the weight is {list(self.shape)}; expected {cols} {what}"
            )
        rows = result_width(rows, self.gated)
        inner = (rows, self.x.shape[-1]) if is_column else (*self.x.shape[-2:-1], rows)
        return self.x.new_empty((*torch.broadcast_shapes(self.x.shape[:-2], batches), *inner), dtype=self.out_dtype)

    def saved(self, wanted: Container[str]) -> Container[str]:
        if not self._is_linear() or any(name in wanted for name in ("weight_scale", "input_scale", "alpha", "beta")):
            return set(self._fields) - {"residual"}
        return "packed", "weight_scale", "input_scale", "alpha", "beta"

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        found = {"residual": dy} if "residual" in wanted else {}
        dz = dy if self._is_linear() else sums_gradient(dy.float(), self._slopes(), self.gated)
        for name in filter(wanted.__contains__, _OPERANDS):
            gradient = self._times_other_factors(dz, name, dz.shape)
            if name == "x":
                gradient = self._times_weight(gradient)
            elif name not in ("c", "bias"):
                given = getattr(self, name)
                gradient = gradient.sum_to_size(self._aligned(name, given, dz.shape).shape).reshape(given.shape)
            found[name] = gradient
        return found

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        shape = self._replace(gated=False).describe().shape
        factors = None if self._is_linear() else self._slopes()
        for name, tangent in given.items():
            if name == "residual":
                yield tangent
                continue
            change = self._bare(tangent) if name == "x" else self._aligned(name, tangent, shape).float()
            change = self._times_other_factors(change, name, shape)
            yield change if factors is None else result_tangent(change, factors, self.gated)

    def stacked(self) -> "_Matmul | None":
        by_row = (self.input_scale, self.alpha, self.beta)
        if len(self.shape) > 2 or any(scale is not None and scale.ndim > 0 for scale in by_row):
            return None
        return self._replace(is_left=self.is_left and self.x.ndim > 2)

    def _is_linear(self) -> bool:
        return self.activation is None and not self.gated

    def _slopes(self) -> Tensor:
        sums = self._replace(activation=None, gated=False, residual=None, out_dtype=torch.float32)
        return slopes(structured_matmul(*sums._replace(plan=None, family=None)), activation_of(self), self.gated)

    def _bare(self, x: Tensor) -> Tensor:
        """The product of `x` and the weight alone, in fp32."""
        bare = _Matmul(x.to(self.dtype), self.packed, self.shape, self.dtype, torch.float32, is_left=self.is_left)
        return structured_matmul(*bare._replace(bits=self.bits, group_size=self.group_size, pattern=self.pattern))

    def _aligned(self, name: str, operand: Tensor, shape: Sequence[int]) -> Tensor:
        """A view of a scale that broadcasts to a result of `shape`, as the extension reads it."""
        has_tokens = self._has_tokens(shape)
        if name in ("c", "bias") or operand.ndim == 0:
            return operand
        if name == "weight_scale":
            if operand.ndim >= len(self.shape):
                operand = operand.reshape(*operand.shape[:-2], math.prod(operand.shape[-2:]))
            return operand.unsqueeze(-2) if has_tokens else operand
        return operand.unsqueeze(-1) if has_tokens and (operand.ndim == 1 or operand.shape == shape[:-1]) else operand

    def _times_other_factors(self, change: Tensor, name: str, shape: Sequence[int]) -> Tensor:
        (term,) = (term for term in _TERMS if name in term)
        for other in term:
            if other != name and (factor := getattr(self, other)) is not None:
                factor = self._bare(factor) if other == "x" else self._aligned(other, factor, shape)
                change = change.float() * factor.float()
        return change

    def _times_weight(self, dz: Tensor) -> Tensor:
        *batches, rows, cols = self.shape
        weight = expand(self.packed, rows, cols, self.dtype, self.bits, self.group_size, self.pattern, batches)
        if dz.dtype != weight.dtype or weight.itemsize == 1:
            dz, weight = dz.float(), weight.float()
        if not self._has_tokens(dz.shape):
            return (dz.unsqueeze(-2) @ weight).squeeze(-2)
        return weight.mT @ dz if self.is_left else dz @ weight

    def _has_tokens(self, shape: Sequence[int]) -> bool:
        """Whether x is more than a vector. It is read from the result's shape, since x may not have been saved."""
        return len(shape) >= len(self.shape)


structured_matmul = define_product(
    "structured_matmul(Tensor x, Tensor packed, SymInt[] shape, ScalarType dtype, ScalarType out_dtype,"
    " Tensor? bias=None, Tensor? weight_scale=None, Tensor? input_scale=None, bool fast=False, int bits=0,"
    " int group_size=0, int pattern=0, bool is_left=False, Tensor? alpha=None, Tensor? beta=None, Tensor? c=None,"
    " str? activation=None, float threshold=0.0, float? upper_bound=None, float scale=1.0, str? family=None,"
    " str? plan=None, bool records_stream=False, bool gated=False, Tensor? residual=None) -> Tensor",
    _Matmul,
)
skip_dispatcher(structured_matmul, _Matmul)
