"""The types of a general product, which follow NumPy, or PyTorch for a result of its own."""

import numbers
from typing import Any

import numpy as np

from spmul import _native
from spmul._core.arrays import Library, Type, find_library, type_of
from spmul._core.errors import DTypeError, require_double
from spmul._core.modules import imported
from spmul._core.tracing import is_tensor


class Kind:
    """In order of promotion. Not an IntEnum, since PyTorch 2.11 cannot trace `real`, which hides int's attribute."""

    boolean, integer, real, complex = range(4)


_GENERAL_TYPES: list[Type] = [element for element in Type if element not in (Type.float8_e4m3fn, Type.float8_e5m2)]

# The rules are the library's. They are read into tables, which `torch.compile` can trace.
_PROMOTED = {(a, b): Type(_native.promote_types(a, b)) for a in _GENERAL_TYPES for b in _GENERAL_TYPES}
_WITH_SCALAR = {(a, b): Type(_native.promote_with_scalar(a, b)) for a in _GENERAL_TYPES for b in _GENERAL_TYPES}
_LETTERS = {element: element.numpy.kind for element in Type}
_KINDS = {"b": Kind.boolean, "i": Kind.integer, "u": Kind.integer, "c": Kind.complex}
_REAL_PARTS = {Type.complex64: Type.float32, Type.complex128: Type.float64}
_HALVES = frozenset({Type.float16, Type.bfloat16})
_WIDE_INTEGERS = frozenset({Type.int16, Type.int32, Type.int64, Type.uint16, Type.uint32, Type.uint64})

# For each type, the others with which a product has an integer that its 16-bit float cannot hold.
ILL_MATCHED = dict.fromkeys(_HALVES, _WIDE_INTEGERS) | dict.fromkeys(_WIDE_INTEGERS, _HALVES)


def general_type(dtype: Any, name: str) -> Type:
    element = type_of(dtype, name)
    if element not in _GENERAL_TYPES:
        raise DTypeError(
            f"{name} is {element}; expected bool, an integer, or a real or complex type of 16 bits or more"
        )
    return element


def kind_of(element: Type) -> int:
    return _KINDS.get(_LETTERS[element], Kind.real)


def widened(element: Type) -> Type:
    """fp32 for the 16-bit floats, which are summed in it and which SciPy lacks."""
    return Type.float32 if element in _HALVES else element


def promote(a: Type, b: Type, library: Library | None = None) -> Type:
    """In PyTorch an integer leaves a floating type alone. Otherwise it agrees with NumPy."""
    if library is not None and library.name == "torch" and (kind_of(a) < Kind.real) != (kind_of(b) < Kind.real):
        return a if kind_of(a) > kind_of(b) else b
    return _PROMOTED[a, b]


def working_type(a: Type, b: Type, library: Library) -> Type:
    """The type to which factors are converted. In fp16, 70000 would be infinite even if the product is small."""
    element = promote(a, b, library)
    return widened(element) if b in ILL_MATCHED.get(a, ()) else element


def promote_with_number(element: Type, number: complex, library: Library | None = None) -> Type:
    """A number counts only by its kind. The integers 0 and 1, being the defaults, leave even bool alone."""
    if isinstance(number, int):
        return _WITH_SCALAR[element, Type.bool if number in (0, 1) else Type.int64]
    if library is not None and library.name == "torch" and kind_of(element) < Kind.real:
        element = type_of(imported("torch").get_default_dtype())
    return _WITH_SCALAR[element, Type.float64 if isinstance(number, float) else Type.complex128]


def at_least_as_wide(element: Type, result: Type) -> Type:
    """The type in which to work out a value of `element` that will be stored as `result`."""
    if kind_of(element) < Kind.complex:
        result = _REAL_PARTS.get(result, result)
    wider = promote(element, result)
    return wider if kind_of(wider) <= kind_of(result) else element  # uint64 and int64 promote to float64.


def require_same_kind_cast(source: Type, target: Type, name: str) -> None:
    if kind_of(source) > kind_of(target) or (_LETTERS[source], _LETTERS[target]) == ("i", "u"):
        raise DTypeError(f"{name} is {target}, which cannot hold {source} values; expected a same-kind cast")


def number_of(value: Any, name: str) -> complex:
    """A Python int that fits 64 bits, a float or a complex number."""
    if (library := find_library(value)) is not None:
        if value.ndim != 0 or (is_tensor(value) and (value.requires_grad or imported("torch").compiler.is_compiling())):
            raise DTypeError(f"{name} is an array; expected a plain number in a general sparse product")
        library.require_untraced(value)
        value = value.item()
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, numbers.Integral) and -(2**63) <= int(value) < 2**64:
        return int(value)
    if not isinstance(value, numbers.Complex):
        raise DTypeError(f"{name} is a {type(value).__name__}; expected a number")
    return require_double(value, name) if isinstance(value, numbers.Real) else complex(value)
