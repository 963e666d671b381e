"""Each format of a 2:4 weight is a type, in a module of its own. This one tells which a weight's tensors are in."""

import math
from collections.abc import Container, Mapping
from typing import Any

from spmul._core.arrays import Array, Type, library_of
from spmul._core.errors import FormatError
from spmul._structured.formats import two_four
from spmul._structured.formats.base import Format, Reader, check_part
from spmul._structured.formats.quantized import Quantization
from spmul._structured.formats.two_four import PLAIN, TwoFour

__all__ = ["FORMATS", "PLAIN", "Format", "check", "check_sizes", "format_of", "stored_as"]

FORMATS: tuple[type[Format], ...] = (TwoFour, Quantization)


def format_of(bits: int | None, group_size: int | None) -> Format:
    """The format that a caller's options ask for."""
    return PLAIN if bits is None else Quantization.checked(bits, group_size)


def stored_as(prefix: str, names: Container[str]) -> type[Format]:
    """The format that the tensors whose names start with `prefix` are meant to be in, even if some are missing."""
    has_levels = any(prefix + part in names for part in ("levels", "quantization"))
    return Quantization if has_levels and prefix + "compressed" not in names else TwoFour


def check_sizes(prefix: str, tensors: Mapping[str, Any], read: Reader) -> tuple[Format, tuple[int, ...]]:
    """The format and shape of a stored weight. Its large parts are checked by their `dtype` and `shape` alone."""
    kind = stored_as(prefix, tensors)
    two_four.require_parts(prefix, tensors, kind.PARTS)
    sizes = tensors[prefix + "shape"]
    count = math.prod(sizes.shape)
    is_list = 2 <= count <= 16 and tuple(sizes.shape) in ((count,), (count, 1))  # Never read a large tensor here.
    check_part(prefix + "shape", sizes, (Type.int64, Type.int32), sizes.shape if is_list else (2, 1))
    format, shape = kind.of_parts(prefix, tensors, read), read(sizes)
    if min(shape) < 0:
        raise FormatError(f"tensor '{prefix}shape' holds {shape}; expected sizes of 0 or more")
    format.check_sizes(prefix, tensors, shape, f", since '{prefix}shape' holds {shape} and the weight has {format}")
    return format, tuple(shape)


def check(prefix: str, tensors: Mapping[str, Array]) -> tuple[Format, tuple[int, ...]]:
    """As `check_sizes`, for arrays in memory, and checks the bitmask's bits too."""
    for name in (prefix + part for part in stored_as(prefix, tensors).PARTS if prefix + part in tensors):
        library_of(tensors[name], f"'{name}'")
    format, shape = check_sizes(prefix, tensors, lambda part: part.reshape(-1).tolist())
    two_four.check_bits(prefix, tensors[prefix + "bitmask"], shape[-1])
    return format, shape
