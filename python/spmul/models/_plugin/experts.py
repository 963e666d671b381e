"""Between a model's stacks of experts and a folder's layers, of which each expert has two or three."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key

from spmul._io import expert_names
from spmul._io.expert_names import MIXTRAL, SPELLINGS, USUAL, Spelling
from spmul._io.model_folder import Form
from spmul.models._plugin.placement import renamings_and_converters
from spmul.torch import StackedLinear
from spmul.torch._model_layers import Layers
from spmul.torch._sources import is_transposed
from spmul.torch._stacks import DenseStack


@dataclass(frozen=True)
class Stack:
    """One projection of a model's experts, dense or packed."""

    path: str
    projection: str
    shape: tuple[int, ...]
    """[experts, out, in]"""
    is_transposed: bool
    is_interleaved: bool
    """Whether the gate's rows alternate with the others, as gpt-oss's do."""
    merged: Spelling | None
    """The layers that transformers itself merges into it. None if the model is published with stacks."""

    @property
    def name(self) -> str:
        return f"{self.path}.{self.projection}"

    def layers(self, path: str | None = None, spelling: Spelling | None = None) -> list[str]:
        """By default, as they are saved.

        vLLM expects Mixtral's names in a block that has Mixtral's. For gpt-oss it takes the usual ones for stacks.
        """
        is_like_mixtral = "block_sparse_moe" in self.path or self.is_interleaved
        spelling = spelling or self.merged or (MIXTRAL if is_like_mixtral else USUAL)
        return expert_names.layers_of(path or self.path, self.projection, self.shape[0], spelling)

    def layers_among(self, names: Container[str], path: str) -> list[str]:
        """All the layers, in the spelling of any whose weight is in `names`. None of them if none is."""
        spelled = (self.layers(path, spelling) for spelling in SPELLINGS)
        return next((layers for layers in spelled if any(f"{layer}.weight" in names for layer in layers)), [])

    def split(self, rows: Tensor) -> list[Tensor]:
        """Each layer's own copy of its part of [experts, out, columns]."""
        count = len(USUAL[self.projection])
        parts = (
            rows.unflatten(1, (-1, count)).transpose(1, 2) if self.is_interleaved else rows.unflatten(1, (count, -1))
        )
        return [part.clone(memory_format=torch.contiguous_format) for expert in parts for part in expert]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        rows: Tensor = torch.stack(list(parts)).unflatten(0, (self.shape[0], -1))
        return (rows.transpose(1, 2) if self.is_interleaved else rows).flatten(1, 2)

    def as_layers(self, parts: Mapping[str, Tensor], layers: Sequence[str]) -> dict[str, Tensor]:
        pieces = {part: zip(layers, self.split(rows), strict=True) for part, rows in parts.items()}
        return {f"{layer}.{part}": tensor for part, pairs in pieces.items() for layer, tensor in pairs}


def stacks_of(model: Any) -> dict[str, Stack]:
    _, converters = renamings_and_converters(get_model_conversion_mapping(model))
    layers, stacks = Layers(model), {}
    for name, aliases in layers.aliases.items():
        layer = layers[name]
        if not isinstance(layer, DenseStack | StackedLinear):
            continue
        count, *sizes = layer.weight.shape
        shape = (count, *(sizes[::-1] if is_transposed(layer) else sizes))
        for alias in aliases:
            path, _, projection = alias.rpartition(".")
            is_interleaved = not getattr(model.get_submodule(path), "is_concatenated", True)
            firsts = ((f"{path}.0.{spelling[projection][0]}.weight", spelling) for spelling in SPELLINGS)
            merged = next((each for key, each in firsts if rename_source_key(key, [], converters)[0] == alias), None)
            stacks[alias] = Stack(path, projection, shape, is_transposed(layer), is_interleaved, merged)
    return stacks


def tripwires(stacks: Sequence[Stack], layers: Mapping[str, Form]) -> dict[str, Tensor]:
    """Empty tensors under the names of these packed stacks, if the folder has no other of its `layers`.

    Without spmul, transformers stops at a tensor of the wrong shape, but only warns of one whose name it does not know.
    """
    unknown = sum(len(stack.layers()) for stack in stacks if stack.merged is None)
    return {stack.name: torch.empty(0, 0, 0) for stack in stacks} if unknown == len(layers) else {}
