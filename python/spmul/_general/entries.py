"""The entries of a SparseMatrix, and the key by which an operator finds them."""

import secrets
import weakref

import numpy as np

from spmul import _native
from spmul._core.arrays import Gpu, Library, Type
from spmul._core.errors import ArgumentError

# Values of spmul_operation. An operation is two bits, each of which undoes itself.
AS_IS, TRANSPOSE, CONJUGATE, ADJOINT = range(4)

_views_by_key: dict[int, tuple[_native.Sparse, ...]] = {}


class Entries:
    """They never change. What describes them is copied here, since `torch.compile` cannot trace the extension."""

    __slots__ = ("gpu", "key", "library", "requires_grad", "shape", "type", "views")

    def __init__(self, sparse: _native.Sparse) -> None:
        self.views = tuple(sparse.view(operation) for operation in (AS_IS, TRANSPOSE, CONJUGATE, ADJOINT))
        self.shape, self.type = sparse.shape, Type(sparse.type)
        self.library: Library = sparse.library
        self.gpu: Gpu = sparse.gpu
        self.requires_grad = False  # Whether they came from a sparse tensor that wants a gradient.

        # An operator takes only tensors. One that shares this array keeps the entries alive, in a traced graph or for
        # a backward pass. The number is random so that a graph loaded in another process cannot find other entries.
        number = secrets.randbits(63)
        self.key = np.array([number], np.int64)
        _views_by_key[number] = self.views
        weakref.finalize(self.key, _views_by_key.pop, number).atexit = False


def views_of(key: int) -> tuple[_native.Sparse, ...]:
    if key not in _views_by_key:
        raise ArgumentError(
            "the graph multiplies by a SparseMatrix that no longer exists; a saved or copied graph does not hold "
            "its matrices, so keep them alive, and trace again in each process"
        )
    return _views_by_key[key]
