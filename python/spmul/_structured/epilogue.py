"""What a product does to its sums `z`, and the derivatives of that, in PyTorch's operators.

A gated product has the gate in the first half of z's last axis.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from spmul._core.activation import Activation, activate, slope
from spmul._core.arrays.torch_library import LIBRARY
from spmul._core.errors import ArgumentError, DTypeError, require_broadcast


def result_width(rows: int, gated: bool) -> int:
    if gated and rows % 2:
        raise ArgumentError(f"the gated weight has {rows} rows; expected an even number, the gate's and as many more")
    return rows // 2 if gated else rows


def checked_operand(name: str, operand: Tensor, shape: Sequence[int]) -> Tensor:
    """Refuses what the kernels would, and widens fp8, in which PyTorch has no arithmetic."""
    require_broadcast(name, operand.shape, shape)
    if operand.is_complex():
        raise DTypeError(f"{name} has type {operand.dtype}; expected a real type")
    return operand.float() if operand.dtype.itemsize == 1 else operand


def _halves(z: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = z.tensor_split(2, -1)
    return gate, up


def _activated(z: Tensor, activation: Activation) -> Tensor:
    if (activation.threshold, activation.upper_bound, activation.scale) != (0, math.inf, 1):
        return activate(z.float(), activation, LIBRARY)  # type: ignore[no-any-return]
    # PyTorch's own take one pass, and save the least for the backward pass.
    if activation.name in ("gelu", "gelu_tanh"):
        return functional.gelu(z, approximate="none" if activation.name == "gelu" else "tanh")
    return functional.relu(z) if activation.name == "relu" else functional.silu(z)


def finish(z: Tensor, activation: Activation | None, gated: bool, residual: Tensor | None) -> Tensor:
    """activation(z) + residual, or activation(gate) * up + residual, in z's type."""
    result_width(z.shape[-1], gated)
    gate, up = _halves(z) if gated else (z, None)
    y = gate if activation is None else _activated(gate, activation)
    if up is not None:
        y = y * up
    if residual is not None:
        y = y + checked_operand("residual", residual, y.shape)
    return y.to(z.dtype).contiguous()


def slopes(z: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    """For each sum, the derivative of the one result that depends on it."""
    if not gated:
        return torch.ones_like(z) if activation is None else slope(z, activation, LIBRARY)
    gate, up = _halves(z)
    if activation is None:
        return torch.cat([up, gate], -1)
    return torch.cat([slope(gate, activation, LIBRARY) * up, activate(gate, activation, LIBRARY)], -1)


def sums_gradient(dy: Tensor, slopes: Tensor, gated: bool) -> Tensor:
    return (torch.cat([dy, dy], -1) if gated else dy) * slopes


def result_tangent(dz: Tensor, slopes: Tensor, gated: bool) -> Tensor:
    return torch.add(*_halves(dz * slopes)) if gated else dz * slopes
