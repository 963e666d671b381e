"""`as_sparse`: a SparseMatrix from whatever a user has, with the gradient that it wants."""

import functools
from typing import Any

from spmul import _native
from spmul._core.arrays import find_library, library_of
from spmul._core.errors import ArgumentError, DTypeError
from spmul._core.modules import imported
from spmul._core.tracing import is_observed, is_tensor, needs_gradient
from spmul._general import foreign
from spmul._general.foreign import Parts
from spmul._general.matrix import SparseMatrix, is_tracked


@functools.cache
def _allow_in_checkpoints(torch: Any) -> None:
    """`torch.load` refuses classes that it has not been told of. This one checks all that it is loaded from."""
    if torch is not None:
        torch.serialization.add_safe_globals([SparseMatrix])


def _differentiable(parts: Parts, ndim: int) -> SparseMatrix:
    """The indices make the pattern. The values reach it through operators, which sort them and add the repeats."""
    torch, library = imported("torch"), library_of(parts.values)
    layout, shape, rows, columns, values = foreign.checked(parts)

    def analyse() -> tuple[SparseMatrix, Any]:
        flags = torch.ones(values.shape, dtype=torch.bool, device=values.device)
        pattern = SparseMatrix._from_parts(Parts(layout, shape, rows, columns, flags), ndim=ndim)
        row, column = (
            torch.repeat_interleave(indices.diff().long()) if layout == compressed else indices.long()
            for indices, compressed in ((rows, "csr"), (columns, "csc"))
        )
        keys = row * shape[1] + column
        given = torch.arange(len(keys), device=keys.device)
        if (keys[1:] > keys[:-1]).all():
            return pattern, given
        if pattern.nnz == len(keys):
            return pattern, keys.argsort()
        places = keys.unique(return_inverse=True)[1]
        return pattern, SparseMatrix._from_parts(Parts("coo", (pattern.nnz, len(keys)), places, given, flags))

    pattern, order = library.constant(analyse)
    # Unlike a clone, these refuse a second backward pass, which would train values that the matrix no longer follows.
    return pattern._with(values[order] if is_tensor(order) else order @ values)


def from_parts(parts: Parts, ndim: int = 2) -> SparseMatrix:
    values = parts.values
    if is_tracked(values) and (values.is_floating_point() or values.is_complex()):
        return _differentiable(parts, ndim)
    return library_of(values).constant(lambda: SparseMatrix._from_parts(parts, ndim=ndim))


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
        return from_parts(foreign.parts_of_tuple(m, shape, layout))
    if shape is not None or layout is not None:
        raise ArgumentError(f"shape and layout describe a tuple of arrays, but m is a {type(m).__name__}")
    if isinstance(m, SparseMatrix):
        return m
    library = find_library(m)
    if library is None:
        if foreign.is_foreign(m):
            return from_parts(foreign.parts_of(m), m.ndim)
        raise DTypeError(
            f"m is a {type(m).__name__}; expected a sparse or dense matrix of SciPy, NumPy, PyTorch or CuPy"
        )
    library.require_untraced(m)
    if foreign.is_foreign(m):
        if needs_gradient(m):
            return from_parts(foreign.parts_of(m), m.ndim)
        return library.constant(lambda: SparseMatrix._from_parts(foreign.parts_of(m), ndim=m.ndim))
    matrix = library.constant(lambda: SparseMatrix._wrap(_native.Sparse.from_dense(library.detached(m)), "csr"))
    return matrix._with(m.masked_select(m != 0), is_stored=True) if needs_gradient(m) else matrix
