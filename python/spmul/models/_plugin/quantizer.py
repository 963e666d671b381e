"""The quantizer that `from_pretrained` runs for a packed folder.

Before transformers loads the tensors, each 2:4 layer gives up its weight and reserves the packed size, which is what
`device_map` then counts and places. Afterwards each is read and packed where its reserve was put. So the dense model
is never held, and transformers itself loads only dense tensors.
"""

import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from spmul._core.errors import ArgumentError, FormatError
from spmul._io import model_folder
from spmul._io.model_folder import Form
from spmul._io.safetensors_file import read_headers
from spmul.models._plugin.checkpoint import Checkpoint
from spmul.models._plugin.placement import Place, find_places
from spmul.torch import SparseLinear
from spmul.torch._model_layers import Layers

# What may follow a layer's name in a checkpoint, of either version or of compressed-tensors, besides its bias.
_PARTS = r"\.(weight|bitmask|compressed|shape|levels|scales|quantization|\w+_scale|\w+_zero_point)$"


class SpmulConfig(QuantizationConfigMixin):
    """`layers` are those that a version 2 folder names. With none, the tensors themselves say which are 2:4.

    `files` replace those that transformers found. Without `pack`, every layer is made dense.
    """

    quant_method: Any = model_folder.METHOD

    def __init__(self, layers: Mapping[str, Form], files: Sequence[Path] = (), *, pack: bool = True) -> None:
        self.layers, self.files, self.pack = layers, files, pack

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], *_: object, **__: object) -> "SpmulConfig":
        return cls(model_folder.parse(config_dict))

    def to_dict(self) -> dict[str, Any]:
        return model_folder.describe(self.layers)


