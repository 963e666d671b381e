"""The plain 2:4 format. Files and pickles hold a weight [..., rows, cols] in the `sparse-24-bitmask` convention:

    compressed  the weight's type, [..., rows, 2 * ceil(cols / 4)]: each group's two kept values, left to right
    bitmask     uint8, [..., rows, ceil(cols / 8)]: bit k % 8 of byte k // 8 is set if column k is kept
    shape       int64, [axes, 1]: the weight's sizes

A last group of a single column sets one bit, and its second value is zero. Values move as integers of their size, with
operators that NumPy, PyTorch and CuPy share, so every type is copied exactly and on the device where it is.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from spmul import _native
from spmul._core.arrays import Array, Type, library_of, type_of
from spmul._core.errors import FormatError
from spmul._structured.formats.base import Format, Unpacked

WEIGHT_TYPES = (Type.float16, Type.bfloat16, Type.float32, Type.int8, Type.float8_e4m3fn, Type.float8_e5m2)
PARTS = ("compressed", "bitmask", "shape")

_INTEGERS = {1: Type.int8, 2: Type.int16, 4: Type.int32}


def compressed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], 2 * -(-shape[-1] // 4))


def bitmask_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], -(-shape[-1] // 8))


def viewed_as(array: Array, element: Type) -> Array:
    return array.view(library_of(array).dtype(element))


def as_integers(array: Array) -> Array:
    return viewed_as(array, _INTEGERS[array.itemsize])


def empty_beside(beside: Array, shape: Sequence[int], element: Type) -> Array:
    return library_of(beside).empty_beside(beside, shape, element)


def _bands(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """The same few rows of each array. Temporaries then stay in a CPU's cache, and take little of a GPU's memory."""
    *leading, cols = arrays[0].shape
    rows = math.prod(leading)
    if rows == 0 or cols == 0:
        return
    matrices = [array.reshape(rows, -1) for array in arrays]
    step = -(-(1 << 18 if str(getattr(arrays[0], "device", "cpu")) == "cpu" else 1 << 25) // cols)
    for first in range(0, rows, step):
        yield tuple(matrix[first : first + step] for matrix in matrices)


def _in_groups(band: Array, groups: int, size: int) -> Array:
    """[rows, groups, size], padded with zeros."""
    rows, cols = band.shape
    if cols != groups * size:
        padded = empty_beside(band, (rows, groups * size), type_of(band.dtype))
        padded[:, :cols], padded[:, cols:] = band, 0
        band = padded
    return band.reshape(rows, groups, size)


def encode(dense: Array) -> tuple[Array, Array]:
    """The compressed values and the bitmask of a pruned weight. A group short of nonzeros keeps its first zeros."""
    element, cols = type_of(dense.dtype), dense.shape[-1]
    compressed = empty_beside(dense, compressed_shape(dense.shape), element)
    bitmask = empty_beside(dense, bitmask_shape(dense.shape), Type.uint8)
    magnitude = -1 if element is Type.int8 else (1 << 8 * element.itemsize - 1) - 1  # Negative zero is zero.
    for band, values, mask in _bands(as_integers(dense), as_integers(compressed), bitmask):
        groups = _in_groups(band, 2 * mask.shape[1], 4)
        a, b, c, d = (groups[..., position] for position in range(4))
        # a to d are a group's four columns. Exactly two are kept, so the fourth flag follows from the other three.
        keeps_c, keeps_d = c & magnitude != 0, d & magnitude != 0
        keeps_b = (b & magnitude != 0) | ~(keeps_c | keeps_d)
        keeps_a = keeps_b ^ keeps_c ^ keeps_d
        used = values.shape[1] // 2
        values[:, 0::2] = (a * keeps_a | b * (keeps_b & ~keeps_a) | c * (keeps_c & keeps_d))[:, :used]
        values[:, 1::2] = (b * (keeps_a & keeps_b) | c * (keeps_c & ~keeps_d) | d * keeps_d)[:, :used]
        bits = [viewed_as(keeps, Type.uint8) for keeps in (keeps_a, keeps_b, keeps_c, keeps_d)]
        nibbles = bits[0] + bits[1] * 2 + bits[2] * 4 + bits[3] * 8
        mask[...] = nibbles[:, 0::2] + nibbles[:, 1::2] * 16
        if cols % 8:
            mask[:, -1] &= (1 << cols % 8) - 1
    return compressed, bitmask


def decode(compressed: Array, bitmask: Array, cols: int) -> Array:
    """The dense weight, from parts that have been checked."""
    element = type_of(compressed.dtype)
    dense = empty_beside(compressed, (*compressed.shape[:-1], cols), element)
    for band, values, mask in _bands(as_integers(dense), as_integers(compressed), bitmask):
        nibbles = empty_beside(mask, (mask.shape[0], 2 * mask.shape[1]), Type.uint8)
        nibbles[:, 0::2], nibbles[:, 1::2] = mask, mask >> 4
        a, b, c, d = (nibbles[:, : values.shape[1] // 2] & bit != 0 for bit in (1, 2, 4, 8))
        first, second = values[:, 0::2], values[:, 1::2]
        columns = first * a, first * (b & ~a) | second * (b & a), first * (c & d) | second * (c & ~d), second * d
        for position, column in enumerate(columns):
            band[:, position::4] = column[:, : (cols - position + 3) // 4]
    return dense


def check_bits(prefix: str, bitmask: Array, cols: int) -> None:
    """Every group must keep two columns, and none beyond the row's end."""
    last = cols % 8 or 8
    first_row = 0
    for (mask,) in _bands(bitmask):
        pairs = mask - (mask >> 1 & 0x55)
        counts = (pairs & 0x33) + (pairs >> 2 & 0x33)  # Each nibble now holds the number of its bits.
        is_bad = counts != 0x22
        is_bad[:, -1] = (counts[:, -1] != min(last, 2) + 16 * min(max(last - 4, 0), 2)) | (mask[:, -1] > 2**last - 1)
        if is_bad.any():
            row, byte = divmod(int(viewed_as(is_bad, Type.uint8).argmax()), mask.shape[1])
            raise FormatError(
                f"tensor '{prefix}bitmask' has the byte {int(mask[row, byte]):#010b} at row {first_row + row}, "
                f"column {8 * byte}; expected two bits in each group of four, and none past the row's end"
            )
        first_row += mask.shape[0]


