"""The operators in `torch.ops.spmul`, through which autograd, `torch.compile` and `torch.export` see the kernels.

A packed weight travels as a uint8 tensor with its sizes and type. `Library.define` costs a tenth of what `custom_op`
does at each call, and eager calls skip even that.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spmul import _native
from spmul._core.errors import ArgumentError, DTypeError
from spmul._structured import weight as _weights
from spmul._structured.formats.two_four import WEIGHT_TYPES
from spmul._structured.settings import settings
from spmul.torch._tracing import is_transformed, needs_operator

_TYPES = {getattr(torch, element.name): int(element) for element in WEIGHT_TYPES}
_SETTINGS = {dtype: settings(None, dtype, None, False, None) for dtype in _TYPES}
_TWO_OF_FOUR = 0

_library = torch.library.Library("spmul", "DEF")


def _define(schema: str, run: Callable[..., Tensor], describe: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`describe` gives the results' shapes and types, for tensors that have no values."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"spmul::{name}", describe, lib=_library)
    operator: Callable[..., Tensor] = getattr(torch.ops.spmul, name).default
    return operator


def _empty_packed(weight: Tensor) -> Tensor:
    size = _weights.packed_bytes([int(size) for size in weight.shape], weight.dtype)
    return weight.new_empty(size, dtype=torch.uint8)


def _pack(weight: Tensor) -> Tensor:
    """For a weight that is known to be 2:4. It does not wait for the GPU, so it can be captured in a CUDA graph."""
    return _weights.pack(weight, "2:4", checks=False)._buffer  # type: ignore[no-any-return]


def _expand(packed: Tensor, rows: int, cols: int, dtype: torch.dtype, bits: int = 0, group_size: int = 0) -> Tensor:
    dense: Tensor = _native.Weight(packed, _TYPES[dtype], (rows, cols), _TWO_OF_FOUR, bits, group_size).to_dense()
    return dense


pack = _define("pack(Tensor weight) -> Tensor", _pack, _empty_packed)
expand = _define(
    "expand(Tensor packed, SymInt rows, SymInt cols, ScalarType dtype, int bits=0, int group_size=0) -> Tensor",
    _expand,
    lambda packed, rows, cols, dtype, *rest: packed.new_empty((rows, cols), dtype=dtype),
)


def quantize_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`x` in an 8-bit type, and a scale for each row as [..., 1]."""
    if x.is_meta:
        return x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return _native.quantize_rows(x.detach(), _TYPES[dtype])


