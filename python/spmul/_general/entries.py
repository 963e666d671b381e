"""The entries of a SparseMatrix, and the key by which an operator finds them."""

import secrets
import weakref
from typing import NamedTuple

import numpy as np

from spmul import _native
from spmul._core.arrays import Array, Gpu, Library, Type
from spmul._core.errors import ArgumentError

# Values of spmul_operation. An operation is two bits, each of which undoes itself.
AS_IS, TRANSPOSE, CONJUGATE, ADJOINT = range(4)

_views_by_key: dict[int, tuple[_native.Sparse, ...]] = {}


class Entries:
    """They never change. What describes them is copied here, since `torch.compile` cannot trace the extension."""

    __slots__ = ("count", "gpu", "is_by_rows", "key", "library", "shape", "type", "views")

    def __init__(self, sparse: _native.Sparse) -> None:
        self.views = tuple(sparse.view(operation) for operation in (AS_IS, TRANSPOSE, CONJUGATE, ADJOINT))
        self.shape, self.type = sparse.shape, Type(sparse.type)
        self.library: Library = sparse.library
        self.gpu: Gpu = sparse.gpu
        self.count, self.is_by_rows = sparse.entries, sparse.is_by_rows

        # An operator takes only tensors. One that shares this array keeps the entries alive, in a traced graph or for
        # a backward pass. The number is random so that a graph loaded in another process cannot find other entries.
        number = secrets.randbits(63)
        self.key = np.array([number], np.int64)
        _views_by_key[number] = self.views
        weakref.finalize(self.key, _views_by_key.pop, number).atexit = False


class Contents(NamedTuple):
    """A matrix: some entries as they are, or the pattern of their view `base` with other values, in its order by rows.

    The values are an array, so that making such a matrix takes no call that a tracer cannot follow.
    """

    entries: Entries
    values: Array | None = None
    base: int = AS_IS
    is_stored: bool = True  # Whether the entries hold those very values, and so can serve when no gradient is wanted.


def native_view(key: int, base: int, values: Array | None, operation: int) -> _native.Sparse:
    """The view `operation` of the Contents whose entries have that key."""
    if key not in _views_by_key:
        raise ArgumentError(
            "the graph multiplies by a SparseMatrix that no longer exists; a saved or copied graph does not hold "
            "its matrices, so keep them alive, and trace again in each process"
        )
    views = _views_by_key[key]
    return views[operation] if values is None else views[base].with_values(values).view(operation)
