"""The gradient of a general product's dense factor, which is another such product."""

import copy
from collections.abc import Callable
from typing import Any

import torch


class Differentiable(torch.autograd.Function):
    """a @ b, as `product` computes it. One factor is a SparseMatrix, and the other a tensor."""

    @staticmethod
    def forward(ctx: Any, product: Callable[[], torch.Tensor], a: Any, b: Any) -> torch.Tensor:
        ctx.is_dense_left = torch.is_tensor(a)
        dense, sparse = (a, b) if ctx.is_dense_left else (b, a)
        # The copy shares the entries, but is unaffected if a later product replaces the matrix's contents.
        ctx.adjoint, ctx.is_complex = copy.copy(sparse).H, dense.is_complex()
        return product().detach()  # Autograd forbids writing to a view that a Function returned.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        found = gradient @ ctx.adjoint if ctx.is_dense_left else ctx.adjoint @ gradient
        found = found if ctx.is_complex else found.real
        return (None, found, None) if ctx.is_dense_left else (None, None, found)
