"""SparseMatrix, and its conversions."""

from __future__ import annotations

from typing import Any

from spmul import _native
from spmul._core.arrays import Array, Gpu, Library, Type, destination, device_name, find_library, library_named, move
from spmul._core.errors import DTypeError, choose
from spmul._core.operand import SparseOperand
from spmul._core.tracing import needs_gradient
from spmul._general import foreign
from spmul._general.entries import ADJOINT, AS_IS, TRANSPOSE, Entries
from spmul._general.foreign import LAYOUTS, Parts
from spmul._general.promotion import widened

_TRANSPOSED_LAYOUTS = {"csr": "csc", "csc": "csr", "coo": "coo"}


class SparseMatrix(SparseOperand):
    """A sparse matrix of any pattern and type. `as_sparse` makes one.

    It has its own copy of the entries, sorted and with repeats added, and keeps what its first products work out.
    Only being the `out` of a product changes it. Any number of threads and streams may multiply by it at once.
    """

    __module__ = "spmul"  # What pickles record must last.
    __slots__ = ("_layout", "_operation", "_shared")

    _shared: list[Entries]  # One item, in a list that every view shares, so that each sees a replacement.
    _operation: int
    _layout: str

    def __init__(self) -> None:
        raise DTypeError("a SparseMatrix is made by spmul.as_sparse")

    @classmethod
    def _view(cls, shared: list[Entries], operation: int, layout: str) -> SparseMatrix:
        self = object.__new__(cls)
        self._shared, self._operation, self._layout = shared, operation, layout
        return self

    @classmethod
    def _wrap(cls, sparse: _native.Sparse, layout: str) -> SparseMatrix:
        return cls._view([Entries(sparse)], AS_IS, layout)

    def _replace(self, other: SparseMatrix) -> None:
        entries = Entries(other._sparse.view(self._operation))
        entries.library = self._library
        self._shared[0] = entries

    @property
    def _entries(self) -> Entries:
        return self._shared[0]

    @property
    def _sparse(self) -> _native.Sparse:
        return self._entries.views[self._operation]

    @property
    def _type(self) -> Type:
        return self._entries.type

    @property
    def _library(self) -> Library:
        return self._entries.library

    @property
    def shape(self) -> tuple[int, int]:
        rows, cols = self._entries.shape
        return (cols, rows) if self._operation & TRANSPOSE else (rows, cols)

    @property
    def ndim(self) -> int:
        return 2

    @property
    def nnz(self) -> int:
        """The number of stored entries, some of which may be zero."""
        return self._sparse.entries

    @property
    def dtype(self) -> Any:
        """As the library that the matrix came from spells it."""
        return self._library.dtype(self._type)

    @property
    def device(self) -> Any:
        """As the library that the matrix came from spells it."""
        return self._library.device(self._entries.gpu)

    @property
    def layout(self) -> str:
        """What the conversions give by default: "csr", "csc" or "coo"."""
        return self._layout

    @property
    def nbytes(self) -> int:
        """All the memory that it keeps at present, which grows with the first use of each direction and type."""
        return self._sparse.bytes

    @property
    def T(self) -> SparseMatrix:
        """The transpose, as a view."""
        return self._view(self._shared, self._operation ^ TRANSPOSE, _TRANSPOSED_LAYOUTS[self._layout])

    @property
    def H(self) -> SparseMatrix:
        """The conjugate transpose, as a view."""
        return self._view(self._shared, self._operation ^ ADJOINT, _TRANSPOSED_LAYOUTS[self._layout])

    def _parts(
        self, layout: str | None, library: Library, gpu: Gpu, *, element: Type | None = None, wide: bool = False
    ) -> Parts:
        layout = self._layout if layout is None else layout
        code = choose("layout", layout, LAYOUTS)
        arrays = self._library.constant(lambda: self._sparse.to_arrays(code, element or self._type, wide))
        return Parts(layout, self.shape, *(move(array, library, gpu) for array in arrays))

    def _stored_parts(self, library: Library, gpu: Gpu) -> Parts:
        """In the layout that needs no transposing."""
        return self._parts("csr" if self._sparse.is_by_rows else "csc", library, gpu)

    def to_dense(self) -> Array:
        """A new contiguous array on the matrix's device."""
        return self._library.constant(self._sparse.to_dense)

    def to_scipy(self, *, layout: str | None = None) -> Any:
        """A copy on the CPU, as a SciPy sparse array. 16-bit floats become float32."""
        return foreign.to_scipy(self._parts(layout, library_named("numpy"), None, element=widened(self._type)))

    def to_torch(self, *, layout: str | None = None) -> Any:
        """A copy on the matrix's device, as a sparse tensor with int64 indices."""
        return foreign.to_torch(self._parts(layout, library_named("torch"), self._entries.gpu, wide=True))

    def to_cupy(self, *, layout: str | None = None) -> Any:
        """A copy on the matrix's GPU, or else the current one, as a CuPy matrix. 16-bit floats become float32."""
        device = "cuda" if self._entries.gpu is None else self._entries.gpu
        library, gpu = destination(self._library, device, "cupy")
        return foreign.to_cupy(self._parts(layout, library, gpu, element=widened(self._type)))

    def to(self, device: Any, *, framework: str | None = None) -> SparseMatrix:
        """The matrix on `device`, belonging to `framework` ("numpy", "torch" or "cupy"; by default the present one)."""
        library, gpu = destination(self._library, device, framework)
        if library is self._library and gpu == self._entries.gpu:
            return self
        moved = library.constant(lambda: from_parts(self._stored_parts(library, gpu), self._layout))
        moved._entries.requires_grad = self._entries.requires_grad
        return moved

    def matvec(self, x: Array) -> Array:
        """`self @ x`. With `rmatvec` and `rmatmat`, this makes the matrix a LinearOperator to SciPy and CuPy."""
        return self @ x

    def rmatvec(self, x: Array) -> Array:
        """`self.H @ x`."""
        return self.H @ x

    rmatmat = rmatvec

    def __copy__(self) -> SparseMatrix:
        """Shares the present contents, and keeps them if this matrix's are replaced."""
        return self._view([self._entries], self._operation, self._layout)

    def __getstate__(self) -> dict[str, Any]:
        parts = tuple(self._stored_parts(self._library, self._entries.gpu))
        return {"layout": self._layout, "parts": parts, "requires_grad": self._entries.requires_grad}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._shared, self._operation, self._layout = from_parts(Parts(*state["parts"]))._shared, AS_IS, state["layout"]
        self._entries.requires_grad = state.get("requires_grad", False)

    def __repr__(self) -> str:
        return (
            f"SparseMatrix(shape={self.shape}, nnz={self.nnz}, dtype={self._type}, layout={self._layout!r}, "
            f"device={device_name(self._entries.gpu)!r}, framework={self._library.name!r})"
        )


