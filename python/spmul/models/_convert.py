"""`convert`: the same model in a packed or a dense folder. It goes tensor by tensor, so no value is cast or dropped."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict

import spmul
from spmul._core.errors import ArgumentError
from spmul._io import model_folder
from spmul._io.model_folder import Form
from spmul._io.paths import accessing
from spmul._io.safetensors_file import Entry, Header, read_headers
from spmul.models import _source
from spmul.models._companions import weight_files
from spmul.models._folder import check_output, drafting, whole_folder
from spmul.models._options import FLOAT_TYPES, is_packed_format
from spmul.models._plugin.checkpoint import Checkpoint, read_tensor
from spmul.models._plugin.experts import tripwires
from spmul.models._plugin.placement import Place, find_places
from spmul.models._plugin.stored_experts import StoredStack, find_stacks
from spmul.models._save import write_file

_SHARD_BYTES = 4 << 30  # One shard is in memory at a time.
# What compressed-tensors keeps beside a weight. A scale is written again with its layer, and the rest is never used.
_QUANTIZATION_PARTS = ("weight_scale", "weight_zero_point", "input_scale", "input_zero_point")


def convert(model: _source.Source, out: _source.Source, *, format: str = "packed") -> list[str]:
    """Rewrites a pruned model with no change to a value, and returns the names of its 2:4 layers.

    Args:
        model: A folder or a hub name, in any form that `load` reads.
        out: A new or empty folder.
        format: "packed" is what `save_pretrained` writes. "dense" is an ordinary checkpoint with zeros, for any other
            tool. It has quantized weights multiplied out in the model's type, as `SparseLinear.to_dense` gives them.
    """
    is_packed, out = is_packed_format(format), Path(out).expanduser()
    check_output(out)
    source = whole_folder(model)
    config = _source.read_config(source)
    with _source.reading("config", source), torch.device("meta"):
        skeleton = _source.model_class(config)(config)
    with tempfile.TemporaryDirectory(prefix="spmul-") as scratch:
        checkpoint = Checkpoint(_headers(source, Path(scratch)), model_folder.read(source))
        conversions = get_model_conversion_mapping(skeleton)
        places = find_places(skeleton, conversions, checkpoint)
        found = {name: checkpoint.form(name, place.transposed) for name, place in places.items() if place.layer}
        forms = {name.removesuffix(".weight"): form for name, form in found.items() if form}
        stacks = [(each, form) for each in find_stacks(skeleton, conversions, checkpoint) if (form := each.form())]
        forms |= {layer: form for stored, form in stacks for layer in _layers_of(skeleton, stored)}
        if not forms:
            raise ArgumentError(f"{model} has no 2:4 layer to convert; spmul prune makes such layers")
        packed, dtype = forms if is_packed else {}, _float_type(config, checkpoint)
        # Where the dense model has a layer for each expert too, those are converted as any other.
        stacked = [stored for stored, _ in stacks if not (stored.layers and stored.stack.merged)]
        done = {name for stored in stacked for name in stored.names}
        tensors = itertools.chain(
            _tensors(checkpoint, places, packed, dtype, done),
            *(_stack_tensors(skeleton, stored, dtype, is_packed=is_packed) for stored in stacked),
            _published(skeleton, tripwires([stored.stack for stored, _ in stacks], packed)).items() if packed else (),
        )
        with drafting(out, source) as draft:
            _write_shards(tensors, draft)
            settings = json.loads((source / "config.json").read_bytes())
            _note_layers(settings, packed, config.sub_configs)
            (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    return list(forms)


def _headers(folder: Path, scratch: Path) -> list[Header]:
    """Old `.bin` files are made safetensors first."""
    if not _source.has_safetensors(folder):
        for index, path in enumerate(weight_files(folder)):
            with _source.reading("weights", folder):
                spmul.save(scratch / f"{index}.safetensors", load_state_dict(str(path)))
    with accessing(folder):
        return read_headers(scratch if any(scratch.iterdir()) else folder)


def _float_type(config: Any, checkpoint: Checkpoint) -> torch.dtype:
    """The config's, or else the first dense weight's."""
    entries = (checkpoint.entries[name] for name in checkpoint.weights)
    names = [str(config.dtype).removeprefix("torch."), *(entry.dtype for entry in entries)]
    return next((FLOAT_TYPES[name] for name in names if name in FLOAT_TYPES), torch.float32)


def _published(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of a model's tensors, as `save_pretrained` would write them."""
    published: dict[str, Tensor] = revert_weight_conversion(model, tensors)
    return {name: tensor.contiguous() for name, tensor in published.items()}


def _layers_of(model: Any, stored: StoredStack) -> list[str]:
    if stored.layers:
        return list(stored.layers)
    (first,) = _published(model, {f"{stored.stack.layers()[0]}.weight": torch.empty(0)})
    return stored.stack.layers(first.rsplit(".", 3)[0])


def _stack_tensors(
    model: Any, stored: StoredStack, dtype: torch.dtype, *, is_packed: bool
) -> Iterator[tuple[str, Tensor]]:
    for name in stored.weights:
        stored.checkpoint.check(name)
    if is_packed:
        yield from stored.stack.as_layers(stored.parts(), _layers_of(model, stored)).items()
    elif stored.layers:
        yield from _published(model, {stored.stack.name: stored.dense(dtype)}).items()
    elif stored.whole is not None:
        yield stored.whole.name, read_tensor(stored.whole)


def _tensors(
    checkpoint: Checkpoint,
    places: Mapping[str, Place],
    packed: Mapping[str, Form],
    dtype: torch.dtype,
    left_out: Container[str],
) -> Iterator[tuple[str, Tensor]]:
    coded = {name.removesuffix(".weight") for name in checkpoint.weights if checkpoint.is_coded(name)}
    for name, entry in checkpoint.entries.items():
        if name in left_out:
            continue
        layer, _, part = name.rpartition(".")
        transposed = name in places and places[name].transposed
        if part == "weight" and layer in packed:
            checkpoint.check(name)
            yield from ((f"{layer}.{key}", tensor) for key, tensor in checkpoint.parts(name, transposed).items())
        elif part == "weight" and layer in coded:
            yield name, checkpoint.dense(name, transposed, dtype)
        elif isinstance(entry, Entry) and not (part in _QUANTIZATION_PARTS and (layer in packed or layer in coded)):
            yield name, read_tensor(entry)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """In the files that transformers looks for."""
    shards: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = 0

    def finish_shard() -> None:
        write_file(shard, folder / str(len(shards)))
        shards.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and total + tensor.nbytes > _SHARD_BYTES * (len(shards) + 1):
            finish_shard()
        shard[name], total = tensor, total + tensor.nbytes
    finish_shard()
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    for index, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / str(index)).rename(folder / file)
    if len(files) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        contents = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(contents, indent=2) + "\n")


def _note_layers(settings: dict[str, Any], layers: Mapping[str, Form], parts: Iterable[str] = ()) -> None:
    """Replaces the notes on compression in a config, and in those of the model's `parts`."""
    for key in ("quantization_config", "compression_config", "transformers_weights"):
        settings.pop(key, None)
    if layers:
        settings["quantization_config"] = model_folder.describe(layers)
    for part in parts:
        if isinstance(settings.get(part), dict):
            _note_layers(settings[part], layers)
