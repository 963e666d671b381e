"""Turns a call of `linear` or `matmul` into one of its operator. `torch.compile` traces all of this."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from spmul._core.activation import as_activation
from spmul._core.arrays import find_library, library_of, type_of
from spmul._core.arrays.torch_library import LIBRARY, as_tensor
from spmul._core.errors import ArgumentError, DTypeError, GradientError, require_double
from spmul._core.operators import not_tensors, write_result
from spmul._core.tracing import needs_gradient
from spmul._structured import grouped_operator
from spmul._structured.operators import structured_matmul
from spmul._structured.plan import Plan, text_of
from spmul._structured.weight import PATTERNS, Sparse24

_OUTPUT_TYPES = {torch.int8: torch.int32, torch.float8_e4m3fn: torch.bfloat16, torch.float8_e5m2: torch.bfloat16}
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def _operand(given: Any, name: str, device: torch.device, dtype: torch.dtype) -> Tensor | None:
    if given is None:
        return None
    if find_library(given) is not None:
        return as_tensor(given)
    if name == "residual":
        raise DTypeError(f"residual is a {type(given).__name__}; expected a NumPy, PyTorch or CuPy array")
    if not isinstance(given, numbers.Real):
        raise DTypeError(f"{name} is a {type(given).__name__}; expected a real number or an array")
    number = require_double(given, name)
    if _LARGEST_FLOAT32 < abs(number) < math.inf:
        raise ArgumentError(f"{name} is too large for float32; expected at most 3.4e38 in magnitude")
    return torch.full((), number, dtype=dtype, device=device)


def _is_number(given: Any, number: int) -> bool:
    return isinstance(given, numbers.Real) and given == number


def multiply(
    x: Any,
    w: Sparse24,
    *,
    is_left: bool = False,
    gated: bool = False,
    activation: Any,
    out_dtype: Any,
    out: Any,
    plan: Plan | None,
    fast: bool,
    kernel: str | None,
    **operands: Any,
) -> Tensor:
    """`operands` are the bias, the scales, `c`, the residual and the groups' ends, by the operator's names."""
    if not isinstance(x, Tensor) or not isinstance(out, Tensor | None):
        raise not_tensors()
    dtype = LIBRARY.dtype(w._type)
    if out_dtype is not None:
        out_dtype = LIBRARY.dtype(type_of(out_dtype, "out_dtype"))
    else:
        out_dtype = _OUTPUT_TYPES.get(dtype, dtype) if out is None else out.dtype
    if _is_number(operands.get("beta"), 0):
        operands["beta"] = operands["c"] = None
    for name in ("weight_scale", "input_scale", "alpha"):
        if _is_number(operands.get(name), 1):
            operands[name] = None
    is_wanted = needs_gradient(x) or any(needs_gradient(each) for each in operands.values())
    if is_wanted and not out_dtype.is_floating_point:
        raise GradientError(f"an operand requires a gradient, which a result of {out_dtype} cannot carry")

    named: dict[str, Any] = {}
    for name, given in operands.items():
        is_exact = name == "bias" and out_dtype == torch.int32  # An int32 result is exact beyond 2^24.
        named[name] = _operand(given, name, x.device, torch.float64 if is_exact else torch.float32)
    if activation is not None:
        given = as_activation(activation)
        named.update(activation=given.name, threshold=float(given.threshold), scale=float(given.scale))
        named.update(upper_bound=None if given.upper_bound == math.inf else float(given.upper_bound))
    if x.is_cuda and not isinstance(w._buffer, Tensor) and (owner := library_of(w._buffer)).gpu(w._buffer) is not None:
        owner.record_stream(w._buffer)  # The operator can tell only PyTorch's allocator.
    named.update(bits=w.bits or 0, group_size=w.group_size or 0, pattern=PATTERNS[w.pattern], records_stream=True)
    named.update(fast=bool(fast), family=kernel, plan=text_of(plan) or None, gated=bool(gated))
    factors = x, as_tensor(w._buffer), w._shape, dtype, out_dtype
    if "ends" in named:
        y = grouped_operator.multiply(grouped_operator.Grouped(*factors, **named))
    else:
        y = structured_matmul(*factors, is_left=is_left, **named)
    return y if out is None else write_result(y, out)