def from_parts(parts: Parts, layout: str | None = None) -> SparseMatrix:
    stored, shape, rows, columns, values = foreign.checked(parts)
    sparse = _native.Sparse.from_arrays(LAYOUTS[stored], shape, rows, columns, values)
    return SparseMatrix._wrap(sparse, layout or stored)


def as_sparse(m: Any) -> SparseMatrix:
    """A sparse matrix of SciPy, PyTorch or CuPy, or the nonzeros of a dense array, on the same device.

    Indices may be unsorted and repeated; a bad one is reported with its position. The entries are copied, so later
    changes to `m` are not seen. No gradient flows back to it, so if it is a sparse tensor that requires one, products
    raise GradientError outside `torch.no_grad()`. A SparseMatrix is returned as it is.
    """
    if isinstance(m, SparseMatrix):
        return m
    library = find_library(m)
    if library is None:
        if foreign.is_foreign(m):
            return from_parts(foreign.parts_of(m))
        raise DTypeError(
            f"m is a {type(m).__name__}; expected a sparse or dense matrix of SciPy, NumPy, PyTorch or CuPy"
        )
    library.require_untraced(m)
    if not foreign.is_foreign(m):
        return library.constant(lambda: SparseMatrix._wrap(_native.Sparse.from_dense(library.detached(m)), "csr"))
    matrix = library.constant(lambda: from_parts(foreign.parts_of(m)))
    matrix._entries.requires_grad = needs_gradient(m)
    return matrix
