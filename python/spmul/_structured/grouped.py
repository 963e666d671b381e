"""The products of a mixture of experts: a 2:4 weight for each group of rows."""

from typing import Any

from spmul import _native
from spmul._core.activation import Activation
from spmul._core.arrays import Array, library_of
from spmul._core.errors import GradientError
from spmul._core.modules import load
from spmul._core.tracing import is_observed, is_tensor
from spmul._structured.linear import _weight_of
from spmul._structured.plan import Plan
from spmul._structured.settings import settings
from spmul._structured.weight import Sparse24


def grouped_linear(
    x: Array,
    w: Sparse24,
    ends: Array,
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
    """`linear` of each group of rows with its own weight, in one kernel. The other options are `linear`'s.

    Args:
        x: [rows, in], sorted by group.
        w: [groups, out, in].
        ends: [groups] of int32 or int64 on x's device: the row at which each group ends. Later rows give zeros. Ends
            that fall or pass the last row raise on the CPU. A GPU's call does not wait to see them, and gives NaN.
        bias: [groups, out], or [out] for all groups.
        weight_scale: one number, or [out], [groups, out] or [groups, out, 1].
    """
    weight = _weight_of(w)
    library_of(ends, "ends")
    if not (is_observed() and any(map(is_tensor, (x, ends, bias, weight_scale, input_scale, out, residual)))):
        options = settings(activation, out_dtype, plan, fast, kernel, gated)
        try:
            return _native.linear(x, weight, options, bias, weight_scale, input_scale, out, residual, ends)
        except GradientError:
            pass
    load("spmul._structured.tensors")
    from spmul._structured import tensors

    return tensors.multiply(
        x,
        w,
        ends=ends,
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
