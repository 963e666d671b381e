"""A SparseMatrix from whatever a user has, with the gradient that it wants."""

from typing import Any

from spmul import _native
from spmul._core.arrays import find_library, library_of
from spmul._core.errors import DTypeError
from spmul._core.modules import imported
from spmul._core.tracing import is_tensor, needs_gradient
from spmul._general import foreign
from spmul._general.foreign import Parts
from spmul._general.stored import Matrix, is_tracked


def _differentiable(cls: type[Matrix], parts: Parts, ndim: int) -> Matrix:
    """The indices make the pattern. The values reach it through operators, which sort them and add the repeats."""
    torch, library = imported("torch"), library_of(parts.values)
    layout, shape, rows, columns, values = foreign.checked(parts)

    def analyse() -> tuple[Matrix, Any]:
        flags = torch.ones(values.shape, dtype=torch.bool, device=values.device)
        pattern = cls._from_parts(Parts(layout, shape, rows, columns, flags), ndim=ndim)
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
        return pattern, cls._from_parts(Parts("coo", (pattern.nnz, len(keys)), places, given, flags))

    pattern, order = library.constant(analyse)
    # Unlike a clone, these refuse a second backward pass, which would train values that the matrix no longer follows.
    return pattern._with(values[order] if is_tensor(order) else order @ values)


def from_parts(cls: type[Matrix], parts: Parts, ndim: int = 2) -> Matrix:
    values = parts.values
    if is_tracked(values) and (values.is_floating_point() or values.is_complex()):
        return _differentiable(cls, parts, ndim)
    return library_of(values).constant(lambda: cls._from_parts(parts, ndim=ndim))


def convert(cls: type[Matrix], m: Any) -> Matrix:
    """`as_sparse` of anything but a tuple."""
    if isinstance(m, cls):
        return m
    library = find_library(m)
    if library is None:
        if foreign.is_foreign(m):
            return from_parts(cls, foreign.parts_of(m), m.ndim)
        raise DTypeError(
            f"m is a {type(m).__name__}; expected a sparse or dense matrix of SciPy, NumPy, PyTorch or CuPy"
        )
    library.require_untraced(m)
    if foreign.is_foreign(m):
        if needs_gradient(m):
            return from_parts(cls, foreign.parts_of(m), m.ndim)
        return library.constant(lambda: cls._from_parts(foreign.parts_of(m), ndim=m.ndim))
    matrix = library.constant(lambda: cls._wrap(_native.Sparse.from_dense(library.detached(m)), "csr"))
    return matrix._with(m.masked_select(m != 0), is_stored=True) if needs_gradient(m) else matrix
