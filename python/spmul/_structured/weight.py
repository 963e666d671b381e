"""2:4 weights: pruning, checking, compressing and quantizing them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from spmul import _native
from spmul._core.arrays import (
    Array,
    Gpu,
    Library,
    Type,
    destination,
    device_name,
    library_named,
    library_of,
    move,
    type_of,
)
from spmul._core.errors import DTypeError, choose
from spmul._core.operand import SparseOperand
from spmul._structured import formats
from spmul._structured.formats import PLAIN, Format
from spmul._structured.formats.base import Unpacked
from spmul._structured.formats.quantized import Quantization

PATTERNS = {"2:4": 0, "1:2": 1}
_METHODS = {"strip": 0, "tile": 1}


class Sparse24(SparseOperand):
    """A compressed weight [out, in], or a batch of them [..., out, in]. `compress` or `quantize` makes one.

    It is never changed, so any number of threads and streams may multiply by it at once.
    """

    __module__ = "spmul"  # What pickles record must last.
    __slots__ = ("_buffer", "_format", "_is_transposed", "_pattern", "_shape", "_type", "_weight")

    _buffer: Array  # the packed bytes, as a uint8 vector
    _type: Type
    _shape: tuple[int, ...]  # before any transpose
    _pattern: str
    _is_transposed: bool
    _format: Format
    _weight: _native.Weight

    def __init__(self) -> None:
        raise DTypeError("a Sparse24 is made by spmul.compress or spmul.quantize")

    @classmethod
    def _wrap(
        cls,
        buffer: Array,
        shape: Sequence[int],
        dtype: Any,
        pattern: str = "2:4",
        is_transposed: bool = False,
        format: Format = PLAIN,
    ) -> Sparse24:
        """A weight that lives in `buffer`, which is not copied and must hold what `compress` wrote."""
        self = object.__new__(cls)
        self._buffer, self._shape, self._type = buffer, tuple(shape), type_of(dtype)
        self._pattern, self._is_transposed, self._format = pattern, is_transposed, format
        self._weight = _native.Weight(
            buffer, self._type, self._shape, choose("pattern", pattern, PATTERNS), format.bits, format.group_size
        )
        return self

    def _in(self, buffer: Array) -> Sparse24:
        return self._wrap(buffer, self._shape, self._type, self._pattern, self._is_transposed, self._format)

    def _unpack(self) -> Unpacked:
        """Before any transpose, in the weight's library and on its device."""
        library = library_of(self._buffer)
        packed = self.to("cpu") if self._format.PACKS_ON_HOST else self
        return tuple(move(array, library, library.gpu(self._buffer)) for array in self._format.unpack(packed._weight))

    def _to_parts(self) -> dict[str, Array]:
        """What a file holds. The large parts are on the weight's device, and the sizes on the CPU."""
        library = library_of(self._buffer)
        gpu = library.gpu(self._buffer)
        arrays = tuple(move(array, _coder(library, gpu), gpu) for array in self._unpack())
        parts = {part: move(array, library, gpu) for part, array in self._format.encode(arrays).items()}
        host, _ = destination(library, "cpu")
        for part, numbers in self._format.header(self._shape).items():
            parts[part] = move(np.array(numbers, np.int64), host, None)
        return {part: parts[part] for part in self._format.PARTS}

    @property
    def shape(self) -> tuple[int, ...]:
        *batches, rows, cols = self._shape
        return (*batches, cols, rows) if self._is_transposed else self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> Any:
        """As the library that holds the weight spells it."""
        return library_of(self._buffer).dtype(self._type)

    @property
    def device(self) -> Any:
        """As the library that holds the weight spells it."""
        library = library_of(self._buffer)
        return library.device(library.gpu(self._buffer))

    @property
    def pattern(self) -> str:
        return self._pattern

    @property
    def bits(self) -> int | None:
        """4 or 8, if `quantize` made the weight."""
        return self._format.bits or None

    @property
    def group_size(self) -> int | None:
        """The inputs that share a scale. None if a whole row does, or if there are no scales."""
        return self._format.group_size or None

    @property
    def nbytes(self) -> int:
        return int(self._buffer.shape[0])

    @property
    def T(self) -> Sparse24:
        """A view with the last two axes swapped, so that `x @ w.T` is a linear layer."""
        view = object.__new__(type(self))
        view._buffer, view._shape, view._type = self._buffer, self._shape, self._type
        view._pattern, view._weight, view._is_transposed = self._pattern, self._weight, not self._is_transposed
        view._format = self._format
        return view

    def to_dense(self) -> Array:
        """Every value, exactly, in a new contiguous array."""
        library = library_of(self._buffer)
        dense = library.constant(self._weight.to_dense)
        return library.contiguous(dense.swapaxes(-1, -2)) if self._is_transposed else dense

    def to(self, device: Any, *, framework: str | None = None) -> Sparse24:
        """The weight on `device`, held by `framework` ("numpy", "torch" or "cupy"; by default the present one)."""
        buffer = move(self._buffer, *destination(library_of(self._buffer), device, framework))
        return self if buffer is self._buffer else self._in(buffer)

    def __copy__(self) -> Sparse24:
        return self._in(self._buffer)

    def __deepcopy__(self, memo: dict[int, object]) -> Sparse24:
        library = library_of(self._buffer)
        return self._in(library.copy(self._buffer, library.gpu(self._buffer)))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the parts that a file does, since the packed bytes may change between releases."""
        state = self._format.to_pickle(self._to_parts(), self._type, self._pattern)
        return {**state, "transposed": self._is_transposed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = formats.stored_as("", state).from_pickle(state)
        format, shape = formats.check("", parts)
        library = library_of(parts["bitmask"])
        weight = from_parts(format, parts, shape, library, library.gpu(parts["bitmask"]), state.get("pattern", "2:4"))
        for slot in Sparse24.__slots__:
            setattr(self, slot, getattr(weight, slot))
        self._is_transposed = state["transposed"]

    def __repr__(self) -> str:
        library = library_of(self._buffer)
        form = self._format if self.bits else f"pattern={self._pattern!r}"
        return (
            f"Sparse24(shape={self.shape}, dtype={self._type}, {form}, "
            f"device={device_name(library.gpu(self._buffer))!r}, framework={library.name!r})"
        )


def _values_of(w: Array) -> Array:
    """A weight is usually a parameter, and these calls read only its values."""
    return library_of(w, "w").detached(w)


def packed_bytes(shape: Sequence[int], dtype: Any, pattern: str = "2:4", format: Format = PLAIN) -> int:
    return _native.packed_bytes(
        type_of(dtype), shape, choose("pattern", pattern, PATTERNS), format.bits, format.group_size
    )


def _allocate(beside: Array, element: Type, pattern: str, format: Format) -> Sparse24:
    """A weight with the shape, library and device of `beside`, which is yet to be written."""
    library, size = library_of(beside), packed_bytes(beside.shape, element, pattern, format)
    buffer = library.empty_beside(beside, (size,), Type.uint8)
    return Sparse24._wrap(buffer, beside.shape, element, pattern, format=format)


def prune(w: Array, *, method: str = "strip", pattern: str = "2:4") -> Array:
    """A copy of `w` [..., out, in] with at most two nonzeros in each group of four along `in`.

    "strip" keeps the largest magnitudes of each group. "tile" keeps the heaviest mask of each 4x4 block whose transpose
    is 2:4 too. The pattern "1:2" is for fp32 on TF32 tensor cores. The copy is detached from autograd.
    """
    return _native.prune(_values_of(w), choose("pattern", pattern, PATTERNS), choose("method", method, _METHODS))


def is_pruned(w: Array, *, pattern: str = "2:4") -> bool:
    """Whether `compress` would accept `w`."""
    return _native.is_pruned(_values_of(w), choose("pattern", pattern, PATTERNS))


def _pack(w: Array, pattern: str, format: Format) -> Sparse24:
    library = library_of(w, "w")
    values = library.readable(library.detached(w), "w")
    packed = _allocate(values, type_of(values.dtype, "the type of w"), pattern, format)
    packed._weight.compress(values, True)
    return packed


def compress(w: Array, *, pattern: str = "2:4") -> Sparse24:
    """Packs a pruned weight [..., out, in] on its device. One that is not pruned raises PatternError."""
    return _pack(w, pattern, PLAIN)


def quantize(w: Array, *, bits: int = 4, group_size: int | None = 128) -> Sparse24:
    """Packs a pruned float16 or bfloat16 weight [..., out, in] as levels of 4 or 8 bits, on its device.

    Each `group_size` inputs of a row (32, 64, a multiple of 128, or None for all) share a scale, which puts their
    largest magnitude at level 7 or 127. Zeros stay zero. Products take tokens of the weight's type, and equal those
    with `to_dense()`. A weight that is not pruned raises PatternError.
    """
    return _pack(w, "2:4", Quantization.checked(bits, group_size))


def _coder(library: Library, gpu: Gpu) -> Library:
    """The library that converts to and from a file's parts. On the CPU, NumPy's many small calls cost the least."""
    return library_named("numpy") if gpu is None else library


def from_unpacked(format: Format, arrays: Unpacked, library: Library, gpu: Gpu, pattern: str = "2:4") -> Sparse24:
    """The inverse of `Sparse24._unpack`."""
    place = destination(library, "cpu") if format.PACKS_ON_HOST else (library, gpu)
    arrays = tuple(move(array, *place) for array in arrays)
    packed = _allocate(arrays[0], type_of(arrays[-1].dtype), pattern, format)
    format.pack(packed._weight, arrays)
    return packed._in(move(packed._buffer, library, gpu))


def from_parts(
    format: Format, parts: Mapping[str, Array], shape: Sequence[int], library: Library, gpu: Gpu, pattern: str = "2:4"
) -> Sparse24:
    """The inverse of `Sparse24._to_parts`, for parts that have been checked. It needs those in FOLDER_NAMES alone."""
    large = {part: move(_values_of(parts[part]), _coder(library, gpu), gpu) for part in format.FOLDER_NAMES}
    return from_unpacked(format, format.decode(large, shape[-1]), library, gpu, pattern)
