"""A linear layer with a 2:4 weight: running, explaining and tuning it."""

from typing import Any

from spmul import _native
from spmul._core.activation import Activation
from spmul._core.arrays import Array
from spmul._core.errors import ArgumentError, DTypeError, Error, GradientError
from spmul._core.modules import load
from spmul._core.tracing import is_observed, is_tensor, needs_gradient
from spmul._general.explain import explain_product
from spmul._general.matrix import SparseMatrix
from spmul._structured.plan import Plan
from spmul._structured.settings import settings
from spmul._structured.weight import Sparse24


def _refusal(w: object) -> Error:
    if not isinstance(w, Sparse24):
        return DTypeError(f"w is a {type(w).__name__}; expected a Sparse24 from spmul.compress")
    return ArgumentError("w is transposed, so the product would sum along its ungrouped axis; pass it as [out, in]")


def _weight_of(w: Sparse24) -> _native.Weight:
    if not isinstance(w, Sparse24) or w._is_transposed:
        raise _refusal(w)
    return w._weight


def _untracked(operand: Any) -> Any:
    return operand.detach() if needs_gradient(operand) else operand


def linear(
    x: Array,
    w: Sparse24,
    bias: Array | float | None = None,
    *,
    activation: str | Activation | None = None,
    weight_scale: Array | float | None = None,
    input_scale: Array | float | None = None,
    gated: bool = False,
    residual: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    plan: Plan | None = None,
    fast: bool = False,
    kernel: str | None = None,
) -> Array:
    """activation(input_scale * weight_scale * (x @ w.T) + bias) + residual, in one kernel on the current stream.

    Args:
        x: [..., in], of the weight's type and on its device, with any strides.
        w: [out, in]. A batch of weights broadcasts against `x` as in `numpy.matmul`.
        bias: [out], or anything else that broadcasts to the result, of any real type.
        activation: "relu", "gelu", "gelu_tanh", "silu" or an `Activation`.
        weight_scale: one number, or one for each output feature as [out] or [out, 1].
        input_scale: one number, or one for each token as [...] or [..., 1].
        gated: `w` has 2h rows, the gate's first, and the result is activation(gate) * up, of width h. The bias and
            `weight_scale` cover all 2h.
        residual: has the result's shape, or broadcasts to it, in any real type.
        out_dtype: by default the type of `out`, or else that of `x`, but int32 for int8 and bfloat16 for fp8.
        out: receives the result, and is returned. It may be `residual`, and may overlap no other input.
        plan: from `tune`.
        fast: permits TF32 for 1:2 weights, and fp8's short accumulator.
        kernel: asks for "narrow", "wide" or "mma" on a GPU.
    """
    if not isinstance(w, Sparse24) or w._is_transposed:
        raise _refusal(w)
    if not (is_observed() and any(map(is_tensor, (x, bias, weight_scale, input_scale, out, residual)))):
        options = settings(activation, out_dtype, plan, fast, kernel, gated)
        try:
            return _native.linear(x, w._weight, options, bias, weight_scale, input_scale, out, residual)
        except GradientError:
            pass  # The extension has looked at every operand, which the usual call need then not do twice.
    load("spmul._structured.tensors")
    from spmul._structured import tensors

    return tensors.multiply(
        x,
        w,
        bias=bias,
        weight_scale=weight_scale,
        input_scale=input_scale,
        residual=residual,
        gated=gated,
        activation=activation,
        out_dtype=out_dtype,
        out=out,
        plan=plan,
        fast=fast,
        kernel=kernel,
    )


def explain(
    x: Array,
    w: Sparse24 | SparseMatrix,
    bias: Array | float | None = None,
    *,
    activation: str | Activation | None = None,
    weight_scale: Array | float | None = None,
    input_scale: Array | float | None = None,
    gated: bool = False,
    residual: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    plan: Plan | None = None,
    fast: bool = False,
    kernel: str | None = None,
) -> str:
    """The kernel that `linear` would run with these arguments, and why. The wording may change between releases.

    For a `SparseMatrix`, it is the kernel of `matmul(x, w.T)`.
    """
    if isinstance(w, SparseMatrix):
        if gated or any(each is not None for each in (weight_scale, input_scale, residual, plan, kernel)):
            raise ArgumentError("w is a SparseMatrix; expected no options but bias, activation, out_dtype and out")
        return explain_product(x, w, bias, activation, out_dtype, out)
    options = settings(activation, out_dtype, plan, fast, kernel, gated)
    x, bias, weight_scale, input_scale, out, residual = map(
        _untracked, (x, bias, weight_scale, input_scale, out, residual)
    )
    return _native.explain(x, _weight_of(w), options, bias, weight_scale, input_scale, out, residual)


def tune(
    x: Array,
    w: Sparse24,
    bias: Array | float | None = None,
    *,
    activation: str | Activation | None = None,
    weight_scale: Array | float | None = None,
    input_scale: Array | float | None = None,
    gated: bool = False,
    residual: Array | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    fast: bool = False,
    kernel: str | None = None,
) -> Plan:
    """Times each way to run `linear` with these arguments, with a cold cache, and gives the fastest.

    It waits for the GPU and writes to no argument, not even `out`.
    """
    options = settings(activation, out_dtype, None, fast, kernel, gated)
    x, bias, weight_scale, input_scale, out, residual = map(
        _untracked, (x, bias, weight_scale, input_scale, out, residual)
    )
    text, tuned, by_default = _native.tune(x, _weight_of(w), options, bias, weight_scale, input_scale, out, residual)
    return Plan(text, tuned or None, by_default or None)
