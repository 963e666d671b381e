"""The pruned model: as dense layers to train, and back in the form that it came in."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spmul._core.errors import ArgumentError
from spmul.models._load import read_model
from spmul.models._pruning.blocks import find_blocks, weight_of
from spmul.models._pruning.solvers import QUANTIZATION_GROUP
from spmul.models._recovery.rounding import EightBitLinear, Form, TrainedStack
from spmul.models._source import is_language_model
from spmul.torch import SparseLinear
from spmul.torch._model_layers import Layers
from spmul.torch._options import Options
from spmul.torch._stacked_layer import sparse_like
from spmul.torch._stacks import layer_named

_CPU = torch.device("cpu")


class Student:
    """The blocks' layers and vectors are trained, and an encoder's word embeddings. Heads and routers stay."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._folder = folder
        stored = read_model(folder, _CPU, None, pack=True)
        self._packed = {
            name: Form(stored.dtype, True, layer.quantized, layer.bits, layer.group_size)
            for name, layer in stored.named_modules()
            if isinstance(layer, SparseLinear)
        }
        types, self._dtype = {name: value.dtype for name, value in stored.named_parameters()}, stored.dtype
        del stored
        self.model = read_model(folder, device, dtype, pack=False).requires_grad_(False)
        if self.model.config.is_encoder_decoder:
            raise ArgumentError(f"{type(self.model).__name__} has an encoder and a decoder; expected only one of them")
        inside, layers = tuple(f"{name}." for name in find_blocks(self.model)), Layers(self.model)
        self.forms: dict[str, Form] = {}
        """Of each parameter that is trained."""
        for name in layers.aliases:
            if name.startswith(inside) and not layers.obstacle(name):
                form = self.forms[f"{name}.weight"] = self._packed.get(name, Form(self._dtype))
                layers.replace(name, _trainable(layers[name], form))
        self.pruned = [name for name, form in self.forms.items() if form.is_pruned]
        if not self.pruned:
            raise ArgumentError(f"{folder} has no 2:4 layer; expected a pruned model, as `spmul prune` writes")
        self._keep_four_bit_levels()
        for name, parameter in self.model.named_parameters():
            if name.startswith(inside) and parameter.ndim == 1:
                self.forms[name] = Form(types.get(name, self._dtype))
                parameter.requires_grad_()
        # An encoder's output is near a sum over its words, so each word's row can make up for its own error.
        if not is_language_model(self.model) and (table := _own_embedding(self.model)):
            self.forms[table] = Form(types.get(table, self._dtype), is_table=True)
            self.model.get_parameter(table).requires_grad_()

    def _keep_four_bit_levels(self) -> None:
        """A dense folder of 4-bit weights says so by its values alone."""
        form = Form(self._dtype, True, bits=4, group_size=QUANTIZATION_GROUP)
        rows = (self.model.get_parameter(name).detach().flatten(0, -2)[:16] for name in self.pruned)
        is_plain = all(
            self.forms[name] == dataclasses.replace(form, bits=None, group_size=None) for name in self.pruned
        )
        if is_plain and all(torch.allclose(form.rounded(part).to(part), part, rtol=2**-6, atol=0) for part in rows):
            self.forms.update(dict.fromkeys(self.pruned, form))

    @property
    def width(self) -> int:
        """A typical pruned layer's inputs."""
        return statistics.median_low(int(self.model.get_parameter(name).shape[-1]) for name in self.pruned)

    @property
    def is_packed(self) -> bool:
        config = json.loads((self._folder / "config.json").read_bytes())
        is_quantized = any(form.quantize or form.bits for form in self._packed.values())
        return is_quantized or bool(config.get("quantization_config") or config.get("compression_config"))

    @torch.no_grad()
    def result(self, trained: Mapping[str, Tensor], *, pack: bool) -> Any:
        """The model to save. With nothing `trained`, it is the input, value for value."""
        model = read_model(self._folder, _CPU, None, pack=pack and not trained)
        for name, values in trained.items():
            path, _, attribute = name.rpartition(".")
            parameter = (owner := layer_named(model, path)).get_parameter(attribute)
            parameter.data = parameter.data.clone()  # A loaded parameter may be a view of the input's mapped file.
            (weight_of(owner) if values.ndim > 1 else parameter).copy_(values)
        if pack and trained:
            layers = Layers(model)
            for name, form in self._packed.items():
                options = Options.checked(False, form.quantize, form.bits, form.group_size)
                layers.replace(name, sparse_like(layers[name], weight_of(layers[name]), options))
        return model


def _own_embedding(model: Any) -> str | None:
    """The name of the word embeddings, unless a head shares them."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return None
    if type(table) is not nn.Embedding:
        return None
    names = [name for name, each in model.named_parameters(remove_duplicate=False) if each is table.weight]
    return names[0] if len(names) == 1 else None


def _trainable(layer: Any, form: Form) -> nn.Module:
    """Its weight is [..., out, in], whatever the layer's was."""
    weight = weight_of(layer).clone(memory_format=torch.contiguous_format)
    if weight.ndim == 3:
        return TrainedStack(weight, form.quantize)
    new: Any = (nn.Linear if form.quantize is None else EightBitLinear)(weight.shape[1], len(weight), False, "meta")
    new.weight, new.bias = nn.Parameter(weight), layer.bias
    if form.quantize is not None:
        new.quantize = form.quantize
    return new  # type: ignore[no-any-return]
