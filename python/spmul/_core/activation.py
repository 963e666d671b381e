"""Activations: their parameters, and their values and slopes in the operations of an array library."""

import dataclasses
import math
import numbers

from spmul._core.arrays import Array, Library
from spmul._core.errors import ArgumentError, choose, require_double
from spmul._core.modules import imported

ACTIVATIONS = {"relu": 1, "gelu": 2, "gelu_tanh": 3, "silu": 4}

# GELU's tanh form is z * sigmoid(_LINEAR * z + _CUBIC * z**3).
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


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
        choose("activation", self.name, ACTIVATIONS)
        for field in ("threshold", "upper_bound", "scale"):
            value = getattr(self, field)
            if not isinstance(value, numbers.Real) or value != value:
                raise ArgumentError(f"{field} is {value!r}; expected a real number")
            require_double(value, field)
        if self.name != "relu" and (self.threshold, self.upper_bound) != (0, math.inf):
            raise ArgumentError(f"threshold and upper_bound belong to 'relu', but the activation is {self.name!r}")


def as_activation(given: str | Activation) -> Activation:
    return given if isinstance(given, Activation) else Activation(given)


def _gate(z: Array, name: str, library: Library) -> Array:
    """Every activation but ReLU is z times this."""
    special = library.special_functions(f"{name!r} in a general product")
    if name == "gelu":
        return special.ndtr(z)
    return special.expit(z if name == "silu" else _LINEAR * z + _CUBIC * z**3)


def activate(z: Array, activation: Activation, library: Library) -> Array:
    if activation.name == "relu":
        clipped = z if activation.upper_bound == math.inf else z.clip(None, float(activation.upper_bound))
        arrays = imported(library.name)
        y = arrays.where(z <= float(activation.threshold), arrays.zeros_like(z), clipped)
    else:
        y = z * _gate(z, activation.name, library)
    return y if activation.scale == 1 else y * float(activation.scale)


def slope(z: Array, activation: Activation, library: Library) -> Array:
    """The derivative of `activate`."""
    if activation.name == "relu":
        return ((z > activation.threshold) & (z <= activation.upper_bound)) * activation.scale
    gate = _gate(z, activation.name, library)
    if activation.name == "gelu":
        gate_slope = imported(library.name).exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
    else:
        gate_slope = gate * (1 - gate) * (1 if activation.name == "silu" else _LINEAR + 3 * _CUBIC * z**2)
    return (gate + z * gate_slope) * activation.scale
