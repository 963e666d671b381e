"""SparseMatrix and as_sparse."""

from __future__ import annotations

import copy
import functools
import numbers
import sys
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from spmul._core.arrays import Array, device_name, find_library, library_named
from spmul._core.errors import ArgumentError, DTypeError
from spmul._core.extras import require
from spmul._core.modules import imported
from spmul._core.tracing import is_observed, is_tensor
from spmul._general import algebra, foreign, sources
from spmul._general.buffer import ModuleBuffer
from spmul._general.entries import AS_IS
from spmul._general.foreign import Parts
from spmul._general.promotion import general_type
from spmul._general.stored import is_followed


class SparseMatrix(ModuleBuffer):
    """A sparse matrix of any pattern and type, or a sparse vector. `as_sparse` makes one.

    It has its own copy of the entries, sorted and with repeats added, and keeps what its first products work out.
    Any number of threads and streams may multiply by it at once. Its arithmetic is that of SciPy's sparse arrays.
    """

    __module__ = "spmul"  # What pickles record must last.
    __slots__ = ()

    _reflections: ClassVar[dict[str, str]] = {
        "add": "__radd__",
        "sub": "__rsub__",
        "mul": "__rmul__",
        "__rsub__": "__sub__",
        "__rdiv__": "__truediv__",
    }

    def astype(self, dtype: Any) -> SparseMatrix:
        """The same pattern, with the values converted as the matrix's library converts them."""
        return algebra.converted(self, general_type(dtype, "dtype"))

    def sum(self, axis: int | None = None, *, dtype: Any = None, out: None = None) -> Array:
        """The sum of all entries, or a dense vector of the sums along an axis. Integers are summed in 64 bits.

        With `dtype`, the entries are converted to it first, and the result has it. `out` is here for `numpy.sum`.
        """
        if out is not None:
            raise algebra.left_to_scipy("sums into out")
        if dtype is None:
            return algebra.total(self, axis)
        matrix = self.astype(dtype)
        total = algebra.total(matrix, axis)
        return total.to(matrix.dtype) if is_tensor(total) else total.astype(matrix.dtype)

    def diagonal(self, k: int = 0) -> Array:
        """The elements at (i, i + k), as a dense vector."""
        return algebra.diagonal(self, k)

    def multiply(self, other: Any) -> SparseMatrix:
        """Element by element, with a number, a dense array that broadcasts to this shape, or a sparse one of it."""
        return algebra.multiply(self, other)

    def __mul__(self, other: Any) -> SparseMatrix:
        return algebra.multiply(self, other)

    def __rmul__(self, other: Any) -> SparseMatrix:
        if foreign.is_foreign(other) and not is_tensor(other):
            raise DTypeError(f"* after a {type(other).__name__} may mean a matrix product; use @ or multiply()")
        return algebra.multiply(self, other)

    def __truediv__(self, other: Any) -> SparseMatrix:
        return algebra.divide(self, other)

    def __rtruediv__(self, other: Any) -> NoReturn:
        raise algebra.left_to_scipy("division by a sparse array")

    def __floordiv__(self, other: Any) -> NoReturn:
        raise algebra.left_to_scipy("floor division or remainders")

    __rfloordiv__ = __mod__ = __rmod__ = __floordiv__

    def __neg__(self) -> SparseMatrix:
        return algebra.multiply(self, -1)

    def __add__(self, other: Any) -> Any:
        return algebra.add(self, 1, other, 1)

    def __radd__(self, other: Any) -> Any:
        return algebra.add(self, 1, other, 1)

    def __sub__(self, other: Any) -> Any:
        return algebra.add(self, 1, other, -1)

    def __rsub__(self, other: Any) -> Any:
        return algebra.add(self, -1, other, 1)

    def __getitem__(self, index: Any) -> NoReturn:
        raise algebra.left_to_scipy("indexing")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise algebra.left_to_scipy("indexing")

    def __lt__(self, other: Any) -> NoReturn:
        raise algebra.left_to_scipy("comparisons")

    __le__ = __gt__ = __ge__ = __lt__

    def __eq__(self, other: object) -> bool:
        """A plain False would pass for the comparison of the elements that SciPy makes."""
        is_array = isinstance(other, SparseMatrix) or foreign.is_foreign(other) or find_library(other) is not None
        if other is not self and (is_array or isinstance(other, numbers.Number)):
            raise algebra.left_to_scipy("comparisons")
        return other is self

    __hash__ = ModuleBuffer.__hash__

    def __pow__(self, exponent: Any) -> NoReturn:
        raise algebra.left_to_scipy("powers")

    __rpow__ = __pow__

    def __abs__(self) -> NoReturn:
        raise algebra.left_to_scipy("abs")

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            # A module calls size() to report a failed load. To any other caller it might be SciPy's count of entries.
            if name == "size" and sys._getframe(1).f_code.co_name == "_load_from_state_dict":
                return lambda: self.shape
            raise AttributeError(f"a SparseMatrix has no {name!r}; for SciPy's other methods, call to_scipy()")

    def matvec(self, x: Array) -> Array:
        """`self @ x`. With `rmatvec` and `rmatmat`, this makes the matrix a LinearOperator to SciPy and CuPy."""
        return self @ x

    def rmatvec(self, x: Array) -> Array:
        """`self.H @ x`."""
        return self.H @ x

    matmat, rmatmat = matvec, rmatvec

    def as_linear_operator(self) -> Any:
        """SciPy's LinearOperator. Unlike the one from `aslinearoperator`, it multiplies a block of columns at once."""
        m = self._moved(library_named("numpy"), None)
        operator = require("scipy.sparse.linalg", "as_linear_operator").LinearOperator
        return operator(m.shape, m.matvec, m.rmatvec, m.matmat, m.dtype, m.rmatmat)

    def __copy__(self) -> SparseMatrix:
        """Shares the present contents, and keeps them if this matrix's are replaced."""
        return self._view([self._shared[0]], self._operation, self._layout, self._ndim)

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseMatrix:
        """The copy of a module follows the copy of its Parameter. All else never changes, and so is shared."""
        contents = self._shared[0]
        if is_followed(values := contents.values) and values.is_leaf:  # type: ignore[union-attr]
            contents = contents._replace(values=copy.deepcopy(values, memo))
        return self._view([contents], self._operation, self._layout, self._ndim)

    def __getstate__(self) -> dict[str, Any]:
        state = {"layout": self._layout, "ndim": self._ndim}
        if not is_followed(self._lent):
            return state | {"parts": tuple(self._stored_parts(self._library, self._gpu))}
        unviewed = self._view(self._shared, AS_IS, self._layout)
        parts = tuple(unviewed._stored_parts(self._library, self._gpu))
        return state | {"parts": parts, "followed": self._lent, "operation": self._operation}

    def __setstate__(self, state: dict[str, Any]) -> None:
        matrix = self._from_parts(Parts(*state["parts"]))
        self._shared = (matrix.with_values(state["followed"]) if "followed" in state else matrix)._shared
        self._operation, self._layout, self._ndim = state.get("operation", AS_IS), state["layout"], state.get("ndim", 2)

    def __repr__(self) -> str:
        return (
            f"SparseMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self._type}, layout={self._layout!r}, "
            f"device={device_name(self._gpu)!r}, framework={self._library.name!r})"
        )


