"""What a layer's inputs were like during calibration."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from spmul.models._pruning.calls import Call

# Eight bands of the upper triangle take 56% of the whole product's work. Narrower ones would run inefficiently.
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

    def __add__(self, other: Inputs) -> Inputs:
        both = Inputs(self.width, self._sum.device, correlations=False)
        both.count, both._sum = self.count + other.count, self._sum + other._sum
        both._squares, both._upper = self._squares + other._squares, self._upper + other._upper
        return both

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


def observe(
    block: nn.Module, layers: Mapping[str, nn.Module], calls: Iterable[Call], *, correlations: bool
) -> dict[str, Inputs]:
    """Runs the block and gathers each layer's inputs. A layer that never runs is left out."""
    # Layers that read one tensor, as query, key and value do, share one record of it.
    records: dict[tuple[str, ...], Inputs] = {}
    fed: dict[tuple[Tensor, int], tuple[Tensor, list[str]]] = {}

    def note(name: str, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        rows = (*args, *kwargs.values())[0]
        if not rows.numel():  # An expert that no token chose.
            return
        if (key := (rows, rows._version)) not in fed:  # The block may yet change the tensor in place.
            fed[key] = rows.to(torch.float32, copy=True).reshape(-1, rows.shape[-1]), []
        fed[key][1].append(name)

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True))
        for call in calls:
            call.run(block)
            for rows, names in fed.values():
                if (readers := tuple(names)) not in records:
                    records[readers] = Inputs(rows.shape[1], rows.device, correlations=correlations)
                records[readers].add(rows)
            fed.clear()
    inputs: dict[str, Inputs] = {}
    for readers, seen in records.items():
        for name in readers:
            inputs[name] = inputs[name] + seen if name in inputs else seen
    return inputs
