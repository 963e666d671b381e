"""Makes `save_pretrained` write a version 2 folder for any model with 2:4 layers.

A quantizer's own hook would not do: a model from `sparsify` has no quantizer, and neither has a part of a loaded one.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from spmul._io import model_folder
from spmul._io.expert_names import LAYER
from spmul._io.model_folder import BITMASK, MIN_INPUTS, SCALE, WEIGHT, Form
from spmul._structured.formats import two_four
from spmul.models._plugin.experts import stacks_of, tripwires
from spmul.torch import SparseLinear
from spmul.torch._folder import form_of
from spmul.torch._options import require_pruned
from spmul.torch._sources import is_transposed


def _take_parts(state: dict[str, Any], name: str, layer: SparseLinear) -> dict[str, Tensor]:
    """Removes a layer's weight from the state. Under FSDP only the state that was gathered holds all of it."""
    if f"{name}.mask" in state:
        weight = torch.where(state.pop(f"{name}.mask"), state.pop(f"{name}.weight").detach(), 0)
        weight = (weight.mT if is_transposed(layer) else weight).contiguous()
        require_pruned(weight)  # The mask may have been edited, and `encode` would garble a third value.
        values, bitmask = two_four.encode(weight)
        return {WEIGHT: values, BITMASK: bitmask}
    format = layer._storage.options.format
    names = {"weight_scale": SCALE, **format.FOLDER_NAMES}
    found = {key: state.pop(f"{name}.{key}") for key in {*names, *format.PARTS} if f"{name}.{key}" in state}
    # The copies are plain tensors, and differ for a layer that is used twice, as safetensors needs.
    return {part: found[key].clone() for key, part in names.items() if key in found}


def _folder_state(model: Any, layers: Mapping[str, SparseLinear], state: dict[str, Any]) -> dict[str, Form]:
    """Puts the layers' tensors in the folder's form, in place."""
    forms: dict[str, Form] = {}
    stacks, packed_stacks = stacks_of(model), []
    for name, layer in layers.items():
        if not (parts := _take_parts(state, name, layer)):
            continue
        if layer.in_features < MIN_INPUTS:
            dense = layer.to_dense().mT.contiguous() if is_transposed(layer) else layer.to_dense()
            state[name if name in stacks else f"{name}.weight"] = dense
        elif stack := stacks.get(name):
            state |= stack.as_layers(parts, stack.layers())
            forms |= dict.fromkeys(stack.layers(), form_of(layer))
            packed_stacks.append(stack)
        else:
            state |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
            forms[name] = form_of(layer)
    state |= tripwires(packed_stacks, forms)
    return forms


def _original_names(model: Any, forms: Mapping[str, Form], state: Mapping[str, Any]) -> dict[str, str] | None:
    """What the model's published checkpoints call these layers, as vLLM expects and as transformers saves by default.

    None if transformers would do more than rename them: it cannot merge, split or permute packed tensors. So too if a
    rule for some other layer would give an expert's a name by which no loader knows it.
    """
    probes = {name: torch.empty_like(t, device="meta") for name, t in state.items() if isinstance(t, Tensor)}
    try:
        saved_as = {id(tensor): name for name, tensor in revert_weight_conversion(model, dict(probes)).items()}
    except (AttributeError, RuntimeError, ValueError):
        return None
    names, modules = {}, dict(model.named_modules(remove_duplicate=False))
    for name, form in forms.items():
        names[name] = saved_as.get(id(probes[f"{name}.{WEIGHT}"]), "").removesuffix(f".{WEIGHT}")
        if any(saved_as.get(id(probes[f"{name}.{part}"])) != f"{names[name]}.{part}" for part in form.parts(0)):
            return None
        if name not in modules and not LAYER.fullmatch(names[name]):
            return None
    return names


def _note_layers(model: Any, forms: Mapping[str, Form]) -> None:
    """A part such as CLIP's text model loads with its own config alone, so each part with 2:4 layers gets the note."""
    parts: list[Any] = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for part in parts:
        note = getattr(part.config, "quantization_config", None)
        if isinstance(note, dict) and note.get("quant_method") == model_folder.METHOD:
            del part.config.quantization_config
    for part in parts:
        if forms and any(isinstance(module, SparseLinear) for module in part.modules()):
            part.config.quantization_config = model_folder.describe(forms)


def register() -> None:
    save_pretrained = PreTrainedModel.save_pretrained
    signature = inspect.signature(save_pretrained)

    @functools.wraps(save_pretrained)
    def save(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_hf_peft_config_loaded", False):  # Only the adapter is saved.
            return save_pretrained(self, *args, **kwargs)
        call, forms = signature.bind(self, *args, **kwargs), {}
        options, modules = call.arguments, self.named_modules(remove_duplicate=False)
        if layers := {name: module for name, module in modules if isinstance(module, SparseLinear)}:
            given = options.get("state_dict")
            state = options["state_dict"] = dict(self.state_dict() if given is None else given)
            forms = _folder_state(self, layers, state)
            names = _original_names(self, forms, state) if options.get("save_original_format", True) else None
            options["save_original_format"] = names is not None
            forms = {(names or {}).get(name, name): form for name, form in forms.items()}
        _note_layers(self, forms)
        return save_pretrained(*call.args, **call.kwargs)

    PreTrainedModel.save_pretrained = save
