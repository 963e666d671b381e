"""Products of a SparseMatrix that PyTorch differentiates or traces, as calls of the operators."""

import math

import torch
from torch import Tensor

from spmul._core.arrays.torch_library import as_tensor
from spmul._general.entries import AS_IS
from spmul._general.extrema import general_extremum
from spmul._general.matrix import SparseMatrix
from spmul._general.operators import Factor, general_matmul, general_sddmm, general_sparse_sddmm, values_of


def _key(matrix: SparseMatrix) -> Tensor:
    return as_tensor(matrix._entries.key)


def _values(matrix: SparseMatrix) -> Tensor:
    return values_of(matrix._shared[0], matrix._operation)


def multiply(matrix: SparseMatrix, dense: Tensor, *, is_left: bool) -> Tensor:
    _, values, base, is_stored = matrix._shared[0]
    is_constant = is_stored and not (matrix.requires_grad and torch.is_grad_enabled())
    given = None if is_constant else as_tensor(values).to(dense.dtype)
    return general_matmul(dense, given, _key(matrix), base, matrix._operation, *matrix.shape, matrix.nnz, is_left)


def sample(pattern: SparseMatrix, a: Tensor | SparseMatrix, b: Tensor | SparseMatrix, dtype: torch.dtype) -> Tensor:
    """The values of `sddmm`."""

    def factor(matrix: SparseMatrix) -> Factor:
        if matrix._lent is None:
            return Factor(_values(matrix).to(dtype), _key(matrix), matrix._pattern, AS_IS)
        return Factor(as_tensor(matrix._lent).to(dtype), _key(matrix), matrix._shared[0].base, matrix._operation)

    place = _key(pattern), pattern._pattern, pattern.nnz
    if isinstance(a, SparseMatrix) and isinstance(b, SparseMatrix):
        return general_sparse_sddmm(*factor(a), *factor(b), *place)
    return general_sddmm(a.to(dtype), b.to(dtype).T, *place)


def reduce(matrix: SparseMatrix, dense: Tensor, semiring: int, *, is_left: bool) -> Tensor:
    """The product in a semiring other than plus_times."""
    matrix, axis = (matrix, -2 if dense.ndim > 1 else -1) if is_left else (matrix.T, -1)
    moved = dense.movedim(axis, 0)
    flat = moved.reshape(moved.shape[0], math.prod(moved.shape[1:]))
    values, rows = _values(matrix).to(dense.dtype), matrix.shape[0]
    y = general_extremum(flat, values, _key(matrix), matrix._pattern, rows, semiring)
    return y.reshape((rows, *moved.shape[1:])).movedim(0, axis)