def require_parts(prefix: str, names: Container[str], parts: Sequence[str] = PARTS) -> None:
    if f"{prefix}row_offsets" in names:
        raise FormatError(f"tensor '{prefix}row_offsets' belongs to the unstructured sparse-bitmask format, not to 2:4")
    for part in parts:
        if prefix + part not in names:
            raise FormatError(f"tensor '{prefix}{part}' is missing; a 2:4 weight has {', '.join(parts)}")


def find_prefixes(names: Iterable[str]) -> list[str]:
    """The prefixes, with their final dot, that name 2:4 weights. One part alone is taken for an ordinary tensor."""
    counts = Counter(stem + dot for stem, dot, part in (name.rpartition(".") for name in names) if part in PARTS)
    return [prefix for prefix, count in counts.items() if prefix and count > 1]


class TwoFour(Format):
    PARTS = PARTS
    FOLDER_NAMES: ClassVar = {"compressed": "weight", "bitmask": "bitmask"}
    TYPED_PART, TYPES = "compressed", WEIGHT_TYPES

    def __str__(self) -> str:
        return "bits=None"

    def describe(self, shape: Sequence[int], element: Type) -> dict[str, tuple[Type, tuple[int, ...]]]:
        return {
            "compressed": (element, compressed_shape(shape)),
            "bitmask": (Type.uint8, bitmask_shape(shape)),
            "shape": (Type.int64, (len(shape), 1)),
        }

    def unpack(self, packed: _native.Weight) -> Unpacked:
        return (packed.to_dense(),)

    def pack(self, packed: _native.Weight, arrays: Unpacked) -> None:
        packed.compress(arrays[0], True)

    def encode(self, arrays: Unpacked) -> dict[str, Array]:
        return dict(zip(self.FOLDER_NAMES, encode(arrays[0]), strict=True))

    def decode(self, parts: Mapping[str, Array], cols: int) -> Unpacked:
        return (decode(parts["compressed"], parts["bitmask"], cols),)

    def sliced(self, arrays: Unpacked, rows: slice, cols: slice) -> Unpacked:
        return (arrays[0][rows, cols],)

    def to_pickle(self, parts: dict[str, Array], element: Type, pattern: str) -> dict[str, Any]:
        compressed = as_integers(parts["compressed"])  # PyTorch cannot unpickle fp8.
        shape = tuple(parts["shape"].reshape(-1).tolist())
        return {**parts, "compressed": compressed, "shape": shape, "dtype": element.name, "pattern": pattern}

    @classmethod
    def from_pickle(cls, state: dict[str, Any]) -> dict[str, Array]:
        compressed = viewed_as(state["compressed"], type_of(state["dtype"]))
        return {"compressed": compressed, "bitmask": state["bitmask"], "shape": np.array(state["shape"], np.int64)}


PLAIN = TwoFour()
