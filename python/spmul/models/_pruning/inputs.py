"""What a layer's inputs were like during calibration."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

_BANDS = 8
_NARROWEST_BAND = 128
# An input repeats the earlier ones if they explain all but this much of it.
_UNEXPLAINED = 0.01
_SINGULAR_SHARE = 0.25


def padded(matrix: Tensor) -> Tensor:
    """Completes a short last group of columns with zeros."""
    missing = -matrix.shape[-1] % 4
    return functional.pad(matrix, (0, missing)) if missing else matrix


class Inputs:
    """The first two moments of a layer's inputs, gathered one batch at a time and padded to whole groups."""

    def __init__(self, width: int, device: torch.device, *, correlations: bool) -> None:
        self.width = width
        self.count = 0
        self._sum = padded(torch.zeros(width, device=device))
        self._squares = torch.zeros_like(self._sum)
        side = len(self._sum) if correlations else 0
        self._upper = torch.zeros(side, side, device=device)

    def add(self, rows: Tensor) -> None:
        """Takes in `[tokens, width]` inputs."""
        rows = padded(rows.float())
        self.count += len(rows)
        self._sum += rows.sum(0)
        self._squares += rows.square().sum(0)
        # The product is symmetric, so each band of it starts at the diagonal.
        band = max(_NARROWEST_BAND, len(self._upper) // _BANDS)
        for start in range(0, len(self._upper), band):
            stop = start + band
            self._upper[start:stop, start:].addmm_(rows[:, start:stop].T, rows[:, start:])

    def mean(self) -> Tensor:
        return self._sum / self.count

    def rms(self) -> Tensor:
        return (self._squares / self.count).sqrt()

    def hessian(self) -> Tensor:
        """The mean of `x x^T`, which is the Hessian of the layer's squared error."""
        return (self._upper.triu() + self._upper.triu(1).T) / self.count

    @property
    def has_dead(self) -> bool:
        """Whether some input was always zero."""
        return not self._squares[: self.width].all()

    @functools.cached_property
    def is_singular(self) -> bool:
        """Whether many inputs merely repeat others. A few always do, behind a layer norm."""
        if self.count < self.width:
            return True
        if not len(self._upper):
            return False
        rms = self.rms().clamp(min=1e-15)
        correlation = (self.hessian() / rms / rms[:, None])[: self.width, : self.width]
        correlation.diagonal().add_(_UNEXPLAINED / 10)
        factor, failed = torch.linalg.cholesky_ex(correlation)
        return bool(failed or (factor.diagonal().square() < _UNEXPLAINED).float().mean() > _SINGULAR_SHARE)
