"""The types of a general product, which follow NumPy."""

import enum
import functools
import numbers
from typing import Any

import numpy as np

from spmul import _native
from spmul._core.arrays import Type, find_library, type_of
from spmul._core.errors import DTypeError, require_double


class Kind(enum.IntEnum):
    boolean = 0
    integer = 1
    real = 2
    complex = 3


def general_type(dtype: Any, name: str) -> Type:
    element = type_of(dtype, name)
    if element in (Type.float8_e4m3fn, Type.float8_e5m2):
        raise DTypeError(
            f"{name} is {element}; expected bool, an integer, or a real or complex type of 16 bits or more"
        )
    return element


def kind_of(element: Type) -> Kind:
    return {"b": Kind.boolean, "i": Kind.integer, "u": Kind.integer, "c": Kind.complex}.get(
        element.numpy.kind, Kind.real
    )


def widened(element: Type) -> Type:
    """fp32 for the 16-bit floats, which are summed in it and which SciPy lacks."""
    return Type.float32 if element in (Type.float16, Type.bfloat16) else element


@functools.cache
def promote(a: Type, b: Type) -> Type:
    return Type(_native.promote_types(a, b))


def promote_with_number(element: Type, number: complex) -> Type:
    """A number counts only by its kind. The integers 0 and 1, being the defaults, leave even bool alone."""
    if isinstance(number, int):
        return Type.int64 if element is Type.bool and number not in (0, 1) else element
    if isinstance(number, float):
        return element if kind_of(element) >= Kind.real else Type.float64
    return promote(element, Type.complex64) if kind_of(element) >= Kind.real else Type.complex128


def require_same_kind_cast(source: Type, target: Type, name: str) -> None:
    if kind_of(source) > kind_of(target) or (source.numpy.kind, target.numpy.kind) == ("i", "u"):
        raise DTypeError(f"{name} is {target}, which cannot hold {source} values; expected a same-kind cast")


def number_of(value: Any, name: str) -> complex:
    """A Python int that fits 64 bits, a float or a complex number."""
    if find_library(value) is not None:
        if value.ndim != 0 or getattr(value, "requires_grad", False):
            raise DTypeError(f"{name} is an array; expected a plain number in a general sparse product")
        value = value.item()
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**64:
        return int(value)
    if not isinstance(value, numbers.Complex):
        raise DTypeError(f"{name} is a {type(value).__name__}; expected a number")
    return require_double(value, name) if isinstance(value, numbers.Real) else complex(value)
