"""Chooses the layers to prune, and refuses a model that cannot be pruned before any work is done."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from spmul._core.errors import ArgumentError
from spmul.models._placement import on_device, shallow_copy
from spmul.models._pruning.blocks import Batch, find_blocks, linear_layers, stacks, weight_of
from spmul.models._pruning.calls import refusing
from spmul.models._pruning.experts import unstacked
from spmul.models._pruning.feeds import probe, survey
from spmul.torch._model_layers import Layers
from spmul.torch._stacks import routers

_log = logging.getLogger(__name__)


def block_layers(model: Any) -> dict[str, nn.Module]:
    """The linear layers of the blocks, by name, but for the routers of experts."""
    if "decoder_input_ids" in inspect.signature(model.forward).parameters and model.config.is_encoder_decoder:
        raise ArgumentError(
            f"{type(model).__name__} has an encoder and a decoder; expected one stack of blocks "
            "(spmul.torch.sparsify prunes any model by magnitude)"
        )
    blocks = find_blocks(model)
    layers = {f"{prefix}.{n}": m for prefix, block in blocks.items() for n, m in linear_layers(block).items()}
    for name in routers(model):
        layers.pop(name, None)
    reached = sum(weight_of(layer).numel() for layer in layers.values())
    share = reached / sum(parameter.numel() for block in blocks.values() for parameter in block.parameters())
    if share < 0.5:  # As in a mixture of experts that does not use transformers' experts interface.
        warnings.warn(
            f"only {share:.0%} of the blocks' weights are in linear layers; the rest stay dense", stacklevel=3
        )
    stack = next(iter(blocks)).rpartition(".")[0]
    if others := [name for name in stacks(model) if name != stack]:
        _log.warning(f"The blocks are {stack}. These stay dense: {', '.join(others)}.")
    return layers


def choose_layers(model: Any, names: Collection[str], skip: str | Iterable[str]) -> list[str]:
    """The layers that `skip` does not name, and that a `SparseLinear` can replace."""
    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*") or fnmatchcase(name, pattern)}
        if not matches:
            raise ArgumentError(f"skip names {pattern!r}; expected part of a name such as {next(iter(names))!r}")
        skipped |= matches
    layers = Layers(model)
    obstacles = {name: layers.obstacle(name) for name in names if name not in skipped and name in layers.aliases}
    if not (chosen := [name for name, obstacle in obstacles.items() if not obstacle]):
        reason = next((f"{name} cannot be packed, as {why}" for name, why in obstacles.items()), "each is skipped")
        raise ArgumentError(f"no layer is left to prune: {reason}")
    for name, obstacle in obstacles.items():
        if obstacle:
            warnings.warn(f"{name} stays dense: {obstacle}", stacklevel=3)
    return chosen


def check_weights(model: Any) -> None:
    for prefix, block in find_blocks(model).items():
        for name, parameter in block.named_parameters(prefix):
            if parameter.isnan().any():
                raise ArgumentError(f"{name} holds NaN; expected a working model")


def check_blocks(model: Any, batch: Batch, device: torch.device, *, trains: bool) -> None:
    """Runs one block of each kind on a few tokens, as pruning will."""
    model, visits = shallow_copy(model), survey(model, probe(batch))
    kinds = {tuple(map(type, model.get_submodule(visit.name).modules())): visit for visit in visits}
    for visit in kinds.values():
        block = model.get_submodule(visit.name)
        with on_device(block, device), unstacked(block):
            with refusing(f"{visit.name} cannot run apart from its model"), torch.no_grad():
                visit.call.run(block)
            weights = {
                f"{name}.weight": layer._parameters.get("weight") for name, layer in linear_layers(block).items()
            }
            trained = {name: each.detach().requires_grad_() for name, each in weights.items() if each is not None}
            if trains and trained:
                with refusing(f"{visit.name} cannot be trained", "give 0 epochs"), torch.enable_grad():
                    visit.call.run(block, trained).sum().backward()
