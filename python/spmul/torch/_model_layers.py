"""Finds a model's linear layers and stacks of experts, tells which can be replaced, and replaces them."""

import importlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor, nn

from spmul.torch import _sources, _stacks
from spmul.torch._experts import SparseExperts
from spmul.torch._layer import SparseLinear
from spmul.torch._options import require_model

# What PEFT trains. A new adapter is all zeros, and so looks 2:4.
_ADAPTERS = frozenset({"lora_A", "lora_B", "lora_a", "lora_b", "modules_to_save", "original_module"})


def tensors_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))


def _identity(tensor: Tensor) -> object:
    """Equal for tied tensors, whether they are one object or two on the same memory."""
    has_memory = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr() != 0
    return (tensor.device, tensor.data_ptr()) if has_memory else id(tensor)


class Layers:
    """A model's linear layers by name. It holds none of them, so that each is freed as soon as it is replaced."""

    def __init__(self, model: nn.Module) -> None:
        require_model(model)
        self._model = model
        names_by_module: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            names_by_module[module].append(name)
        users: dict[object, list[str]] = defaultdict(list)
        for module, names in names_by_module.items():
            for attribute, tensor in tensors_of(module):
                users[_identity(tensor)].append(f"{names[0]}.{attribute}".lstrip("."))

        self.aliases: dict[str, list[str]] = {}
        """Every name of each layer, under its first."""
        self._ties: dict[str, list[str]] = {}
        self._routers = _stacks.routers(model)

        def add(names: list[str], layer: nn.Module, weight_name: str) -> None:
            self.aliases[names[0]] = names
            if (weight := layer._parameters.get("weight")) is not None:
                self._ties[names[0]] = [user for user in users[_identity(weight)] if user != weight_name]

        for module, names in names_by_module.items():
            if isinstance(module, SparseLinear) or _sources.is_dense_layer(module):
                add(names, module, f"{names[0]}.weight")
            for projection, stack in _stacks.dense_stacks(module).items():
                paths = [f"{name}.{projection}".lstrip(".") for name in names]
                add(paths, stack, paths[0])

    def __getitem__(self, name: str) -> nn.Module:
        return _stacks.layer_named(self._model, name)

    def obstacle(self, name: str) -> str | None:
        """Why the layer cannot be replaced, whatever its values."""
        if not name:
            return "it is the model itself, which cannot be swapped in place; use SparseLinear.from_dense"
        if not _ADAPTERS.isdisjoint(name.split(".")):
            return "it belongs to a LoRA adapter, which must stay dense to be trained"
        if name in self._routers:
            return "it routes tokens to experts, where a small error changes the choice"
        if isinstance(self[name], _stacks.DenseStack) and name.split(".")[-2:-1] in ([], ["base_layer"]):
            return "its experts are the model itself or have an adapter, so they cannot be swapped in place"
        if ties := self._ties.get(name):
            return f"its weight is tied to {ties[0]}"
        if any(isinstance(self[alias.rpartition(".")[0]], nn.MultiheadAttention) for alias in self.aliases[name]):
            return "its owner, a MultiheadAttention, reads the weight directly"
        return None if isinstance(layer := self[name], SparseLinear) else _sources.obstacle(layer)

    def replace(self, name: str, new: nn.Module) -> None:
        if "transformers.modeling_utils" in sys.modules and "spmul.models" not in sys.modules:
            # Without this import, save_pretrained would write a folder that opens with random weights.
            with suppress(ImportError):
                importlib.import_module("spmul.models")
        old = self[name]
        if not isinstance(old, _stacks.DenseStack):
            new._parameters["bias"] = old._parameters.get("bias")  # It may be tied, or known to an optimiser.
            self._swap(self.aliases[name], old, new)
            return
        experts = old.experts if isinstance(old.experts, SparseExperts) else SparseExperts(old.experts)
        self._swap([alias.rpartition(".")[0] for alias in self.aliases[name]], old.experts, experts)
        experts._replace(old.projection, new)

    def _swap(self, aliases: list[str], old: nn.Module, new: nn.Module) -> None:
        for attribute, value in vars(old).items():
            if "hook" in attribute or not hasattr(new, attribute):
                vars(new)[attribute] = value
        for alias in aliases:
            self._model.set_submodule(alias, new)