def dequantize(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (weight if scale is None else weight.float() * scale).to(dtype)


def multiply(
    x: Tensor,
    packed: Tensor,
    rows: int,
    cols: int,
    dtype: torch.dtype,
    bias: Tensor | None,
    scale: Tensor | None,
    bits: int = 0,
    group_size: int = 0,
) -> Tensor:
    """x @ weight.T + bias. With a `scale` the weight has 8 bits, and `x` is converted to them first."""
    weight = _native.Weight(packed, _TYPES[dtype], (rows, cols), _TWO_OF_FOUR, bits, group_size)
    if bits and x.dtype != dtype and x.is_floating_point():
        wide: Tensor = _native.linear(x.to(dtype), weight, _SETTINGS[torch.float32], bias, None, None, None)
        return wide.to(x.dtype)
    tokens, token_scale = (x, None) if scale is None else _native.quantize_rows(x, _TYPES[dtype])
    out_dtype = dtype if scale is None else x.dtype
    y: Tensor = _native.linear(tokens, weight, _SETTINGS[out_dtype], bias, scale, token_scale, None)
    return y


def _multiply_packed(*arguments: Any) -> Tensor:
    return multiply(*arguments[:7], *arguments[8:])


def _multiply_pruned(x: Tensor, weight: Tensor, bias: Tensor | None, is_tiled: bool) -> Tensor:
    rows, cols = weight.shape
    return multiply(x, _pack(weight), rows, cols, weight.dtype, bias, None)


def _empty_product(x: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    if x.dim() == 0 or x.shape[-1] != cols:
        raise ArgumentError(f"x is {list(x.shape)}, but the weight is [{rows}, {cols}]; expected {cols} columns")
    if dtype.itemsize > 1 and x.dtype != dtype:
        raise DTypeError(f"x has type {x.dtype}; expected the weight's, {dtype}")
    return x.new_empty((*x.shape[:-1], rows))


def _empty_linear(x: Tensor, packed: Tensor, rows: int, cols: int, dtype: torch.dtype, *rest: Any) -> Tensor:
    has_levels = any(rest[3:4])
    return _empty_product(x, rows, cols, x.dtype if has_levels else dtype)


# `is_tiled` says that the weight's transpose is 2:4 too. Only the backward pass reads it.
_linear = _define(
    "linear(Tensor x, Tensor packed, SymInt rows, SymInt cols, ScalarType dtype, Tensor? bias, Tensor? scale,"
    " bool is_tiled, int bits=0, int group_size=0) -> Tensor",
    _multiply_packed,
    _empty_linear,
)
# The same product from a dense weight that is known to be 2:4, and that may need a gradient.
_pruned_linear = _define(
    "pruned_linear(Tensor x, Tensor weight, Tensor? bias, bool is_tiled) -> Tensor",
    _multiply_pruned,
    lambda x, weight, bias, is_tiled: _empty_product(x, weight.shape[0], weight.shape[1], weight.dtype),
)


def _as_tokens(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _input_gradient(dy: Tensor, weight: Tensor, is_tiled: bool) -> Tensor:
    is_batched = is_transformed() or torch._C._functorch.is_legacy_batchedtensor(dy)  # It then has no memory to read.
    if is_batched or not is_tiled:
        return dy @ weight
    # The gradient of a sum has strides of zero, which the fast kernels cannot address.
    return pruned_linear(dy.contiguous(), weight.T, None, True)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, packed, rows, cols, dtype, _, scale, ctx.is_tiled, bits, group_size = inputs
    ctx.layout = rows, cols, dtype, bits, group_size
    ctx.save_for_backward(packed, scale)


def _linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """The rounding of a quantized layer's input counts as the identity."""
    packed, scale = ctx.saved_tensors
    dx = None
    if ctx.needs_input_grad[0]:
        dx = _input_gradient(dy, dequantize(expand(packed, *ctx.layout), scale, dy.dtype), ctx.is_tiled)
    db = _as_tokens(dy).sum(0) if ctx.needs_input_grad[5] else None
    return dx, None, None, None, None, db, None, None, None, None


def _save_pruned_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.is_tiled = inputs
    ctx.save_for_backward(x, weight)


def _pruned_linear_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
    return (
        _input_gradient(dy, weight, ctx.is_tiled) if needs_dx else None,
        _as_tokens(dy).T @ _as_tokens(x) if needs_dw else None,
        _as_tokens(dy).sum(0) if needs_db else None,
        None,
    )


def _differentiable(
    operator: Any, run: Callable[..., Tensor], save: Callable[..., None], differentiate: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Gives an operator its gradient. Eager calls get the same through a Function, which spares them the dispatcher."""
    torch.library.register_autograd(operator, differentiate, setup_context=save, lib=_library)

    class SparseProduct(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            output = run(*inputs)
            save(ctx, inputs, output)
            return output

        backward = staticmethod(differentiate)

    def call(x: Tensor, *rest: Any) -> Tensor:
        y: Tensor = operator(x, *rest) if needs_operator(x) else SparseProduct.apply(x, *rest)
        return y

    return call


linear = _differentiable(_linear, _multiply_packed, _save_linear, _linear_backward)
pruned_linear = _differentiable(_pruned_linear, _multiply_pruned, _save_pruned_linear, _pruned_linear_backward)
