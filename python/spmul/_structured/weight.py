"""2:4 weights: pruning, checking, compressing and quantizing them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from spmul import _native
from spmul._core.arrays import Array, Type, destination, device_name, library_named, library_of, move, type_of
from spmul._core.errors import DTypeError, choose
from spmul._core.operand import SparseOperand
from spmul._structured.formats import quantized, two_four
from spmul._structured.formats.quantized import PLAIN, Quantization

_PATTERNS = {"2:4": 0, "1:2": 1}
_METHODS = {"strip": 0, "tile": 1}


class Sparse24(SparseOperand):
    """A compressed weight [out, in], or a batch of them [..., out, in]. `compress` or `quantize` makes one.

    It is never changed, so any number of threads and streams may multiply by it at once.
    """

    __module__ = "spmul"  # What pickles record must last.
    __slots__ = ("_buffer", "_is_transposed", "_pattern", "_quantization", "_shape", "_type", "_weight")

    _buffer: Array  # the packed bytes, as a uint8 vector
    _type: Type
    _shape: tuple[int, ...]  # before any transpose
    _pattern: str
    _is_transposed: bool
    _quantization: Quantization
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
        quantization: Quantization = PLAIN,
    ) -> Sparse24:
        """A weight that lives in `buffer`, which is not copied and must hold what `compress` wrote."""
        self = object.__new__(cls)
        self._buffer, self._shape, self._type = buffer, tuple(shape), type_of(dtype)
        self._pattern, self._is_transposed, self._quantization = pattern, is_transposed, quantization
        self._weight = _native.Weight(
            buffer, self._type, self._shape, choose("pattern", pattern, _PATTERNS), *quantization
        )
        return self

    def _in(self, buffer: Array) -> Sparse24:
        return self._wrap(buffer, self._shape, self._type, self._pattern, self._is_transposed, self._quantization)

    def _to_levels(self) -> tuple[Array, Array]:
        """A quantized weight's int8 levels and its scales, in NumPy and before any transpose."""
        return self.to("cpu", framework="numpy")._weight.read_levels()

    def _to_parts(self) -> dict[str, Array]:
        return quantized.encode(*self._to_levels(), self._quantization)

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
        return self._quantization.bits or None

    @property
    def group_size(self) -> int | None:
        """The inputs that share a scale. None if a whole row does, or if there are no scales."""
        return self._quantization.group_size or None

    @property
    def nbytes(self) -> int:
        return int(self._buffer.shape[0])

    @property
    def T(self) -> Sparse24:
        """A view with the last two axes swapped, so that `x @ w.T` is a linear layer."""
        view = object.__new__(type(self))
        view._buffer, view._shape, view._type = self._buffer, self._shape, self._type
        view._pattern, view._weight, view._is_transposed = self._pattern, self._weight, not self._is_transposed
        view._quantization = self._quantization
        return view

    def to_dense(self) -> Array:
        """Every value, exactly, in a new contiguous array."""
        dense = self._weight.to_dense()
        return library_of(dense).contiguous(dense.swapaxes(-1, -2)) if self._is_transposed else dense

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
        """A pickle holds the bitmask form, since the packed bytes may change between releases."""
        if self.bits:
            library = library_of(self._buffer)
            parts = {part: move(array, library, library.gpu(self._buffer)) for part, array in self._to_parts().items()}
            return {**parts, "transposed": self._is_transposed}
        compressed, bitmask = two_four.encode(self._weight.to_dense())
        return {
            "compressed": two_four.as_integers(compressed),  # PyTorch cannot unpickle fp8.
            "bitmask": bitmask,
            "shape": self._shape,
            "dtype": self._type.name,
            "pattern": self._pattern,
            "transposed": self._is_transposed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "levels" in state:
            weight = from_parts("", state)
        else:
            compressed = two_four.viewed_as(state["compressed"], type_of(state["dtype"]))
            two_four.check("", state["shape"], compressed, state["bitmask"])
            dense = two_four.decode(compressed, state["bitmask"], state["shape"][-1])
            weight = compress(dense, pattern=state["pattern"])
        for slot in Sparse24.__slots__:
            setattr(self, slot, getattr(weight, slot))
        self._is_transposed = state["transposed"]

    def __repr__(self) -> str:
        library = library_of(self._buffer)
        form = self._quantization if self.bits else f"pattern={self._pattern!r}"
        return (
            f"Sparse24(shape={self.shape}, dtype={self._type}, {form}, "
            f"device={device_name(library.gpu(self._buffer))!r}, framework={library.name!r})"
        )


def _values_of(w: Array) -> Array:
    """A weight is usually a parameter, and these calls read only its values."""
    return library_of(w, "w").detached(w)


def packed_bytes(shape: Sequence[int], dtype: Any, pattern: str = "2:4", quantization: Quantization = PLAIN) -> int:
    return _native.packed_bytes(type_of(dtype), shape, choose("pattern", pattern, _PATTERNS), *quantization)


def _allocate(beside: Array, element: Type, pattern: str, quantization: Quantization) -> Sparse24:
    """A weight with the shape, library and device of `beside`, which is yet to be written."""
    library, size = library_of(beside), packed_bytes(beside.shape, element, pattern, quantization)
    buffer = library.empty_beside(beside, (size,), Type.uint8)
    return Sparse24._wrap(buffer, beside.shape, element, pattern, quantization=quantization)


def prune(w: Array, *, method: str = "strip", pattern: str = "2:4") -> Array:
    """A copy of `w` [..., out, in] with at most two nonzeros in each group of four along `in`.

    "strip" keeps the largest magnitudes of each group. "tile" keeps the heaviest mask of each 4x4 block whose transpose
    is 2:4 too. The pattern "1:2" is for fp32 on TF32 tensor cores. The copy is detached from autograd.
    """
    return _native.prune(_values_of(w), choose("pattern", pattern, _PATTERNS), choose("method", method, _METHODS))


def is_pruned(w: Array, *, pattern: str = "2:4") -> bool:
    """Whether `compress` would accept `w`."""
    return _native.is_pruned(_values_of(w), choose("pattern", pattern, _PATTERNS))


def pack(w: Array, pattern: str, *, checks: bool, quantization: Quantization = PLAIN) -> Sparse24:
    """Without the check nothing waits for the GPU, and a group with too many nonzeros keeps its first ones."""
    library = library_of(w, "w")
    values = library.readable(library.detached(w), "w")
    packed = _allocate(values, type_of(values.dtype, "the type of w"), pattern, quantization)
    packed._weight.compress(values, checks)
    return packed


def compress(w: Array, *, pattern: str = "2:4") -> Sparse24:
    """Packs a pruned weight [..., out, in] on its device. One that is not pruned raises PatternError."""
    return pack(w, pattern, checks=True)


def quantize(w: Array, *, bits: int = 4, group_size: int | None = 128) -> Sparse24:
    """Packs a pruned float16 or bfloat16 weight [..., out, in] as levels of 4 or 8 bits, on its device.

    Each `group_size` inputs of a row (32, 64, a multiple of 128, or None for all) share a scale, which puts their
    largest magnitude at level 7 or 127. Zeros stay zero. Products take tokens of the weight's type, and equal those
    with `to_dense()`. A weight that is not pruned raises PatternError.
    """
    return pack(w, "2:4", checks=True, quantization=Quantization.checked(bits, group_size))


def from_levels(levels: Array, scales: Array, quantization: Quantization) -> Sparse24:
    """The inverse of `Sparse24._to_levels`."""
    packed = _allocate(levels, type_of(scales.dtype), "2:4", quantization)
    packed._weight.write_levels(levels, scales)
    return packed


def from_parts(prefix: str, tensors: Mapping[str, Array]) -> Sparse24:
    """The quantized weight whose stored parts have names that start with `prefix`. It lives where its levels do."""
    quantization, cols = quantized.check(prefix, tensors)
    parts = (_values_of(tensors[prefix + part]) for part in ("levels", "bitmask", "scales"))
    kept, bitmask, scales = (move(part, library_named("numpy"), None) for part in parts)
    packed = from_levels(quantized.decode(kept, bitmask, cols), scales, quantization)
    library = library_of(tensors[prefix + "levels"])
    return packed._in(move(packed._buffer, library, library.gpu(tensors[prefix + "levels"])))
