"""The options of a 2:4 product that are not arrays."""

import dataclasses
import functools
import math
import numbers
from typing import Any

from spmul import _native
from spmul._core.arrays import type_of
from spmul._core.errors import ArgumentError, DTypeError, choose, require_double
from spmul._structured.plan import Plan

_ACTIVATIONS = {"relu": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4}
_KERNELS = {"auto": 0, "narrow": 1, "wide": 2, "mma": 3}


@dataclasses.dataclass(frozen=True)
class Activation:
    """An activation with parameters: `Activation("relu", upper_bound=6)` is ReLU6.

    ReLU gives 0 where x <= threshold, and min(x, upper_bound) elsewhere. `scale` multiplies any activation's result.
    """

    __module__ = "spmul"  # What pickles record must last.

    name: str
    _: dataclasses.KW_ONLY
    threshold: float = 0.0
    upper_bound: float = math.inf
    scale: float = 1.0

    def __post_init__(self) -> None:
        choose("activation", self.name, _ACTIVATIONS)
        for field in ("threshold", "upper_bound", "scale"):
            value = getattr(self, field)
            if not isinstance(value, numbers.Real) or value != value:
                raise ArgumentError(f"{field} is {value!r}; expected a real number")
            require_double(value, field)
        if self.name != "relu" and (self.threshold, self.upper_bound) != (0, math.inf):
            raise ArgumentError(f"threshold and upper_bound belong to 'relu', but the activation is {self.name!r}")


def _make_settings(activation: Any, out_dtype: Any, plan: Any, fast: Any, kernel: Any) -> _native.Settings:
    if activation is None:
        parameters = (0, 0.0, math.inf, 1.0)
    else:
        given = activation if isinstance(activation, Activation) else Activation(activation)
        parameters = (_ACTIVATIONS[given.name], float(given.threshold), float(given.upper_bound), float(given.scale))
    if plan is not None and not isinstance(plan, Plan):
        raise DTypeError(f"plan is a {type(plan).__name__}; expected a Plan from spmul.tune or Plan.from_json")
    return _native.Settings(
        *parameters,
        0 if out_dtype is None else type_of(out_dtype, "out_dtype"),
        bool(fast),
        0 if kernel is None else choose("kernel", kernel, _KERNELS),
        "" if plan is None else plan.to_json(),
    )


_remembered_settings = functools.lru_cache(maxsize=4096)(_make_settings)


def settings(activation: Any, out_dtype: Any, plan: Any, fast: Any, kernel: Any) -> _native.Settings:
    """Checks the options once for each combination, since a small product takes only microseconds."""
    try:
        return _remembered_settings(activation, out_dtype, plan, fast, kernel)
    except TypeError:
        pass  # An option may be unhashable, and deserves the error that names it.
    return _make_settings(activation, out_dtype, plan, fast, kernel)
