"""The sparse matrices of SciPy, PyTorch and CuPy, taken apart into arrays and put together from them."""

import math
from collections.abc import Sequence, Sized
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from spmul._core.arrays import Array, Type, find_library, library_of, move, type_of
from spmul._core.errors import ArgumentError, DTypeError, choose
from spmul._core.extras import require
from spmul._core.modules import imported
from spmul._core.tracing import is_tensor, needs_gradient

LAYOUTS = {"csr": 1, "csc": 2, "coo": 3}
LARGEST_DIMENSION = 2**31 - 1024

_CUPY_TYPES = (Type.bool, Type.float32, Type.float64, Type.complex64, Type.complex128)


class Parts(NamedTuple):
    """In CSR `rows` holds pointers, and in CSC `columns` does. A vector is a matrix of one row."""

    layout: str
    shape: tuple[int, ...]
    rows: Array
    columns: Array
    values: Array


def is_foreign(m: Any) -> bool:
    if is_tensor(m):
        return str(m.layout).startswith("torch.sparse")
    scipy = imported("scipy.sparse")
    if scipy is not None and scipy.issparse(m):
        return True
    cupy = imported("cupyx.scipy.sparse")
    return cupy is not None and bool(cupy.issparse(m))


def _parts_of_scipy(m: Any) -> Parts:
    if m.ndim == 1:
        m = m if m.format in ("csr", "coo") else m.tocoo()
        rows, columns = (m.indptr, m.indices) if m.format == "csr" else (np.zeros_like(m.col), m.col)
        return Parts(m.format, (1, *m.shape), rows, columns, m.data)
    if m.format == "coo":
        return Parts("coo", m.shape, m.row, m.col, m.data)
    if m.format == "csc":
        return Parts("csc", m.shape, m.indices, m.indptr, m.data)
    if m.format == "bsr":
        try:
            m.check_format(full_check=True)  # SciPy's conversion trusts the indices.
        except ValueError as error:
            raise ArgumentError(f"the BSR arrays do not fit together: {error}") from None
    m = m if m.format == "csr" else m.tocsr()
    return Parts("csr", m.shape, m.indptr, m.indices, m.data)


def _parts_of_torch(m: Any) -> Parts:
    layout = str(m.layout).removeprefix("torch.sparse_")
    m = m.detach() if m.requires_grad and not needs_gradient(m) else m
    if layout not in LAYOUTS or m.dense_dim() != 0:
        raise DTypeError("the tensor stores blocks of values; expected sparse_csr, sparse_csc or sparse_coo of numbers")
    if layout == "coo":
        # The public accessors refuse a tensor that is not coalesced, and the others pass no gradient.
        m = m.coalesce() if m.requires_grad else m
        indices, values = m._indices(), m.values() if m.requires_grad else m._values()
        if m.ndim == 1:
            return Parts(layout, (1, *m.shape), indices.new_zeros(len(values)), indices[0], values)
        return Parts(layout, m.shape, indices[0], indices[1], values)
    rows, columns = (m.crow_indices(), m.col_indices()) if layout == "csr" else (m.row_indices(), m.ccol_indices())
    return Parts(layout, m.shape, rows, columns, m.values())


def parts_of(m: Any) -> Parts:
    shape = m.shape
    if len(shape) not in (1, 2):
        raise ArgumentError(f"the sparse array's shape is {tuple(shape)}; expected a matrix or a vector")
    if max(shape) > LARGEST_DIMENSION:  # The library checks this too, but only after operands have been converted.
        raise ArgumentError(f"the sparse matrix is {list(shape)}; expected sizes from 0 to {LARGEST_DIMENSION}")
    return _parts_of_torch(m) if is_tensor(m) else _parts_of_scipy(m)


