"""The base of SparseMatrix, on which its arithmetic and its other sides are built."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from spmul import _native
from spmul._core.arrays import Array, Gpu, Library, Type, destination, device_name, library_named, library_of, move
from spmul._core.errors import ArgumentError, DeviceError, DTypeError, choose
from spmul._core.modules import imported, load
from spmul._core.operand import SparseOperand
from spmul._core.tracing import is_legacy_batch, is_observed, is_parameter, is_tensor, needs_gradient
from spmul._general import foreign
from spmul._general.entries import ADJOINT, AS_IS, CONJUGATE, TRANSPOSE, Contents, Entries
from spmul._general.foreign import LAYOUTS, Parts
from spmul._general.promotion import general_type, widened

if TYPE_CHECKING:
    from types import ModuleType

    from typing_extensions import Self

Matrix = TypeVar("Matrix", bound="StoredMatrix")

_TRANSPOSED_LAYOUTS = {"csr": "csc", "csc": "csr", "coo": "coo"}
_WITHOUT_INDEX_PUT = (Type.uint16, Type.uint32, Type.uint64)


def _operators() -> ModuleType:
    load("spmul._general.operators")
    from spmul._general import operators

    return operators


def placed(shape: tuple[int, ...], index: tuple[Array, ...], values: Array) -> Array:
    """Zeros, with `values` at places that are all different."""
    if is_tensor(values):
        return values.new_zeros(shape).index_put(index, values)
    dense = imported(library_of(values).name).zeros(shape, values.dtype)
    dense[index] = values
    return dense


def gathered(vector: Array, positions: Array) -> Array:
    """`vector[positions]`, with a gradient whose bits repeat.

    PyTorch adds by atomics for the gradient of an index on the CPU, and for that of `index_select` on a GPU.
    """
    return vector.index_select(0, positions) if is_tensor(vector) and vector.is_cpu else vector[positions]


def is_tracked(operand: Any) -> bool:
    """Whether PyTorch differentiates or traces it, and so must see each step that reads it."""
    operand = operand._lent if isinstance(operand, StoredMatrix) else operand
    return is_tensor(operand) and (is_observed() or needs_gradient(operand) or is_legacy_batch(operand))


def is_followed(values: Array) -> bool:
    """Whether an optimizer or a module may write to it, and its matrix should see that."""
    return is_tensor(values) and (values.requires_grad or is_parameter(values))


class StoredMatrix(SparseOperand):
    """What a SparseMatrix holds, with its views and conversions."""

    __slots__ = ("_layout", "_ndim", "_operation", "_shared")

    _shared: list[Contents]  # One item, in a list that every view shares, so that each sees a replacement.
    _operation: int
    _layout: str
    _ndim: int  # A vector is held as one row.

    def __init__(self) -> None:
        raise DTypeError("a SparseMatrix is made by spmul.as_sparse")

    @classmethod
    def _view(cls, shared: list[Contents], operation: int, layout: str, ndim: int = 2) -> Self:
        self = object.__new__(cls)
        self._shared, self._operation, self._layout, self._ndim = shared, operation, layout, ndim
        return self

    @classmethod
    def _wrap(cls, sparse: _native.Sparse, layout: str, ndim: int = 2) -> Self:
        return cls._view([Contents(Entries(sparse))], AS_IS, layout, ndim)

    @classmethod
    def _from_parts(cls, parts: Parts, layout: str | None = None, ndim: int = 2) -> Self:
        stored, shape, rows, columns, values = foreign.checked(parts)
        sparse = _native.Sparse.from_arrays(LAYOUTS[stored], shape, rows, columns, values)
        return cls._wrap(sparse, layout or stored, ndim)

    def _with_ndim(self, ndim: int) -> Self:
        """A vector as a matrix of one row, or the reverse."""
        layout = "csr" if ndim == 1 and self._layout == "csc" else self._layout
        return self._view(self._shared, self._operation, layout, ndim)

    def _with(self, values: Array, *, is_stored: bool = False) -> Self:
        """`with_values`, with no check or copy."""
        contents = Contents(self._entries, values, self._pattern, is_stored and self._pattern == AS_IS)
        return self._view([contents], AS_IS, self._layout, self._ndim)

    def _replace(self, other: StoredMatrix) -> None:
        """Takes the contents of a matrix of this one's shape, library and device."""
        undone = other._view(other._shared, other._operation ^ self._operation, other._layout)
        if undone._lent is None:
            self._shared[0] = Contents(Entries(undone._sparse))
        else:
            self._shared[0] = undone._with(undone.values)._shared[0]

    @property
    def _entries(self) -> Entries:
        return self._shared[0].entries

    @property
    def _lent(self) -> Array | None:
        """The values, if an array holds them. They are in the order of the matrix that this one is a view of."""
        return self._shared[0].values

    @property
    def _pattern(self) -> int:
        """The view of the entries that has this matrix's pattern."""
        return (self._shared[0].base ^ self._operation) & TRANSPOSE

    @property
    def _is_by_rows(self) -> bool:
        """Whether its values lie in the order of sorted CSR."""
        return (self._lent is not None or self._entries.is_by_rows) != bool(self._operation & TRANSPOSE)

    @property
    def _is_tracked(self) -> bool:
        return is_tracked(self)

    @property
    def _uses_operators(self) -> bool:
        return self._is_tracked or (is_observed() and self._library.name == "torch")

    @property
    def _sparse(self) -> _native.Sparse:
        """The extension's matrix, which passes no gradient."""
        entries, values, base, is_stored = self._shared[0]
        if is_stored:
            return entries.views[self._operation]
        library = self._library
        return entries.views[base].with_values(library.contiguous(library.detached(values))).view(self._operation)

    @property
    def _type(self) -> Type:
        return self._entries.type if self._lent is None else general_type(self._lent.dtype, "the values' type")

    @property
    def _library(self) -> Library:
        return self._entries.library if self._lent is None else library_of(self._lent)

    @property
    def _gpu(self) -> Gpu:
        return self._entries.gpu

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        rows, cols = self._entries.shape
        return (cols, rows) if self._pattern else (rows, cols)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._matrix_shape[-self._ndim :]

    @property
    def ndim(self) -> int:
        return self._ndim

    @property
    def nnz(self) -> int:
        """The number of stored entries, some of which may be zero."""
        return self._entries.count

    @property
    def dtype(self) -> Any:
        """As the matrix's library spells it."""
        return self._library.dtype(self._type)

    @property
    def device(self) -> Any:
        """As the matrix's library spells it."""
        return self._library.device(self._gpu)

    @property
    def layout(self) -> str:
        """What the conversions give by default: "csr", "csc" or "coo"."""
        return self._layout

    @property
    def nbytes(self) -> int:
        """All the memory that it keeps at present, which grows with the first use of each direction and type."""
        return self._entries.views[AS_IS].bytes + (0 if self._lent is None else int(self._lent.nbytes))

    @property
    def requires_grad(self) -> bool:
        return is_tensor(self._lent) and bool(self._shared[0].values.requires_grad)  # type: ignore[union-attr]

    def _viewed(self, operation: int) -> Self:
        operation &= ADJOINT if self._ndim == 2 else CONJUGATE
        layout = _TRANSPOSED_LAYOUTS[self._layout] if operation & TRANSPOSE else self._layout
        return self._view(self._shared, self._operation ^ operation, layout, self._ndim)

    @property
    def T(self) -> Self:
        """The transpose, as a view."""
        return self._viewed(TRANSPOSE)

    @property
    def H(self) -> Self:
        """The conjugate transpose, as a view."""
        return self._viewed(ADJOINT)

    @property
    def values(self) -> Array:
        """A copy of the stored values, in the order of sorted CSR. Gradients flow through it."""
        if self._uses_operators:
            return _operators().values_of(self._shared[0], self._operation)
        return self._sparse.values()

    def with_values(self, values: Array) -> Self:
        """The same pattern, shared with its analysis, with other values of any type, in the order of sorted CSR.

        They are copied, unless they are a Parameter or a tensor that requires a gradient. That is read in place by
        each product, so an optimizer's steps are seen.
        """
        library = library_of(values, "values")
        general_type(values.dtype, "the type of values")
        if foreign.is_foreign(values) or tuple(values.shape) != (self.nnz,):
            raise ArgumentError(f"values is {list(values.shape)}; expected a dense [{self.nnz}], one for each entry")
        self._require_beside(values, "values")
        if is_followed(values):
            return self._with(values)
        return self._with(library.copy(values if is_tensor(values) else library.readable(values, "values"), self._gpu))

    def _require_beside(self, array: Array, name: str) -> None:
        """For an array that will hold values. On a GPU, the pattern's own library orders its work."""
        library = library_of(array)
        if (gpu := library.gpu(array)) != self._gpu:
            raise DeviceError(f"{name} is on {device_name(gpu)}; expected {device_name(self._gpu)}, as the pattern is")
        if gpu is not None and library is not self._entries.library:
            raise DTypeError(f"{name} belongs to {library.name}; call to(framework={library.name!r}) on the pattern")

    def _coordinates(self) -> tuple[Array, Array]:
        """Each entry's row and column, in int64."""
        if self._uses_operators:
            return _operators().coordinates_of(self._entries, self._pattern)  # type: ignore[no-any-return]
        rows, columns, _ = self._entries.views[self._pattern].to_arrays(LAYOUTS["coo"], self._entries.type, True)
        return move(rows, self._library, self._gpu), move(columns, self._library, self._gpu)

    def _parts(self, layout: str | None, library: Library, gpu: Gpu, *, wide: bool = False) -> Parts:
        """With no gradient."""
        layout = self._layout if layout is None else layout
        code = choose("layout", layout, LAYOUTS if self._ndim == 2 else {"csr": LAYOUTS["csr"], "coo": LAYOUTS["coo"]})
        sparse = self._sparse
        arrays = self._library.constant(lambda: sparse.to_arrays(code, self._type, wide))
        return Parts(layout, self.shape, *(move(array, library, gpu) for array in arrays))

    def _stored_parts(self, library: Library, gpu: Gpu) -> Parts:
        """In the layout that needs no transposing."""
        return self._with_ndim(2)._parts("csr" if self._is_by_rows else "csc", library, gpu)

    def _widened_parts(self, layout: str | None, library: Library, gpu: Gpu) -> Parts:
        parts = self._parts(layout, self._library, self._gpu)
        arrays = parts.rows, parts.columns, self._library.cast(parts.values, widened(self._type))
        return Parts(parts.layout, parts.shape, *(move(array, library, gpu) for array in arrays))

    def to_dense(self) -> Array:
        """A new contiguous array on the matrix's device."""
        if self._is_tracked or (self._uses_operators and self._type not in _WITHOUT_INDEX_PUT):
            dense = placed(self._matrix_shape, self._coordinates(), self.values)
        else:
            dense = self._library.constant(self._sparse.to_dense)
        return dense if self._ndim == 2 else dense[0]

    def to_scipy(self, *, layout: str | None = None) -> Any:
        """A copy on the CPU, as a SciPy sparse array. 16-bit floats become float32."""
        return foreign.to_scipy(self._widened_parts(layout, library_named("numpy"), None))

    def to_torch(self, *, layout: str | None = None) -> Any:
        """A copy on the matrix's device, as a sparse tensor with int64 indices. Gradients flow through it."""
        parts = self._parts(layout, library_named("torch"), self._gpu, wide=True)
        if self._is_tracked:
            parts = parts._replace(values=(self.T if parts.layout == "csc" else self).values)
        return foreign.to_torch(parts)

    def to_cupy(self, *, layout: str | None = None) -> Any:
        """A copy on the matrix's GPU, or else the current one, as a CuPy matrix. 16-bit floats become float32."""
        library, gpu = destination(self._library, "cuda" if self._gpu is None else self._gpu, "cupy")
        return foreign.to_cupy(self._widened_parts(layout, library, gpu))

    def _moved(self, library: Library, gpu: Gpu) -> Self:
        if library is self._library and gpu == self._gpu:
            return self
        if library.name == "torch" and is_followed(self._lent):  # A module moves a Parameter in place, so it stays.
            entries, values, base, is_stored = self._shared[0]
            pattern = self._view([Contents(entries)], base, self._layout)._moved(library, gpu)
            moved = pattern._with(move(values, library, gpu), is_stored=is_stored)
            return self._view(moved._shared, self._operation, self._layout, self._ndim)
        parts = self._stored_parts(library, gpu)
        return library.constant(lambda: self._from_parts(parts, self._layout, self._ndim))
