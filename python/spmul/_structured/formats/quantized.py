"""The form in which every file and pickle holds a 4- or 8-bit weight [..., rows, cols].

    levels        each group's two kept levels in two's complement: int8 [..., rows, 2 * ceil(cols / 4)] for 8 bits, or
                  uint8 [..., rows, ceil(cols / 4)] for 4, with the first in the low nibble
    bitmask       as in `_bitmask`, and so is `shape`
    scales        the weight's type, [..., rows, ceil(cols / group_size)]
    quantization  int64: the bits, and the group size or 0 for one scale a row

There is no `compressed`, so no reader of the plain form takes levels for values. Levels are coded in NumPy.
"""

from collections.abc import Container, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from spmul._core.arrays import Array, Type, library_of
from spmul._core.errors import ArgumentError, FormatError
from spmul._structured.formats import two_four

SCALE_TYPES = (Type.float16, Type.bfloat16)
PARTS = ("levels", "bitmask", "shape", "scales", "quantization")


class Quantization(NamedTuple):
    """The fields of spmul_packed. The defaults stand for a weight that keeps its values."""

    bits: int = 0
    group_size: int = 0

    @classmethod
    def checked(cls, bits: int, group_size: int | None) -> "Quantization":
        if not isinstance(bits, Integral) or bits not in (4, 8):
            raise ArgumentError(f"bits is {bits!r}; expected 4 or 8")
        if group_size is None:
            return cls(int(bits), 0)
        if not isinstance(group_size, Integral) or not (
            group_size in (32, 64) or int(group_size) in range(128, 2**31, 128)
        ):
            raise ArgumentError(
                f"group_size is {group_size!r}; expected 32, 64, a multiple of 128, or None for one scale a row"
            )
        return cls(int(bits), int(group_size))

    def __str__(self) -> str:
        return f"bits={self.bits}, group_size={self.group_size or None}" if self.bits else "bits=None"

    def describe_parts(self, shape: Sequence[int], element: Type) -> dict[str, tuple[Type, tuple[int, ...]]]:
        """The type and shape of each of PARTS, for a weight's."""
        *leading, cols = shape
        groups, scales = -(-cols // 4), -(-cols // (self.group_size or cols or 1))
        return {
            "levels": (Type.uint8, (*leading, groups)) if self.bits == 4 else (Type.int8, (*leading, 2 * groups)),
            "bitmask": (Type.uint8, two_four.bitmask_shape(shape)),
            "shape": (Type.int64, (len(shape), 1)),
            "scales": (element, (*leading, scales)),
            "quantization": (Type.int64, (2,)),
        }


PLAIN = Quantization()


def parts_of(prefix: str, names: Container[str]) -> Sequence[str]:
    """PARTS or the plain form's, whichever a weight's tensors are meant to be."""
    has_levels = any(prefix + part in names for part in ("levels", "quantization"))
    return PARTS if has_levels and prefix + "compressed" not in names else two_four.PARTS


def encode(levels: Array, scales: Array, quantization: Quantization) -> dict[str, Array]:
    """`levels` is int8 and has the weight's shape."""
    kept, bitmask = two_four.encode(levels)
    if quantization.bits == 4:
        nibbles = kept.view(np.uint8)
        kept = nibbles[..., 0::2] & 15 | nibbles[..., 1::2] << 4
    sizes = np.array(levels.shape, np.int64).reshape(-1, 1)
    return dict(zip(PARTS, (kept, bitmask, sizes, scales, np.array(quantization, np.int64)), strict=True))


def decode(kept: Array, bitmask: Array, cols: int) -> Array:
    """The int8 levels with their zeros, from parts that have been checked."""
    if kept.dtype == np.uint8:
        pairs = np.stack([(kept << 4).view(np.int8), kept.view(np.int8)], axis=-1) >> 4
        kept = pairs.reshape(*kept.shape[:-1], 2 * kept.shape[-1])
    return two_four.decode(kept, bitmask, cols)


def check_small_parts(prefix: str, tensors: Mapping[str, Array]) -> None:
    """Makes sure, from `dtype` and `shape` alone, that every part is there and that `check_sizes` may read two."""
    two_four.require_parts(prefix, tensors, PARTS)
    two_four.check_shape_part(prefix, tensors[prefix + "shape"])
    two_four.check_part(prefix + "quantization", tensors[prefix + "quantization"], (Type.int64,), (2,))


def check_sizes(prefix: str, tensors: Mapping[str, Array], shape: Sequence[int], fields: Sequence[int]) -> Quantization:
    """`shape` and `fields` are what the two small parts hold."""
    try:
        quantization = Quantization.checked(fields[0], fields[1] or None)
    except ArgumentError as error:
        raise FormatError(f"tensor '{prefix}quantization': {error}") from None
    two_four.check_shape(prefix, shape)
    expected = quantization.describe_parts(shape, Type.float16)
    reason = f", since '{prefix}shape' holds {list(shape)} and the weight has {quantization}"
    for part in ("levels", "bitmask", "scales"):
        element, sizes = expected[part]
        types = SCALE_TYPES if part == "scales" else (element,)
        two_four.check_part(prefix + part, tensors[prefix + part], types, sizes, reason)
    return quantization


def check(prefix: str, tensors: Mapping[str, Array]) -> tuple[Quantization, int]:
    """Checks the parts in a state dict, and gives their quantization and columns."""
    two_four.require_parts(prefix, tensors, PARTS)
    for part in PARTS:
        library_of(tensors[prefix + part], f"'{prefix}{part}'")
    check_small_parts(prefix, tensors)
    shape, fields = (tensors[prefix + part].reshape(-1).tolist() for part in ("shape", "quantization"))
    quantization = check_sizes(prefix, tensors, shape, fields)
    two_four.check_bits(prefix, tensors[prefix + "bitmask"], shape[-1])
    return quantization, shape[-1]
