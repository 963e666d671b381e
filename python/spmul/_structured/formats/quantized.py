"""The format of 4- and 8-bit weights. Files and pickles hold a weight [..., rows, cols] as:

    levels        each group's two kept levels in two's complement: int8 [..., rows, 2 * ceil(cols / 4)] for 8 bits, or
                  uint8 [..., rows, ceil(cols / 4)] for 4, with the first in the low nibble
    bitmask       as in `two_four`, and so is `shape`
    scales        the weight's type, [..., rows, ceil(cols / group_size)]
    quantization  int64: the bits, and the group size or 0 for one scale a row

There is no `compressed`, so no reader of the plain form takes levels for values.
"""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar

from spmul import _native
from spmul._core.arrays import Array, Type
from spmul._core.errors import ArgumentError, FormatError
from spmul._structured.formats import two_four
from spmul._structured.formats.base import Format, Reader, Unpacked, check_part

SCALE_TYPES = (Type.float16, Type.bfloat16)


class Quantization(Format):
    """Unpacked, a weight is its int8 levels, with their zeros, and its scales."""

    PARTS = ("levels", "bitmask", "shape", "scales", "quantization")
    FOLDER_NAMES: ClassVar = {"levels": "weight", "bitmask": "bitmask", "scales": "weight_scale"}
    TYPED_PART, TYPES = "scales", SCALE_TYPES
    PACKS_ON_HOST = True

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

    @classmethod
    def of_parts(cls, prefix: str, tensors: Mapping[str, Any], read: Reader) -> "Quantization":
        name = prefix + "quantization"
        check_part(name, tensors[name], (Type.int64,), (2,))
        bits, group_size = read(tensors[name])
        try:
            return cls.checked(bits, group_size or None)
        except ArgumentError as error:
            raise FormatError(f"tensor '{name}': {error}") from None

    def __str__(self) -> str:
        return f"bits={self.bits}, group_size={self.group_size or None}"

    def describe(self, shape: Sequence[int], element: Type) -> dict[str, tuple[Type, tuple[int, ...]]]:
        *leading, cols = shape
        groups, scales = -(-cols // 4), -(-cols // (self.group_size or cols or 1))
        return {
            "levels": (Type.uint8, (*leading, groups)) if self.bits == 4 else (Type.int8, (*leading, 2 * groups)),
            "bitmask": (Type.uint8, two_four.bitmask_shape(shape)),
            "shape": (Type.int64, (len(shape), 1)),
            "scales": (element, (*leading, scales)),
            "quantization": (Type.int64, (2,)),
        }

    def header(self, shape: Sequence[int]) -> dict[str, list[Any]]:
        return {**super().header(shape), "quantization": [self.bits, self.group_size]}

    def unpack(self, packed: _native.Weight) -> Unpacked:
        return packed.read_levels()

    def pack(self, packed: _native.Weight, arrays: Unpacked) -> None:
        packed.write_levels(*arrays)

    def encode(self, arrays: Unpacked) -> dict[str, Array]:
        levels, scales = arrays
        kept, bitmask = two_four.encode(levels)
        if self.bits == 4:
            nibbles = two_four.viewed_as(kept, Type.uint8)
            kept = nibbles[..., 0::2] & 15 | nibbles[..., 1::2] << 4
        return {"levels": kept, "bitmask": bitmask, "scales": scales}

    def decode(self, parts: Mapping[str, Array], cols: int) -> Unpacked:
        kept = parts["levels"]
        if self.bits == 4:
            pairs, kept = kept, two_four.empty_beside(kept, (*kept.shape[:-1], 2 * kept.shape[-1]), Type.int8)
            # Shifting a signed byte to the right extends the sign of its high nibble.
            kept[..., 0::2] = two_four.viewed_as(pairs << 4, Type.int8) >> 4
            kept[..., 1::2] = two_four.viewed_as(pairs, Type.int8) >> 4
        return two_four.decode(kept, parts["bitmask"], cols), parts["scales"]

    def sliced(self, arrays: Unpacked, rows: slice, cols: slice) -> Unpacked:
        levels, scales = arrays
        size, width = self.group_size, levels.shape[1]
        first, end, _ = cols.indices(width)
        if size and first < end and (first % size or (end % size and end != width)):
            raise ArgumentError(
                f"inputs {first} to {end} would split a group of {size} that shares a scale; "
                "split the layer before it is quantized, or choose a smaller group_size"
            )
        groups = slice(first // size, -(-end // size)) if size else slice(1)
        return levels[rows, cols], scales[rows, groups if first < end else slice(0)]