class SpmulQuantizer(HfQuantizer):
    quantization_config: SpmulConfig
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: SpmulConfig, **_: object) -> None:
        # What is left for transformers to load is not quantized. Told otherwise, 5.17 does not cast renamed tensors.
        super().__init__(quantization_config, pre_quantized=False)

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: Any, dtype: Any = None, **loading: Any) -> None:
        files = loading["checkpoint_files"]
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ArgumentError("a packed model loads only from its folder's safetensors files")
        if getattr(model.config, "distributed_config", None) is not None:
            raise ArgumentError("transformers cannot shard packed layers; use device_map, or serve the model with vLLM")
        self._model, self._dtype, self._files = model, dtype, files
        files[:] = map(str, self.quantization_config.files or files[:])
        headers = [header for file in files for header in read_headers(file)]
        self._checkpoint = Checkpoint(headers, self.quantization_config.layers)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: object) -> list[Any]:
        """The first hook that knows how tensors are renamed, and the last before devices are chosen."""
        model, checkpoint = self._model, self._checkpoint
        self._taken: dict[str, tuple[str, Form, bool]] = {}
        expanded: dict[str, Place] = {}
        for name, place in find_places(model, weight_conversions, checkpoint).items():
            is_wanted = self.quantization_config.pack or checkpoint.is_coded(name)
            if place.layer is not None and is_wanted and (form := checkpoint.form(name, place.transposed)):
                self._taken[name] = place.layer, form, place.transposed
            elif checkpoint.is_coded(name):
                expanded[name] = place
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        for name, (layer, form, transposed) in self._taken.items():
            self._reserve(name, layer, form, transposed)
        self._expand(expanded)
        self._ignored = model._keys_to_ignore_on_load_unexpected
        names = [*self._taken, *expanded, *(layer for layer, _, _ in self._taken.values())]
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), *_patterns(names, model.base_model_prefix)}
        return weight_conversions

    def _reserve(self, name: str, layer_name: str, form: Form, transposed: bool) -> None:
        layer = self._model.get_submodule(layer_name)
        if "weight" not in layer._parameters:  # A layer that is used twice is in the files twice.
            return
        shape, given = tuple(layer.weight.shape), self._checkpoint.shape(name, transposed)
        if given != (shape[::-1] if transposed else shape):
            raise FormatError(
                f"'{name}' has shape {self._checkpoint.entries[name].shape}, but the config asks for {shape}"
            )
        dtype = self._type_of(f"{layer_name}.weight", layer.weight.dtype)
        del layer.weight
        layer.weight = torch.empty(shape, dtype=dtype, device="meta")  # No parameter, but `_init_weights` reads it.
        bits = form.bits or (8 if form.quantize else 8 * dtype.itemsize)
        size = layer.weight.numel() * (bits + 2) // 16  # Half of the values, and a bit of metadata for each weight.
        layer.register_buffer("_reserve", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)

    def _type_of(self, name: str, default: torch.dtype) -> torch.dtype:
        """Some models keep a few layers in float32, where 16 bits would overflow."""
        plan = self._model._get_dtype_plan(self._dtype)
        return next((dtype for glob, dtype in plan.items() if re.search(glob.replace("*", ".*"), name)), default)

    def _expand(self, places: Mapping[str, Place]) -> None:
        """Gives transformers these weights dense, in files that it reads after the folder's own."""
        self._scratch = tempfile.TemporaryDirectory(prefix="spmul-", ignore_cleanup_errors=True)
        for index, (name, place) in enumerate(places.items()):
            path = f"{self._scratch.name}/{index}.safetensors"
            safetensors.torch.save_file({name: self._checkpoint.dense(name, place.transposed, self._dtype)}, path)
            self._files.append(path)

    def _replace_misshapen(self, model: Any) -> None:
        """With a quantizer, 5.17 takes a tensor of any shape. This does what it otherwise would, for our wrapper."""
        for name, tensor in model.state_dict().items():
            if (expected := self._shapes.get(name, tensor.shape)) != tensor.shape:
                path, _, attribute = name.rpartition(".")
                owner, fresh = model.get_submodule(path), tensor.new_zeros(expected)
                setattr(owner, attribute, nn.Parameter(fresh) if attribute in owner._parameters else fresh)
                with torch.no_grad():
                    model._init_weights(owner)
                vars(model).setdefault("_misshapen", set()).add((name, tensor.shape, expected))

    def postprocess_model(self, model: Any, **_: object) -> Any:
        """Leaves no mark of a quantizer, so the model can be cast, compiled and trained like one from `sparsify`."""
        self._scratch.cleanup()
        del model.hf_quantizer, model.config.quantization_config
        model._keys_to_ignore_on_load_unexpected = self._ignored
        self._replace_misshapen(model)
        layers = Layers(model)
        for name, (layer, form, transposed) in self._taken.items():
            old: Any = layers[layer]
            if "_reserve" not in old._buffers:
                continue
            device, dtype = old._buffers.pop("_reserve").device, old.weight.dtype
            old._non_persistent_buffers_set.discard("_reserve")
            del old.weight
            if self.quantization_config.pack:
                _swap(layers, layer, self._checkpoint.layer(name, form, transposed, dtype, device))
            else:
                old.weight = nn.Parameter(self._checkpoint.dense(name, transposed, dtype).to(device, dtype))
        if self._taken and self.quantization_config.pack:
            forms = {name.removesuffix(".weight"): form for name, (_, form, _) in self._taken.items()}
            model.config.quantization_config = model_folder.describe(forms)
        return model


def _patterns(names: Collection[str], base_prefix: str) -> list[str]:
    """What matches these layers' tensors, with the base model's prefix or without."""
    stems = {re.escape(name.removesuffix(".weight").removeprefix(f"{base_prefix}.")) for name in names}
    return [rf"(^|\.)({'|'.join(stems)}){_PARTS}"] if stems else []


def _swap(layers: Layers, name: str, new: SparseLinear) -> None:
    """A model that is spread over several devices has Accelerate's hooks, which must move to the new layer."""
    hook = getattr(layers[name], "_hf_hook", None)
    if hook is None:
        layers.replace(name, new.eval())
        return
    from accelerate.hooks import add_hook_to_module, remove_hook_from_module

    getattr(hook, "original_devices", {}).pop("_reserve", None)
    remove_hook_from_module(layers[name])
    layers.replace(name, new.eval())
    hook.offload_buffers = False  # The offloaded files do not hold the packed weight.
    add_hook_to_module(new, hook)


def register() -> None:
    register_quantization_config(model_folder.METHOD)(SpmulConfig)
    register_quantizer(model_folder.METHOD)(SpmulQuantizer)
