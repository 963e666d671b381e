"""What a product does to its sums `z`, and the derivatives of that, in PyTorch's operators.

A gated product has the gate in the first half of z's last axis.
"""

import torch
from torch import Tensor

from spmul._core.activation import Activation, activate, slope
from spmul._core.arrays.torch_library import LIBRARY
from spmul._core.errors import ArgumentError


def result_width(rows: int, gated: bool) -> int:
    if gated and rows % 2:
        raise ArgumentError(f"the gated weight has {rows} rows; expected an even number, the gate's and as many more")
    return rows // 2 if gated else rows


def _halves(z: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = z.tensor_split(2, -1)
    return gate, up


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
