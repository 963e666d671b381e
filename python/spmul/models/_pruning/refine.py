"""Trains a pruned block, with its masks fixed, to give the dense model's hidden states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from spmul.models._pruning.blocks import as_out_in, weight_of
from spmul.models._pruning.calls import Call
from spmul.models._pruning.inputs import Inputs

Example = tuple[Call, Tensor]
"""A call of a block, and its target."""

# Adam's first step moves a weight's contribution by this fraction of a typical weight's.
_LEARNING_RATE = 0.02
_WARM_UP_STEPS = 4


def _loss(block: nn.Module, example: Example, weights: dict[str, Tensor] | None = None) -> Tensor:
    """Each token's squared error over its target's square: the next norm makes all tokens count alike."""
    call, target = example
    error = call.run(block, weights) - target
    return (error.square().sum(-1) / (target.square().sum(-1) + 1e-20)).mean()


def distance(block: nn.Module, examples: Sequence[Example]) -> float:
    """How far the block's outputs are from their targets."""
    return float(sum(_loss(block, example) for example in examples))


def refine(block: nn.Module, inputs: Mapping[str, Inputs], examples: Sequence[Example], epochs: int) -> None:
    """Adjusts the layers named in `inputs`. If the gradients overflow, it leaves them as they are."""
    units = _step_units(block, inputs)
    start = {name: block.get_parameter(name).detach() for name in units}
    moves = {name: torch.zeros_like(value, requires_grad=True) for name, value in start.items()}

    def moved() -> dict[str, Tensor]:
        return {name: torch.addcmul(start[name], units[name], moves[name]) for name in units}

    steps = epochs * len(examples)
    optimizer = torch.optim.Adam(moves.values(), betas=(0.8, 0.95), eps=1e-15, fused=True)
    shuffle = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(examples), generator=shuffle) for _ in range(epochs)])
    for step, index in enumerate(order.tolist()):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / steps)
        with torch.enable_grad():
            _loss(block, examples[index], moved()).backward()
        optimizer.step()
        optimizer.zero_grad()
    if all(move.isfinite().all() for move in moves.values()):
        for name, value in moved().items():
            start[name].copy_(value)


def _step_units(block: nn.Module, inputs: Mapping[str, Inputs]) -> dict[str, Tensor]:
    """How far a unit step moves each parameter: not at all if pruned, less if its input is large."""
    units = {}
    for name, seen in inputs.items():
        layer = block.get_submodule(name)
        weight = weight_of(layer)
        rms = seen.rms()[: seen.width]
        rms = rms.clamp(min=float(rms.median()) + 1e-3 * float(rms.mean()) + 1e-12)
        contribution = (weight * rms).abs().mean() * 2
        units[f"{name}.weight"] = as_out_in(layer, (weight != 0) * contribution / rms).contiguous()
        if layer.bias is not None:
            units[f"{name}.bias"] = contribution
    return units
