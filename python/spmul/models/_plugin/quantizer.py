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
from spmul._io.expert_names import SPELLINGS
from spmul._io.model_folder import Form
from spmul._io.safetensors_file import read_headers
from spmul.models._plugin.checkpoint import Checkpoint
from spmul.models._plugin.experts import Stack
from spmul.models._plugin.placement import Place, find_places
from spmul.models._plugin.stored_experts import find_stacks
from spmul.torch import SparseLinear
from spmul.torch._model_layers import Layers
from spmul.torch._stacks import DenseStack

# What may follow a layer's name in a checkpoint, of either version or of compressed-tensors, besides its bias.
_PARTS = r"\.(weight|bitmask|compressed|shape|levels|scales|quantization|\w+_scale|\w+_zero_point)$"
_RESERVE = "_reserve_"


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
        self._stacks = [
            (stored, form)
            for stored in find_stacks(model, weight_conversions, checkpoint)
            if (self.quantization_config.pack or stored.is_coded) and (form := stored.form())
        ]
        stacked = {name for stored, _ in self._stacks for name in stored.weights}
        for name, place in find_places(model, weight_conversions, checkpoint).items():
            is_wanted = self.quantization_config.pack or checkpoint.is_coded(name)
            if place.layer is not None and is_wanted and (form := checkpoint.form(name, place.transposed)):
                self._taken[name] = place.layer, form, place.transposed
            elif checkpoint.is_coded(name) and name not in stacked:
                expanded[name] = place
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        for name, (layer, form, transposed) in self._taken.items():
            self._reserve(name, layer, form, transposed)
        for stored, form in self._stacks:
            stack = stored.stack
            self._set_aside(model.get_submodule(stack.path), stack.projection, stack.name, form)
        self._expand(expanded)
        self._ignored = model._keys_to_ignore_on_load_unexpected
        names = [*self._taken, *expanded, *(layer for layer, _, _ in self._taken.values())]
        patterns = _patterns(names, model.base_model_prefix)
        patterns += [_stack_pattern(stored.stack, model.base_model_prefix) for stored, _ in self._stacks]
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), *patterns}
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
        self._set_aside(layer, "weight", f"{layer_name}.weight", form)

    def _set_aside(self, owner: nn.Module, attribute: str, name: str, form: Form) -> None:
        weight = owner.get_parameter(attribute)
        dtype = self._type_of(name, weight.dtype)
        delattr(owner, attribute)
        # No parameter, but `_init_weights` reads it.
        setattr(owner, attribute, torch.empty(weight.shape, dtype=dtype, device="meta"))
        bits = form.bits or (8 if form.quantize else 8 * dtype.itemsize)
        size = weight.numel() * (bits + 2) // 16  # Half of the values, and a bit of metadata for each weight.
        reserve = torch.empty(size, dtype=torch.uint8, device="meta")
        owner.register_buffer(_RESERVE + attribute, reserve, persistent=False)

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
            if (device := _release(old, "weight")) is None:
                continue
            dtype = old.weight.dtype
            del old.weight
            if self.quantization_config.pack:
                _swap(layers, layer, self._checkpoint.layer(name, form, transposed, dtype, device))
            else:
                old.weight = nn.Parameter(self._checkpoint.dense(name, transposed, dtype).to(device, dtype))
        self._read_stacks(model, layers)
        forms = {name.removesuffix(".weight"): form for name, (_, form, _) in self._taken.items()}
        forms |= {layer: form for stored, form in self._stacks for layer in stored.layers or stored.stack.layers()}
        if forms and self.quantization_config.pack:
            model.config.quantization_config = model_folder.describe(forms)
        return model

    def _read_stacks(self, model: Any, layers: Layers) -> None:
        """Every reserve goes first, since the first stack of a mixture replaces the module that holds both."""
        devices = [_release(model.get_submodule(each.stack.path), each.stack.projection) for each, _ in self._stacks]
        for (stored, form), device in zip(self._stacks, devices, strict=True):
            old: Any = layers[stored.stack.name]
            assert device is not None
            if self.quantization_config.pack:
                _swap(layers, stored.stack.name, stored.layer(form, old.weight.dtype, device))
            else:
                weight = stored.dense(old.weight.dtype).to(device, old.weight.dtype)
                setattr(old.experts, old.projection, nn.Parameter(weight))


def _release(owner: nn.Module, attribute: str) -> torch.device | None:
    """Drops a weight's reserve, if it has one, and tells where that was put."""
    name = _RESERVE + attribute
    owner._non_persistent_buffers_set.discard(name)
    getattr(getattr(owner, "_hf_hook", None), "original_devices", {}).pop(name, None)
    reserve = owner._buffers.pop(name, None)
    return None if reserve is None else reserve.device


def _stack_pattern(stack: Stack, base_prefix: str) -> str:
    """What matches its experts' tensors, before transformers has given them the stack's name or after."""
    path = re.escape(stack.path.removeprefix(f"{base_prefix}."))
    words = "|".join(word for spelling in SPELLINGS for word in spelling[stack.projection])
    return rf"(^|\.){path}\.(\d+\.({words}){_PARTS}|{stack.projection}(_scale|_zero_point)?$)"


def _patterns(names: Collection[str], base_prefix: str) -> list[str]:
    """What matches these layers' tensors, with the base model's prefix or without."""
    stems = {re.escape(name.removesuffix(".weight").removeprefix(f"{base_prefix}.")) for name in names}
    return [rf"(^|\.)({'|'.join(stems)}){_PARTS}"] if stems else []


def _swap(layers: Layers, name: str, new: SparseLinear) -> None:
    """A model that is spread over several devices has Accelerate's hooks, which must move to the new layer."""
    old = layers[name]
    path = name.rpartition(".")[0] if isinstance(old, DenseStack) else name
    hook = getattr(layers[path], "_hf_hook", None)
    if hook is None:
        layers.replace(name, new.eval())
        return
    from accelerate.hooks import add_hook_to_module, remove_hook_from_module

    remove_hook_from_module(layers[path])
    layers.replace(name, new.eval())
    hook.offload_buffers = False  # The offloaded files do not hold the packed weight.
    add_hook_to_module(layers[path], hook)


def register() -> None:
    register_quantization_config(model_folder.METHOD)(SpmulConfig)
    register_quantizer(model_folder.METHOD)(SpmulQuantizer)
