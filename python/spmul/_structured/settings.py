"""The options of a 2:4 product that are not arrays."""

import functools
import math
from typing import Any

from spmul import _native
from spmul._core.activation import ACTIVATIONS, as_activation
from spmul._core.arrays import type_of
from spmul._core.errors import choose
from spmul._structured.plan import text_of

_KERNELS = {"auto": 0, "narrow": 1, "wide": 2, "mma": 3}


def _make_settings(
    activation: Any, out_dtype: Any, plan: Any, fast: Any, kernel: Any, gated: Any, residual_is_factor: bool
) -> _native.Settings:
    if activation is None:
        parameters = (0, 0.0, math.inf, 1.0)
    else:
        given = as_activation(activation)
        parameters = (ACTIVATIONS[given.name], float(given.threshold), float(given.upper_bound), float(given.scale))
    return _native.Settings(
        *parameters,
        0 if out_dtype is None else type_of(out_dtype, "out_dtype"),
        bool(fast),
        0 if kernel is None else choose("kernel", kernel, _KERNELS),
        text_of(plan),
        bool(gated),
        residual_is_factor,
    )


_remembered_settings = functools.lru_cache(maxsize=4096)(_make_settings)


def settings(
    activation: Any,
    out_dtype: Any,
    plan: Any,
    fast: Any,
    kernel: Any,
    gated: Any = False,
    residual_is_factor: bool = False,
) -> _native.Settings:
    """Checks the options once for each combination, since a small product takes only microseconds."""
    try:
        return _remembered_settings(activation, out_dtype, plan, fast, kernel, gated, residual_is_factor)
    except TypeError:
        pass  # An option may be unhashable, and deserves the error that names it.
    return _make_settings(activation, out_dtype, plan, fast, kernel, gated, residual_is_factor)
