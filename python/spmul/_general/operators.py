"""The operator behind a general product with a tensor. Its derivatives are more products of the same matrix."""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from spmul._core.arrays.torch_library import LIBRARY, TYPES, as_tensor
from spmul._core.operators import define_product
from spmul._general import entries
from spmul._general.batches import multiply_batches
from spmul._general.entries import ADJOINT, TRANSPOSE
from spmul._general.matrix import SparseMatrix


class _Matmul(NamedTuple):
    """matrix @ dense if `is_left`, or else dense @ matrix, summed in the type of `dense`.

    The matrix is the view `operation` of the entries that `key` names, and is `rows` x `cols`.
    """

    dense: Tensor
    key: Tensor
    operation: int
    rows: int
    cols: int
    is_left: bool

    def run(self) -> Tensor:
        matrix = entries.views_of(int(self.key))[self.operation]
        a, b = (matrix, self.dense) if self.is_left else (self.dense, matrix)
        product: Tensor = multiply_batches(a, b, TYPES[self.dense.dtype], LIBRARY, matrix.gpu)
        return product.contiguous().detach()  # Autograd forbids writing to a view that a Function returned.

    def describe(self) -> Tensor:
        shape = list(self.dense.shape)
        shape[-2 if self.is_left and len(shape) > 1 else -1] = self.rows if self.is_left else self.cols
        return self.dense.new_empty(shape)

    def saved(self, wanted: Container[str]) -> Container[str]:
        return ("key",)

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        return {"dense": general_matmul(dy, self.key, self.operation ^ ADJOINT, self.cols, self.rows, self.is_left)}

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        yield general_matmul(*self._replace(dense=given["dense"].to(self.dense.dtype)))

    def stacked(self) -> "_Matmul":
        if self.is_left and self.dense.ndim == 2:  # The vectors are rows now.
            return _Matmul(self.dense, self.key, self.operation ^ TRANSPOSE, self.cols, self.rows, False)
        return self


general_matmul = define_product(
    "general_matmul(Tensor dense, Tensor key, int operation, SymInt rows, SymInt cols, bool is_left) -> Tensor",
    _Matmul,
    # The key is read on the host, so a replay would miss a change of matrix. A first use waits for the GPU too.
    torch.Tag.cudagraph_unsafe,
)


def multiply(matrix: SparseMatrix, dense: Tensor, *, is_left: bool) -> Tensor:
    return general_matmul(dense, as_tensor(matrix._entries.key), matrix._operation, *matrix.shape, is_left)
