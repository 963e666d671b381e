"""Trains a pruned block, with its masks fixed, to give the dense model's hidden states."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from spmul.models._blocks import Call, as_out_in, weight_of
from spmul.models._inputs import Inputs

Example = tuple[Call, Tensor, Tensor]
"""A call of a block, its input and its target."""

# Adam's first step moves a weight's contribution by this fraction of a typical weight's.
_LEARNING_RATE = 0.02
_WARM_UP_STEPS = 4
_CHANNEL = 0.0


def _channel_weights(examples: Sequence[Example]) -> Tensor:
    """A few channels are hundreds of times larger than the rest, and would otherwise be all that counts."""
    rows = max((target for *_, target in examples), key=torch.numel).flatten(0, -2)
    variance = nn.functional.normalize(rows, dim=-1).var(0, correction=0)
    return (variance + 0.1 * variance.median() + 1e-12) ** -_CHANNEL


def _loss(output: Tensor, target: Tensor, channels: Tensor) -> Tensor:
    """Each token's squared error over its target's square: the next norm makes all tokens count alike."""
    return (((output - target).square() @ channels) / (target.square() @ channels + 1e-20)).mean()


def distance(block: nn.Module, examples: Sequence[Example]) -> float:
    """How far the block's outputs are from their targets."""
    channels = _channel_weights(examples)
    return sum(float(_loss(call.run(block, hidden), target, channels)) for call, hidden, target in examples)


def refine(block: nn.Module, inputs: Mapping[str, Inputs], examples: Sequence[Example], epochs: int) -> None:
    """Adjusts the layers named in `inputs`. If the gradients overflow, it leaves them as they are."""
    units = _step_units(block, inputs)
    start = {name: block.get_parameter(name).detach() for name in units}
    moves = {name: torch.zeros_like(value, requires_grad=True) for name, value in start.items()}
    channels = _channel_weights(examples)

    def moved() -> dict[str, Tensor]:
        return {name: torch.addcmul(start[name], units[name], moves[name]) for name in units}

    steps = epochs * len(examples)
    optimizer = torch.optim.Adam(moves.values(), betas=(0.8, 0.95), eps=1e-15, fused=True)
    shuffle = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(examples), generator=shuffle) for _ in range(epochs)])
    for step, index in enumerate(order.tolist()):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / steps)
        call, hidden, target = examples[index]
        with torch.enable_grad():
            _loss(call.run(block, hidden, moved()), target, channels).backward()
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
