"""Finds and reads a model's stacks of experts in a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import rename_source_key

import spmul
from spmul._core.errors import FormatError
from spmul._io.expert_names import LAYER
from spmul._io.model_folder import BITMASK, MIN_INPUTS, SCALE, WEIGHT, Form
from spmul._io.safetensors_file import Entry
from spmul._structured.formats import two_four
from spmul.models._options import FLOAT_TYPES
from spmul.models._plugin.checkpoint import CPU, Checkpoint, read_tensor
from spmul.models._plugin.experts import Stack, stacks_of
from spmul.models._plugin.placement import renamings_and_converters
from spmul.torch import SparseLinear
from spmul.torch._folder import empty_layer, fill
from spmul.torch._model_layers import Layers


@dataclass
class StoredStack:
    """A checkpoint has a layer for each of a stack's experts, or else the whole stack in one dense tensor."""

    stack: Stack
    checkpoint: Checkpoint
    layers: Sequence[str] = ()
    whole: Entry | None = None
    """Beside layers, it is empty."""
    is_flipped: bool = False
    """Whether that tensor is [experts, in, out]."""

    @property
    def weights(self) -> list[str]:
        return [f"{layer}.weight" for layer in self.layers]

    @property
    def names(self) -> list[str]:
        """The checkpoint's entries that hold it."""
        scales = [f"{layer}.{SCALE}" for layer in self.layers]
        return [*self.weights, *scales, *([] if self.whole is None else [self.whole.name])]

    @property
    def is_coded(self) -> bool:
        return any(name in self.checkpoint.entries and self.checkpoint.is_coded(name) for name in self.weights)

    def form(self) -> Form | None:
        """None unless every expert is 2:4, in one form."""
        if not self.layers:
            fits = self.whole is not None and self.whole.dtype in FLOAT_TYPES and self.stack.shape[2] >= MIN_INPUTS
            is_wanted = fits and self.checkpoint.is_searched and (values := self._whole()).shape == self.stack.shape
            return Form(self.stack.shape[2]) if is_wanted and spmul.is_pruned(values) else None
        if self.is_coded:
            self._check_sizes()
        elif not all(name in self.checkpoint.entries for name in self.weights):
            return None
        forms = (self.checkpoint.form(name, False) for name in self.weights)
        if (first := next(forms)) is not None and all(form == first for form in forms):
            self._check_sizes()
            return first
        if self.is_coded and self.stack.merged is None:  # Else transformers can merge them once they are dense.
            raise FormatError(f"the experts of '{self.stack.name}' are stored in different forms; expected one")
        return None

    def _check_sizes(self) -> None:
        experts, outputs, inputs = self.stack.shape
        expected = (outputs * experts // len(self.layers), inputs)
        for name in self.weights:
            if name not in self.checkpoint.entries:
                raise FormatError(f"the model's files lack the expert '{name}'")
            if (given := self.checkpoint.shape(name, False)) != expected:
                raise FormatError(f"'{name}' has shape {given}, but the config asks for {expected}")

    def _whole(self) -> Tensor:
        assert self.whole is not None
        return read_tensor(self.whole).mT if self.is_flipped else read_tensor(self.whole)

    def parts(self, device: torch.device = CPU) -> dict[str, Tensor]:
        """A folder's tensors, each as [experts, out, columns], for a stack with a `form`."""
        if not self.layers:
            return dict(zip((WEIGHT, BITMASK), two_four.encode(self._whole().to(device).contiguous()), strict=True))
        each = [self.checkpoint.parts(name, False, device) for name in self.weights]
        return {part: self.stack.joined([parts[part] for parts in each]) for part in each[0]}

    def layer(self, form: Form, dtype: torch.dtype, device: torch.device) -> SparseLinear:
        experts, outputs, _ = self.stack.shape
        layer = empty_layer(form, outputs, dtype=dtype, transposed=self.stack.is_transposed, experts=experts)
        fill(layer, self.parts(device), self.stack.name)
        return layer

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The model's parameter, from layers."""
        weight = self.stack.joined([self.checkpoint.dense(name, False, dtype) for name in self.weights])
        return (weight.mT if self.stack.is_transposed else weight).contiguous()


def find_stacks(model: Any, conversions: Sequence[Any], checkpoint: Checkpoint) -> list[StoredStack]:
    """Those of a dense model that can be replaced. Names are renamed as transformers does, by its `conversions`."""
    renamings, converters = renamings_and_converters(conversions)
    layers, state, prefix = Layers(model), model.state_dict(), model.base_model_prefix
    stacks = {name: stack for name, stack in stacks_of(model).items() if name in layers.aliases}
    found = {name: StoredStack(stack, checkpoint) for name, stack in stacks.items()}
    for path in dict.fromkeys(match[1] for match in map(LAYER.match, checkpoint.weights) if match):
        for projection in {stack.projection for stack in stacks.values()}:
            if stored := found.get(rename_source_key(f"{path}.{projection}", renamings, [], prefix, state)[0]):
                stored.layers = stored.stack.layers_among(checkpoint.entries, path)
    # A converter may be one that only transposes a stack whose shape is not the model's.
    plain = {None} | {
        pattern
        for each in converters
        if all(getattr(operation, "check_dims", False) for operation in each.operations)
        for pattern in each.source_patterns
    }
    for name, entry in checkpoint.entries.items():
        if isinstance(entry, Entry) and len(entry.shape) == 3:
            target, pattern = rename_source_key(name, renamings, converters, prefix, state)
            if (stored := found.get(target)) and (pattern in plain or not entry.nbytes):
                is_turned = pattern is not None and entry.shape != tuple(state[target].shape)
                stored.whole, stored.is_flipped = entry, stored.stack.is_transposed != is_turned
    for name, stored in found.items():
        if (obstacle := layers.obstacle(name)) and stored.is_coded and stored.stack.merged is None:
            raise FormatError(f"'{name}' is stored packed, but {obstacle}")  # It would be left random.
    return [stored for name, stored in found.items() if not layers.obstacle(name)]
