"""Keeps the tensors of a checkpoint that transformers does not load, such as a head for speculative decoding."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key
from transformers.modeling_utils import load_state_dict

from spmul._io.expert_names import LAYER
from spmul.models._companions import weight_files
from spmul.models._plugin.placement import renamings_and_converters
from spmul.models._save import write_file
from spmul.torch._model_layers import Layers

# A packed or quantized weight is stored as several tensors, and the new weight replaces them all.
_WEIGHT_PART = re.compile(
    r"(\.weight)?\.(compressed|bitmask|shape|levels|scales|quantization|(weight|input)_(scale|zero_point))$"
)


def add_unloaded_tensors(model: Any, source: Path, folder: Path) -> None:
    """Adds them, unchanged, to the last file of weights in `folder`."""
    files = weight_files(folder)
    written = {name for path in files for name in _mapped(path)}
    stored = {name: tensor for path in weight_files(source) for name, tensor in _mapped(path).items()}
    unloaded = {name: stored[name].contiguous().clone() for name in _unloaded(model, sorted(stored.keys() - written))}
    if not unloaded:
        return
    draft = folder / "draft"
    with safetensors.safe_open(files[-1], "pt") as file:
        write_file(_mapped(files[-1]) | unloaded, draft, file.metadata())
    draft.replace(files[-1])
    if (path := folder / "model.safetensors.index.json").is_file():
        index = json.loads(path.read_bytes())
        index["weight_map"] |= dict.fromkeys(unloaded, files[-1].name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in unloaded.values())
        path.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _mapped(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return {name: tensor for name, tensor in load_state_dict(str(path)).items() if isinstance(tensor, Tensor)}


def _unloaded(model: Any, names: list[str]) -> list[str]:
    """Renames as transformers does when it loads. Its own report will not do, since it hides what a model ignores."""
    renamings, converters = renamings_and_converters(get_model_conversion_mapping(model))
    layers = {alias for aliases in Layers(model).aliases.values() for alias in aliases}
    loaded = dict.fromkeys([*model.state_dict(), *layers, *(f"{layer}.weight" for layer in layers)], True)

    def is_loaded(name: str) -> bool:
        renamed, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, loaded)
        return name in loaded or renamed in loaded

    def is_replaced(name: str) -> bool:
        expert = LAYER.match(name)
        return is_loaded(_WEIGHT_PART.sub(".weight", name)) or bool(expert and is_loaded(f"{expert[1]}.down_proj"))

    return [name for name in names if not is_loaded(name) and not is_replaced(name)]
