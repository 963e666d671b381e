"""Prunes a model one block at a time, carrying the calibration activations along."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spmul._core.errors import ArgumentError
from spmul.models._placement import on_device
from spmul.models._pruning import solvers
from spmul.models._pruning.blocks import Batch, find_blocks, linear_layers, parameters_of, weight_of
from spmul.models._pruning.calls import Call
from spmul.models._pruning.experts import expert_of, matrices, observe_routed, unstacked
from spmul.models._pruning.feeds import make_feed
from spmul.models._pruning.inputs import Inputs, observe, padded
from spmul.models._pruning.refine import distance, refine
from spmul.models._pruning.resume import Journal

METHODS = ("refine", "sparsegpt", "wanda", "magnitude")
_SENSITIVITY_BATCHES = 4
_MOST_NAMED = 7  # In a warning. That is all of a dense block's layers, but a mixture may have hundreds.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to do to each layer."""

    method: str | None
    """None prunes nothing, which gives the benchmark its dense 4-bit model."""
    epochs: int = 0
    quantizes: bool = False

    @property
    def needs_inputs(self) -> bool:
        return self.method != "magnitude" or self.quantizes

    @property
    def needs_correlations(self) -> bool:
        return self.method in ("refine", "sparsegpt") or self.quantizes


def prune_blocks(
    model: Any,
    batches: Sequence[Batch],
    names: Collection[str],
    recipe: Recipe,
    device: torch.device,
    journal: Journal,
) -> Iterator[str]:
    """Changes the layers in `names` in place, and yields the name of each finished block."""
    # `feed` passes through the pruned blocks and `dense_feed` through the dense ones, so that each
    # block can also make up for the errors of those before it.
    blocks, feed = find_blocks(model), make_feed(model, batches, device)
    dense_feed = feed.fork() if recipe.epochs else None
    for prefix, block in blocks.items():
        layers = {n: m for n, m in linear_layers(block).items() if f"{prefix}.{n}" in names}
        calls, dense_calls = feed.calls(prefix), dense_feed.calls(prefix) if dense_feed else []
        with torch.no_grad(), on_device(block, device) as stored_types, unstacked(block):
            targets = [call.run(block) for call in dense_calls]
            del dense_calls
            if dense_feed:
                dense_feed.carry(targets)
            if layers and not journal.restore(prefix, layers):
                journal.rare_experts |= _prune_block(prefix, block, matrices(block, layers), calls, targets, recipe)
                _round(prefix, layers, stored_types)
                journal.record(prefix, layers, stored_types)
            feed.carry(call.run(block) for call in calls)
        yield prefix


def _prune_block(
    prefix: str,
    block: nn.Module,
    layers: Mapping[str, nn.Module],
    calls: Sequence[Call],
    targets: Sequence[Tensor],
    recipe: Recipe,
) -> dict[str, int]:
    """Gives the experts that got too few tokens, and how many they got."""
    inputs, rare = observe_routed(block, layers, calls, correlations=recipe.needs_correlations)
    if recipe.needs_inputs:
        _check_inputs(prefix, layers, inputs)
    for name, layer in layers.items():
        _prune_layer(layer, inputs.get(name), recipe.method)
    # Training would fit a rare expert to its few tokens.
    if targets and (trained := {name: seen for name, seen in inputs.items() if name not in rare}):
        refine(block, trained, list(zip(calls, targets, strict=True)), recipe.epochs)
    if recipe.quantizes:
        for name, layer in layers.items():
            _quantize_layer(layer, inputs.get(name))
    return {f"{prefix}.{expert_of(name)}": count for name, count in rare.items() if recipe.needs_inputs}


@torch.no_grad()
def most_sensitive(
    model: Any, batches: Sequence[Batch], sizes: Mapping[str, int], fraction: float, device: torch.device
) -> set[str]:
    """The layers that do most harm for their size when pruned alone, up to `fraction` of all the weights."""
    harm = {}
    feed = make_feed(model, batches[:: max(1, len(batches) // _SENSITIVITY_BATCHES)], device)
    for prefix, block in find_blocks(model).items():
        layers = {n: m for n, m in linear_layers(block).items() if f"{prefix}.{n}" in sizes}
        calls = feed.calls(prefix)
        with on_device(block, device), unstacked(block):
            examples = [(call, call.run(block)) for call in calls]
            inputs = observe(block, matrices(block, layers), calls, correlations=False)
            for name, layer in layers.items():
                if reached := {key: each for key, each in matrices(block, [name]).items() if key in inputs}:
                    weight = weight_of(layer)
                    dense = weight.clone()
                    for key, each in reached.items():
                        _prune_layer(each, inputs[key], "wanda")
                    harm[f"{prefix}.{name}"] = distance(block, examples) / weight.numel()
                    weight.copy_(dense)
        feed.carry(target for _, target in examples)

    chosen, room = set(), fraction * sum(sizes.values())
    for name in sorted(harm, key=lambda name: -harm[name]):
        if sizes[name] <= room:
            chosen.add(name)
            room -= sizes[name]
    return chosen


def _check_inputs(prefix: str, layers: Collection[str], inputs: Mapping[str, Inputs]) -> None:
    for name, seen in inputs.items():
        if not seen.rms().isfinite().all():
            raise ArgumentError(f"the inputs of {prefix}.{name} hold infinities or NaN; expected a working model")
    troubles = {
        "calibration never reached {}; pruned by magnitude": [name for name in layers if name not in inputs],
        "dead inputs in {}; damping stands in for them": [name for name, seen in inputs.items() if seen.has_dead],
        "singular Hessian in {}; using more damping": [name for name, seen in inputs.items() if seen.is_singular],
    }
    for message, names in troubles.items():
        if names:
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            warnings.warn(f"{prefix}: {message.format(', '.join(names[:_MOST_NAMED]) + more)}", stacklevel=2)


def _prune_layer(layer: nn.Module, seen: Inputs | None, method: str | None) -> None:
    if method is None:
        return
    weight = weight_of(layer)
    dense = padded(weight)
    if seen is None or method == "magnitude":
        pruned = solvers.magnitude(dense)
    elif method == "wanda":
        pruned = solvers.wanda(dense, seen)
    elif method == "sparsegpt":
        pruned = solvers.sparsegpt(dense, seen)
    else:
        bias = layer._parameters.get("bias")
        pruned = solvers.admm(dense, seen, has_bias=bias is not None)
        if bias is not None:
            bias.add_((dense - pruned) @ seen.mean())
    weight.copy_(pruned[:, : weight.shape[1]])


def _quantize_layer(layer: nn.Module, seen: Inputs | None) -> None:
    weight = weight_of(layer)
    if seen is None:  # Unrelated inputs make it plain rounding.
        seen = Inputs(weight.shape[1], weight.device, correlations=True)
        seen.add(torch.eye(weight.shape[1], device=weight.device))
    weight.copy_(solvers.quantize(padded(weight), seen)[:, : weight.shape[1]])


def _round(prefix: str, layers: Mapping[str, nn.Module], stored_types: Mapping[str, torch.dtype]) -> None:
    """Rounds to the types that will be saved, so that later blocks see what the user's model will compute."""
    for layer_name, layer in layers.items():
        for name, parameter in parameters_of(layer, layer_name).items():
            limit = torch.finfo(stored_types[name]).max
            parameter.copy_(parameter.clamp(-limit, limit).to(stored_types[name]))
            if parameter.isnan().any():
                raise ArgumentError(f"{prefix}.{name} holds NaN; expected a working model")
