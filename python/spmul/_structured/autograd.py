"""Gradients for `linear` and `matmul`, when a dense operand requires one.

The forward pass is the usual kernel. The backward pass expands the weight and lets PyTorch differentiate the dense
formula, which is right but not fast: spmul.torch has the layer for training.
"""

from collections.abc import Callable
from typing import Any

import torch

from spmul._core.arrays import find_library
from spmul._core.errors import GradientError
from spmul._structured.settings import Activation
from spmul._structured.weight import Sparse24

Formula = Callable[..., torch.Tensor]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Formula, formula: Formula, *operands: Any) -> torch.Tensor:
        ctx.formula, ctx.operands = formula, [None if torch.is_tensor(each) else each for each in operands]
        ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in operands))
        return run(*operands)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        operands = [
            other if tensor is None else tensor.detach().float().requires_grad_(is_needed)
            for tensor, other, is_needed in zip(ctx.saved_tensors, ctx.operands, needs, strict=True)
        ]
        with torch.enable_grad():
            result = ctx.formula(*operands)
        wanted = [operand for operand, is_needed in zip(operands, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(result, wanted, gradient.float(), materialize_grads=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needs)


def _activate(z: torch.Tensor, activation: str | Activation | None) -> torch.Tensor:
    if activation is None:
        return z
    given = activation if isinstance(activation, Activation) else Activation(activation)
    if given.name == "relu":
        y = torch.where(z <= given.threshold, 0, z.clamp(max=given.upper_bound))
    elif given.name == "silu":
        y = torch.nn.functional.silu(z)
    else:
        y = torch.nn.functional.gelu(z, approximate="tanh" if given.name == "gelu_tanh" else "none")
    return given.scale * y


def _by_row(scale: Any, z: torch.Tensor) -> Any:
    """A scale with one value for each row of `z` becomes a column."""
    is_vector = torch.is_tensor(scale) and z.ndim > 1 and (scale.ndim == 1 or scale.shape == z.shape[:-1])
    return scale.unsqueeze(-1) if is_vector else scale


def _dense(w: Sparse24, beside: torch.Tensor) -> torch.Tensor:
    dense: torch.Tensor = w.to(beside.device, framework="torch").to_dense()
    return dense.float()


def _track(run: Formula, formula: Formula, operands: tuple[Any, ...], out: Any) -> torch.Tensor:
    if out is not None:
        raise GradientError("an operand requires a gradient, which a call with out cannot give; use torch.no_grad()")
    if any(find_library(each) and not torch.is_tensor(each) for each in operands):
        raise GradientError("an operand requires a gradient, but another is not a tensor; use torch.no_grad()")
    result: torch.Tensor = _Recomputed.apply(run, formula, *operands)
    if not result.requires_grad:
        raise GradientError(f"an operand requires a gradient, which a result of {result.dtype} cannot carry")
    return result


def linear(run: Formula, w: Sparse24, activation: str | Activation | None, out: Any, *operands: Any) -> torch.Tensor:
    """run(x, bias, weight_scale, input_scale), with gradients."""

    def formula(x: torch.Tensor, bias: Any, weight_scale: Any, input_scale: Any) -> torch.Tensor:
        dense = _dense(w, x)
        if torch.is_tensor(weight_scale) and weight_scale.ndim > 0:
            if weight_scale.ndim < dense.ndim:
                weight_scale = weight_scale.unsqueeze(-1)
            elif weight_scale.shape[-1] != 1:
                weight_scale = weight_scale.mT
        z = x @ (dense if weight_scale is None else dense * weight_scale).mT
        z = z if input_scale is None else z * _by_row(input_scale, z)
        return _activate(z if bias is None else z + bias, activation)

    return _track(run, formula, operands, out)


def matmul(run: Formula, w: Sparse24, activation: str | Activation | None, out: Any, *operands: Any) -> torch.Tensor:
    """run(dense, alpha, beta, c, bias), with gradients. A transposed weight stands on the right."""

    def formula(x: torch.Tensor, alpha: Any, beta: Any, c: Any, bias: Any) -> torch.Tensor:
        z = x @ _dense(w, x) if w._is_transposed else _dense(w, x) @ x
        z = z if alpha is None else z * _by_row(alpha, z)
        if c is not None and (torch.is_tensor(beta) or beta != 0):
            z = z + (c if beta is None else c * _by_row(beta, z))
        return _activate(z if bias is None else z + bias, activation)

    return _track(run, formula, operands, out)
