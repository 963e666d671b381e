"""2:4 weights: pruning, checking and compressing them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from spmul import _bitmask, _native
from spmul._arrays import Array, Type, destination, device_name, library_of, move, type_of
from spmul._errors import DTypeError, choose
from spmul._operand import SparseOperand

_PATTERNS = {"2:4": 0, "1:2": 1}
_METHODS = {"strip": 0, "tile": 1}


class Sparse24(SparseOperand):
    """A compressed weight [out, in], or a batch of them [..., out, in]. `compress` makes one.

    It is never changed, so any number of threads and streams may multiply by it at once.
    """

    __module__ = "spmul"  # What pickles record must last.
    __slots__ = ("_buffer", "_is_transposed", "_pattern", "_shape", "_type", "_weight")

    _buffer: Array  # the packed bytes, as a uint8 vector
    _type: Type
    _shape: tuple[int, ...]  # before any transpose
    _pattern: str
    _is_transposed: bool
    _weight: _native.Weight

    def __init__(self) -> None:
        raise DTypeError("a Sparse24 is made by spmul.compress")

    @classmethod
    def _wrap(
        cls, buffer: Array, shape: Sequence[int], dtype: Any, pattern: str = "2:4", is_transposed: bool = False
    ) -> Sparse24:
        """A weight that lives in `buffer`, which is not copied and must hold what `compress` wrote."""
        self = object.__new__(cls)
        self._buffer, self._shape, self._type = buffer, tuple(shape), type_of(dtype)
        self._pattern, self._is_transposed = pattern, is_transposed
        self._weight = _native.Weight(buffer, self._type, self._shape, choose("pattern", pattern, _PATTERNS))
        return self

    def _in(self, buffer: Array) -> Sparse24:
        return self._wrap(buffer, self._shape, self._type, self._pattern, self._is_transposed)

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
    def nbytes(self) -> int:
        return int(self._buffer.shape[0])

    @property
    def T(self) -> Sparse24:
        """A view with the last two axes swapped, so that `x @ w.T` is a linear layer."""
        view = object.__new__(type(self))
        view._buffer, view._shape, view._type = self._buffer, self._shape, self._type
        view._pattern, view._weight, view._is_transposed = self._pattern, self._weight, not self._is_transposed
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
        compressed, bitmask = _bitmask.encode(self._weight.to_dense())
        return {
            "compressed": _bitmask.as_integers(compressed),  # PyTorch cannot unpickle fp8.
            "bitmask": bitmask,
            "shape": self._shape,
            "dtype": self._type.name,
            "pattern": self._pattern,
            "transposed": self._is_transposed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        compressed = _bitmask.viewed_as(state["compressed"], type_of(state["dtype"]))
        _bitmask.check("", state["shape"], compressed, state["bitmask"])
        weight = compress(_bitmask.decode(compressed, state["bitmask"], state["shape"][-1]), pattern=state["pattern"])
        for slot in Sparse24.__slots__:
            setattr(self, slot, getattr(weight, slot))
        self._is_transposed = state["transposed"]

    def __repr__(self) -> str:
        library = library_of(self._buffer)
        return (
            f"Sparse24(shape={self.shape}, dtype={self._type}, pattern={self._pattern!r}, "
            f"device={device_name(library.gpu(self._buffer))!r}, framework={library.name!r})"
        )


def _values_of(w: Array) -> Array:
    """A weight is usually a parameter, and these calls read only its values."""
    return library_of(w, "w").detached(w)


def packed_bytes(shape: Sequence[int], dtype: Any, pattern: str = "2:4") -> int:
    return _native.packed_bytes(type_of(dtype), shape, choose("pattern", pattern, _PATTERNS))


def prune(w: Array, *, method: str = "strip", pattern: str = "2:4") -> Array:
    """A copy of `w` [..., out, in] with at most two nonzeros in each group of four along `in`.

    "strip" keeps the largest magnitudes of each group. "tile" keeps the heaviest mask of each 4x4 block whose transpose
    is 2:4 too. The pattern "1:2" is for fp32 on TF32 tensor cores. The copy is detached from autograd.
    """
    return _native.prune(_values_of(w), choose("pattern", pattern, _PATTERNS), choose("method", method, _METHODS))


def is_pruned(w: Array, *, pattern: str = "2:4") -> bool:
    """Whether `compress` would accept `w`."""
    return _native.is_pruned(_values_of(w), choose("pattern", pattern, _PATTERNS))


def pack(w: Array, pattern: str, *, checks: bool) -> Sparse24:
    """Without the check nothing waits for the GPU, and a group with too many nonzeros keeps its first ones."""
    library = library_of(w, "w")
    values = library.readable(library.detached(w), "w")
    element = type_of(values.dtype, "the type of w")
    size = packed_bytes(values.shape, element, pattern)
    packed = Sparse24._wrap(library.empty((size,), Type.uint8, library.gpu(values)), values.shape, element, pattern)
    packed._weight.compress(values, checks)
    return packed


def compress(w: Array, *, pattern: str = "2:4") -> Sparse24:
    """Packs a pruned weight [..., out, in] on its device. One that is not pruned raises PatternError."""
    return pack(w, pattern, checks=True)
