"""Finds the layer of a model that each weight of a checkpoint belongs to."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from spmul._core.errors import FormatError
from spmul.models._plugin.checkpoint import Checkpoint
from spmul.torch._model_layers import Layers
from spmul.torch._sources import is_transposed


class Place(NamedTuple):
    layer: str | None
    """None for a weight that must be dense: an embedding, a tied weight, or one that transformers merges or splits."""
    transposed: bool


def renamings_and_converters(conversions: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Copies, since some of them remember the names that they have seen."""
    rules = copy.deepcopy(conversions)
    return [r for r in rules if isinstance(r, WeightRenaming)], [r for r in rules if isinstance(r, WeightConverter)]


def find_places(model: Any, conversions: Sequence[Any], checkpoint: Checkpoint) -> dict[str, Place]:
    """Renames the weights as transformers does, by its `conversions`. Those that the model lacks are left out."""
    renamings, converters = renamings_and_converters(conversions)
    state, layers, weights = model.state_dict(), Layers(model), set(checkpoint.weights)
    tied = {*model.all_tied_weights_keys.keys(), *model.all_tied_weights_keys.values()}
    swappable = {
        f"{alias}.weight": name
        for name, aliases in layers.aliases.items()
        if layers.obstacle(name) is None and tied.isdisjoint(f"{alias}.weight" for alias in aliases)
        for alias in aliases
    }
    places = {}
    for name in sorted(checkpoint.entries, key=dot_natural_key):
        target, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state and name in state:
            target, converter = name, None
        if name not in weights or target not in state:
            continue
        transposed = converter is None and is_transposed(model.get_submodule(target.rpartition(".")[0]))
        places[name] = Place(swappable.get(target) if converter is None else None, transposed)
        given, expected = checkpoint.shape(name, transposed), tuple(state[target].shape)
        expected = expected[::-1] if transposed else expected
        if converter is None and checkpoint.is_coded(name) and given != expected:
            raise FormatError(f"'{name}' has shape {given}, but the config asks for {expected}")
    return places