@functools.cache
def _allow_in_checkpoints(torch: Any) -> None:
    """`torch.load` refuses classes that it has not been told of. This one checks all that it is loaded from."""
    if torch is not None:
        torch.serialization.add_safe_globals([SparseMatrix])


def as_sparse(m: Any, *, shape: tuple[int, int] | None = None, layout: str | None = None) -> SparseMatrix:
    """A sparse matrix or vector of SciPy, PyTorch or CuPy, or the nonzeros of a dense matrix, on the same device.

    `m` may also be `(data, indices, indptr)`, in CSR unless `layout` is "csc", or `(data, (row, col))`. Their `shape`
    is by default the smallest that holds them.

    Indices may be unsorted and repeated; a bad one is reported with its position. The entries are copied, so later
    changes to `m` are not seen. Gradients flow back to a tensor's own entries. A SparseMatrix is returned as it is.
    """
    if not is_observed():
        _allow_in_checkpoints(imported("torch"))
    if isinstance(m, tuple):
        return sources.from_parts(SparseMatrix, foreign.parts_of_tuple(m, shape, layout))
    if shape is not None or layout is not None:
        raise ArgumentError(f"shape and layout describe a tuple of arrays, but m is a {type(m).__name__}")
    return sources.convert(SparseMatrix, m)