def parts_of_tuple(arrays: tuple[Any, ...], shape: Any, layout: str | None) -> Parts:
    """(data, indices, indptr) or (data, (row, col)), as SciPy's constructors take them."""
    if len(arrays) != 3 and not (len(arrays) == 2 and isinstance(arrays[1], Sized) and len(arrays[1]) == 2):
        raise ArgumentError("m is a tuple of another form; expected (data, indices, indptr) or (data, (row, col))")
    layouts = ("csr", "csc") if len(arrays) == 3 else ("coo",)
    layout = layouts[0] if layout is None else layout
    choose("layout", layout, dict.fromkeys(layouts))
    values = arrays[0] if find_library(arrays[0]) else np.asarray(arrays[0])
    library = library_of(values)

    def beside_values(indices: Any) -> Array:
        if find_library(indices) is None:
            indices = np.asarray(indices, None if np.size(indices) else np.int64)
        return move(indices, library, library.gpu(values))

    rows, columns = map(beside_values, {"coo": arrays[1], "csr": arrays[:0:-1], "csc": arrays[1:]}[layout])

    def size(indices: Array, are_pointers: bool) -> int:
        count = math.prod(indices.shape)
        return max(count - 1, 0) if are_pointers else int(indices.max()) + 1 if count else 0

    if shape is None:
        shape = size(rows, layout == "csr"), size(columns, layout == "csc")
    if not (isinstance(shape, Sequence) and len(shape) == 2 and all(isinstance(n, Integral) for n in shape)):
        raise ArgumentError(f"shape is {shape!r}; expected two integers")
    if not all(0 <= n <= LARGEST_DIMENSION for n in shape):
        raise ArgumentError(f"the sparse matrix is {list(shape)}; expected sizes from 0 to {LARGEST_DIMENSION}")
    return Parts(layout, tuple(shape), rows, columns, values)


def checked(parts: Parts) -> Parts:
    """The arrays as the library takes them: of the right lengths, contiguous, and with one type of index."""
    layout, shape, rows, columns, values = parts
    if values.ndim != 1:
        raise ArgumentError(f"the values have shape {tuple(values.shape)}; expected a vector")
    entries, index_types = values.shape[0], set()
    for indices, name, size, is_compressed in (
        (rows, "row", shape[0], layout == "csr"),
        (columns, "column", shape[1], layout == "csc"),
    ):
        what = f"{name} {'pointers' if is_compressed else 'indices'}"
        length, reason = (size + 1, f"{size} {name}s") if is_compressed else (entries, f"{entries} values")
        if tuple(indices.shape) != (length,):
            raise ArgumentError(f"the {what} have shape {tuple(indices.shape)}; expected ({length},), for {reason}")
        index_types.add(index_type := type_of(indices.dtype, f"the type of the {what}"))
        if index_type.numpy.kind not in "iu":
            raise DTypeError(f"the {what} have type {index_type}; expected integers")
    index_type = Type.int32 if index_types == {Type.int32} else Type.int64
    arrays = *(library_of(each).cast(each, index_type) for each in (rows, columns)), values
    return Parts(layout, tuple(map(int, shape)), *(library_of(array).contiguous(array) for array in arrays))


def _like_scipy(constructor: Any, parts: Parts) -> Any:
    layout, shape, rows, columns, values = parts
    indices = {"csr": (columns, rows), "csc": (rows, columns), "coo": ((rows, columns),)}[layout]
    matrix = constructor((values, *indices), shape=shape)
    matrix.has_canonical_format = True
    return matrix


def to_scipy(parts: Parts) -> Any:
    sparse = require("scipy.sparse", "to_scipy")
    if len(parts.shape) == 1 and parts.layout == "coo":
        return sparse.coo_array((parts.values, (parts.columns,)), shape=parts.shape)
    return _like_scipy(getattr(sparse, f"{parts.layout}_array"), parts)


def to_cupy(parts: Parts) -> Any:
    if len(parts.shape) == 1:
        raise ArgumentError("CuPy has no sparse vectors; use to_torch(), to_scipy() or to_dense()")
    if (element := type_of(parts.values.dtype)) not in _CUPY_TYPES:
        raise DTypeError(f"CuPy has no sparse matrices of {element}; use to_torch(), to_scipy() or to_dense()")
    if type_of(parts.rows.dtype) is not Type.int32:
        raise ArgumentError(f"the matrix has {parts.values.shape[0]} entries, too many for CuPy's 32-bit indices")
    with parts.values.device:
        return _like_scipy(getattr(require("cupyx.scipy.sparse", "to_cupy"), f"{parts.layout}_matrix"), parts)


def to_torch(parts: Parts) -> Any:
    torch = imported("torch")
    layout, shape, rows, columns, values = parts
    if layout == "coo" or len(shape) == 1:
        indices = torch.stack([rows, columns]) if len(shape) == 2 else columns[None]
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)
    if layout == "csr":
        return torch.sparse_csr_tensor(rows, columns, values, shape, check_invariants=False)
    return torch.sparse_csc_tensor(columns, rows, values, shape, check_invariants=False)
