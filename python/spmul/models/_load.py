"""Builds a transformers model from a checkpoint, packing each 2:4 weight as soon as it is read."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.pytorch_utils import Conv1D

import spmul
from spmul._core.arrays import Type, library_named, move
from spmul._core.errors import ArgumentError, FormatError
from spmul._io.checkpoint import SparseEntry, read_array, read_directory
from spmul._io.safetensors_file import Entry
from spmul.models import _source
from spmul.models._options import FLOAT_TYPES, Device, DType, device_named, type_named
from spmul.torch import SparseLinear, sparsify
from spmul.torch._model_layers import Layers


def load(model: _source.Source, *, device: Device = "cpu", dtype: DType = None) -> Any:
    """Returns the transformers model in a folder or on the hub, with a `SparseLinear` for each 2:4 layer.

    It reads what `prune` writes, `sparse-24-bitmask` checkpoints, and dense ones with 2:4 zeros. Of the 2:4 weights in
    safetensors files, only one is dense at a time. `dtype` is the floating-point type, by default the checkpoint's.
    """
    return read_model(_source.folder_of(model), device_named(device), type_named(dtype), pack=True)


def read_model(folder: Path, device: torch.device, dtype: torch.dtype | None, *, pack: bool) -> Any:
    """Without `pack`, every layer is dense."""
    config = _source.read_config(folder)
    directory = read_directory(folder) if _source.has_safetensors(folder) else None
    if directory is None or not (pack or any(map(_is_compressed, directory.items()))):
        model = _from_pretrained(folder, config, dtype or "auto", None)  # It maps the files, and so reads lazily.
        if pack:
            sparsify(model)
    else:
        model = _Checkpoint(folder, config, directory, dtype, device).build(pack=pack)
    return model.to(device).eval()


def _is_compressed(item: tuple[str, Entry | SparseEntry]) -> bool:
    name, entry = item
    return isinstance(entry, SparseEntry) or name.endswith(".weight_scale")


def _from_pretrained(folder: Path, config: Any, dtype: torch.dtype | str, state: dict[str, Tensor] | None) -> Any:
    """Lets transformers rename, tie and place the tensors. It would fill a missing one with random values."""
    with _source.reading("weights", folder):
        model, notes = _source.model_class(config).from_pretrained(
            folder if state is None else None,
            config=config,
            dtype=dtype,
            state_dict=state,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if missing := sorted(notes["missing_keys"]):
        raise FormatError(f"{folder} lacks {len(missing)} of the model's tensors, such as '{missing[0]}'")
    if notes["mismatched_keys"]:
        name, given, expected = min(notes["mismatched_keys"])
        raise FormatError(f"{folder}: '{name}' has shape {tuple(given)}, but the config asks for {tuple(expected)}")
    if unused := sorted(name for name in notes["unexpected_keys"] if not name.endswith(("_scale", "_zero_point"))):
        warnings.warn(
            f"the model has no use for {len(unused)} tensors of {folder}, such as '{unused[0]}'", stacklevel=2
        )
    model.name_or_path = model.config.name_or_path = str(folder)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        with _source.reading("generation config", folder):
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


class _Checkpoint:
    """A checkpoint's tensors in memory, with its 2:4 weights packed."""

    def __init__(
        self,
        folder: Path,
        config: Any,
        directory: Mapping[str, Entry | SparseEntry],
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        self._folder, self._config, self._directory, self._device = folder, config, directory, device
        self._dtype = dtype or _stored_type(config, directory)
        with _source.reading("config", folder), torch.device("meta"):
            skeleton = _source.model_class(config)(config)
        # Names in a file may have the base model's prefix or lack it.
        self._prefix = f"{skeleton.base_model_prefix}."
        self._transposed = {
            f"{name.removeprefix(self._prefix)}.weight" for name, m in skeleton.named_modules() if isinstance(m, Conv1D)
        }
        self._dense: dict[str, Tensor] = {}
        self._packed: dict[str, SparseLinear] = {}
        for name, entry in directory.items():
            try:
                self._read(name, entry)
            except (ArgumentError, spmul.DTypeError) as error:
                raise FormatError(f"{folder}: '{name}': {error}") from None

    def _oriented(self, name: str, weight: Tensor) -> Tensor:
        return weight.T if name.removeprefix(self._prefix) in self._transposed else weight

    def _tensor(self, entry: Entry) -> Tensor:
        if entry.dtype not in Type.__members__:
            raise ArgumentError(f"it has type {entry.dtype}, which spmul cannot load")
        tensor: Tensor = move(read_array(entry), library_named("torch"), None)
        return tensor

    def _scale(self, weight_name: str) -> Tensor | None:
        offset, scale = (self._directory.get(f"{weight_name}_{part}") for part in ("zero_point", "scale"))
        if isinstance(offset, Entry) and offset.read().any():
            raise ArgumentError("its zero point is not 0; expected symmetric quantization")
        return self._tensor(scale).float() if isinstance(scale, Entry) else None

    def _read(self, name: str, entry: Entry | SparseEntry) -> None:
        if isinstance(entry, SparseEntry):
            name = f"{name.removesuffix('.weight')}.weight"
            entry.check_bits()
            weight = entry.read(library_named("torch"), self._device.index)
        else:
            tensor = self._tensor(entry)
            is_weight = name.endswith(".weight") and tensor.ndim == 2 and tensor.numel() > 0
            if is_weight and tensor.element_size() > 1:
                tensor = tensor.to(self._dtype)
            if not is_weight or not spmul.is_pruned(self._oriented(name, tensor)):
                self._dense[name] = self._dequantized(name, tensor) if is_weight else tensor
                return
            weight = spmul.compress(self._oriented(name, tensor).to(self._device))
        # A scale beside a wider weight is left over from calibration, and has not been applied.
        scale = self._scale(name) if weight.dtype.itemsize == 1 else None
        self._packed[name] = SparseLinear.from_packed(weight, weight_scale=scale, dtype=self._dtype)

    def _dequantized(self, name: str, weight: Tensor) -> Tensor:
        if weight.element_size() > 1:
            return weight
        scale = self._scale(name)
        if scale is None or scale.numel() not in (1, len(weight)):
            raise ArgumentError("expected a weight_scale with one value for each output, or one for all")
        return (weight.float() * scale.reshape(-1, 1)).to(self._dtype)

    def _expand(self, names: Collection[str]) -> None:
        for name in names:
            self._dense[name] = self._oriented(name, self._packed.pop(name).to_dense()).contiguous().cpu()

    def _stand_in(self, name: str) -> Tensor:
        """One element that poses as a whole weight. Its address tells where transformers put it."""
        layer = self._packed[name]
        return self._oriented(name, torch.zeros((), dtype=self._dtype).expand(layer.out_features, layer.in_features))

    def build(self, *, pack: bool) -> Any:
        if not pack:
            self._expand(list(self._packed))
        while True:
            stand_ins = {name: self._stand_in(name) for name in self._packed}
            model = _from_pretrained(self._folder, self._config, self._dtype, self._dense | stand_ins)
            layers = Layers(model)
            owners = {layers[name].get_parameter("weight").data_ptr(): name for name in _swappable(layers)}
            # Embeddings, tied weights and those that transformers merges or splits need their real values.
            if not (homeless := [name for name, tensor in stand_ins.items() if tensor.data_ptr() not in owners]):
                break
            self._expand(homeless)
        for name, tensor in stand_ins.items():
            owner, layer = owners[tensor.data_ptr()], self._packed[name]
            layer._is_transposed = isinstance(layers[owner], Conv1D)
            layers.replace(owner, layer)
        return model


def _swappable(layers: Layers) -> list[str]:
    return [name for name in layers.aliases if layers.obstacle(name) is None]


def _stored_type(config: Any, directory: Mapping[str, Entry | SparseEntry]) -> torch.dtype:
    """The config's type, or else the first weight's."""
    entries = (entry for name, entry in directory.items() if isinstance(entry, Entry) and name.endswith(".weight"))
    names = [str(config.dtype).removeprefix("torch."), *(entry.dtype for entry in entries)]
    return next((FLOAT_TYPES[name] for name in names if name in FLOAT_TYPES), torch.float32)
