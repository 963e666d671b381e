"""Ways to make one layer 2:4, and 4-bit. Weights are fp32 `[out, in]`, and `in` is a multiple of four."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from spmul.models._pruning.blocks import fast_product_type
from spmul.models._pruning.inputs import Inputs

QUANTIZATION_GROUP = 128

# Added to the Hessian's diagonal, as a fraction of the diagonal's mean.
_DAMPING = 0.01
_SINGULAR_DAMPING = 0.1
_DAMPING_TRIES = 8
# Errors are passed on one panel of columns at a time, as a matrix product. A panel has one scale for each row.
_PANEL = QUANTIZATION_GROUP
_TOP_LEVEL = 7
# A level takes 3 of bf16's 8 significant bits. A scale that keeps to the other 5 makes every weight exact.
_SCALE_BITS = 5
# Below this, such a scale is no longer exact in fp16.
_SMALLEST_SCALE = 2.0**-20
# ADMM's penalty rises in stages. While it is low the mask moves freely; at the end it
# pins the weights to the mask.
_FIRST_PENALTY = 0.2
_PENALTY_GROWTH = 1.7
_PENALTIES = 4
_STEPS_PER_PENALTY = 8


def _best_two_of_four(score: Tensor) -> Tensor:
    """Marks the two highest scores in each group of four rows. A tie keeps the lower index."""
    a, b, c, d = score.unflatten(0, (-1, 4)).unbind(1)
    ab, ac, ad, bc, bd, cd = a >= b, a >= c, a >= d, b >= c, b >= d, c >= d

    def most(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        return (x & y) | (z & (x | y))

    kept = most(ab, ac, ad), most(~ab, bc, bd), most(~ac, ~bc, cd), most(~ad, ~bd, ~cd)
    return torch.stack(kept, dim=1).flatten(0, 1)


def _columns(weight: Tensor) -> Tensor:
    """An `[in, out]` copy, in which the members of a group are whole contiguous rows."""
    return weight.T.clone(memory_format=torch.contiguous_format)


def magnitude(weight: Tensor) -> Tensor:
    """Keeps the largest weights."""
    return weight * _best_two_of_four(_columns(weight).abs()).T


def wanda(weight: Tensor, inputs: Inputs) -> Tensor:
    """Keeps the largest products of weight and input norm (Sun et al., 2023)."""
    return weight * _best_two_of_four(_columns(weight * inputs.rms()).abs()).T


class _Panel:
    """Neighbouring columns of a weight, which are fixed in order while the later ones make up for it."""

    def __init__(self, columns: Tensor, factor: Tensor) -> None:
        self.columns = columns
        self.factor = factor
        self.errors = torch.empty_like(columns)

    def fix(self, index: int, values: Tensor) -> None:
        self.errors[index] = (self.columns[index] - values) / self.factor[index, index]
        self.columns[index] = values
        self.columns[index + 1 :].addr_(self.factor[index, index + 1 :], self.errors[index], alpha=-1)


def _panels(columns: Tensor, inputs: Inputs) -> Iterator[_Panel]:
    """The caller fixes every column of a panel before it takes the next."""
    hessian = inputs.hessian()
    factor = _inverse_factor(hessian, _damping(inputs) * float(hessian.diagonal().mean()))
    for start in range(0, len(columns), _PANEL):
        stop = start + _PANEL
        panel = _Panel(columns[start:stop], factor[start:stop, start:stop])
        yield panel
        columns[stop:].addmm_(factor[start:stop, stop:].T, panel.errors, alpha=-1)


def sparsegpt(weight: Tensor, inputs: Inputs) -> Tensor:
    """Prunes from left to right while later columns make up for it (Frantar and Alistarh, 2023)."""
    columns = _columns(weight)
    for panel in _panels(columns, inputs):
        for first in range(0, len(panel.columns), 4):
            group = slice(first, first + 4)
            kept = _best_two_of_four((panel.columns[group] / panel.factor.diagonal()[group, None]).abs())
            for index, keep in enumerate(kept, first):
                panel.fix(index, panel.columns[index] * keep)
    return columns.T


def quantize(weight: Tensor, inputs: Inputs) -> Tensor:
    """Rounds to levels -7 to 7 in the same sweep. Zeros stay zero.

    Each group's largest weight is held at the top level, so rounding the result afresh changes nothing.
    """
    columns = _columns(weight)
    for panel, kept in zip(_panels(columns, inputs), (columns != 0).split(_PANEL), strict=True):
        largest, anchor = (panel.columns * kept).abs().max(0)
        scale = _shortened(largest / _TOP_LEVEL)
        is_used = scale >= _SMALLEST_SCALE
        scale.clamp_(min=_SMALLEST_SCALE)
        for index, keep in enumerate(kept & is_used):
            levels = (panel.columns[index] / scale).round().clamp(-_TOP_LEVEL, _TOP_LEVEL)
            levels = torch.where(anchor == index, torch.full_like(levels, _TOP_LEVEL).copysign(levels), levels)
            panel.fix(index, levels * scale * keep)
    return columns.T


def _shortened(scale: Tensor) -> Tensor:
    """Rounds positive fp32 values, which have 24 significant bits, to `_SCALE_BITS`."""
    unit = 1 << (24 - _SCALE_BITS)
    return ((scale.view(torch.int32) + unit // 2) & -unit).view(torch.float32)


def admm(weight: Tensor, inputs: Inputs, *, has_bias: bool) -> Tensor:
    """Alternates between the least-squares weights and their nearest 2:4 matrix.

    With a bias only the inputs' variation counts: the caller moves the mean error into the bias.
    """
    hessian = inputs.hessian()
    if has_bias:
        hessian -= torch.outer(inputs.mean(), inputs.mean())
    # In units of each input's spread, magnitude measures importance and one penalty suits all.
    variance = hessian.diagonal().clamp(min=0)
    spread = (variance + 1e-4 * variance.median() + 1e-5 * inputs.rms().square() + 1e-20).sqrt()
    hessian = hessian / spread / spread[:, None]
    hessian.diagonal().add_(_damping(inputs))
    dense = _columns(weight * spread)
    sparse, dual = dense * _best_two_of_four(dense.abs()), torch.zeros_like(dense)
    product_type = fast_product_type(weight.device)
    for stage in range(_PENALTIES):
        penalty = _FIRST_PENALTY * _PENALTY_GROWTH**stage
        # Its eigenvalues lie between 0 and 1, so 16 bits do for it however bad the Hessian is.
        pull = penalty * torch.cholesky_inverse(_cholesky(hessian, penalty))
        pull = pull.to(product_type)
        for _ in range(_STEPS_PER_PENALTY):
            proposal = dense + dual
            proposal += pull @ (sparse - proposal).to(product_type)
            sparse = proposal * _best_two_of_four(proposal.abs())
            dual = proposal - sparse
        dual /= _PENALTY_GROWTH
    return sparse.T / spread


def _damping(inputs: Inputs) -> float:
    return _SINGULAR_DAMPING if inputs.is_singular else _DAMPING


def _cholesky(hessian: Tensor, damping: float) -> Tensor:
    """The lower factor of `hessian + damping I`, with more damping if it takes that."""
    for power in range(_DAMPING_TRIES):
        damped = hessian.clone()
        damped.diagonal().add_(max(damping, 1e-12) * 10**power)
        factor: Tensor
        factor, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return factor
    return torch.eye(len(hessian), device=hessian.device)  # The limit of ever more damping.


def _inverse_factor(hessian: Tensor, damping: float) -> Tensor:
    """The upper triangular U for which `U^T U` is the damped Hessian's inverse."""
    # Factoring in reverse order gives H = R R^T with R upper triangular, and U is R's inverse.
    # Unlike a factorisation of the computed inverse, this cannot fail a second time.
    upper = _cholesky(hessian.flip(0, 1), damping).flip(0, 1)
    identity = torch.eye(len(upper), device=upper.device)
    inverse: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return inverse.contiguous()
