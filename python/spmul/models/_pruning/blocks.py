"""Finds a transformer's blocks and their linear layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from spmul._core.errors import ArgumentError
from spmul.models._source import is_language_model
from spmul.torch._sources import is_dense_layer, is_transposed
from spmul.torch._stacks import DenseStack, dense_stacks

Batch = Mapping[str, Tensor]


def linear_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The dense linear layers and stacks of experts inside `module`, by name."""
    layers: dict[str, nn.Module] = {}
    for name, inner in module.named_modules():
        layers |= {name: inner} if is_dense_layer(inner) else {f"{name}.{k}": v for k, v in dense_stacks(inner).items()}
    return layers


def parameters_of(layer: nn.Module, name: str) -> dict[str, nn.Parameter]:
    """The weight and bias of the layer called `name`, under the names that they have in the model."""
    if not isinstance(layer, DenseStack):
        return dict(layer.named_parameters(name))
    found = {name + end: getattr(layer.experts, layer.projection + end, None) for end in ("", "_bias")}
    return {key: parameter for key, parameter in found.items() if parameter is not None}


def as_out_in(layer: nn.Module, weight: Tensor) -> Tensor:
    """Views a tensor shaped like the layer's weight as `[out, in]`, or the other way round."""
    return weight.mT if is_transposed(layer) else weight


def weight_of(layer: Any) -> Tensor:
    """The layer's weight as an `[..., out, in]` view."""
    return as_out_in(layer, layer.weight.detach())


def stacks(model: nn.Module) -> dict[str, int]:
    """The outermost lists of modules that hold linear layers, and how many weights those have."""
    found: dict[str, int] = {}
    for name, module in model.named_modules():
        is_outermost = isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{outer}." for outer in found))
        if is_outermost and (size := sum(weight_of(layer).numel() for layer in linear_layers(module).values())):
            found[name] = size
    return found


def find_blocks(model: Any) -> dict[str, nn.Module]:
    """The members of the stack that holds the most linear weights, by name.

    A language model's own stack comes before those that read images or sound, which text never reaches.
    """
    if not (sizes := stacks(model)):
        raise ArgumentError(f"{type(model).__name__} has no list of blocks with linear layers")
    text_config = model.config.get_text_config() if is_language_model(model) else None
    parts = [f"{name}." for name, module in model.named_modules() if vars(module).get("config", ()) is text_config]
    name = max(sizes, key=lambda name: ("." in parts or name.startswith(tuple(parts)), sizes[name]))
    return {f"{name}.{index}": block for index, block in enumerate(model.get_submodule(name))}


def fast_product_type(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it several times faster than fp32, and fp32 elsewhere."""
    if device.type == "cuda":
        is_fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_fast else torch.float32
