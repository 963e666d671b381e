"""Keeps `Trainer` from leaving 2:4 layers as they are, when it trains and when it resumes."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key
from transformers.trainer_callback import DefaultFlowCallback

from spmul._core.errors import ArgumentError
from spmul._io.expert_names import LAYER
from spmul._io.model_folder import BITMASK, SCALE, WEIGHT
from spmul.models._plugin.experts import stacks_of
from spmul.models._plugin.placement import renamings_and_converters
from spmul.torch import SparseLinear


def _has_adapter(model: nn.Module) -> bool:
    by_peft = any(getattr(module, "peft_config", None) for module in model.modules())
    return by_peft or any("lora" in name.lower() for name, _ in model.named_parameters())


def check_trainable(model: nn.Module) -> None:
    layers = [module for module in model.modules() if isinstance(module, SparseLinear)]
    if layers and not any(layer.trainable for layer in layers) and not _has_adapter(model):
        raise ArgumentError(
            f"the model's {len(layers)} 2:4 layers are frozen, so training would change none of them; "
            "use spmul.models.load(..., trainable=True) or spmul.torch.sparsify(model, trainable=True), "
            "or attach a LoRA adapter with PEFT"
        )


def _in_own_names(model: Any, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A checkpoint has the published names. Trainer loads it as it is, and only warns of those that do not match."""
    modules = dict(model.named_modules(remove_duplicate=False))
    strangers = {name for name in state if name.rpartition(".")[0] not in modules}
    if not strangers or not any(isinstance(module, SparseLinear) for module in modules.values()):
        return state
    rules, _ = renamings_and_converters(get_model_conversion_mapping(model))
    names = {name: rename_source_key(name, rules, [])[0] for name in sorted(strangers)}
    names = {old: new for old, new in names.items() if new.rpartition(".")[0] in modules or LAYER.match(new)}
    return _with_stacks(model, {names.get(name, name): value for name, value in state.items()}) if names else state


def _with_stacks(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Joins the experts' layers, in place."""
    for name, stack in stacks_of(model).items():
        if not (layers := stack.layers_among(state, stack.path)):
            continue
        state.pop(name, None)
        for part in (WEIGHT, BITMASK, SCALE):
            keys = [f"{layer}.{part}" for layer in layers]
            if all(key in state for key in keys):
                is_dense = part == WEIGHT and f"{layers[0]}.{BITMASK}" not in state
                rows = stack.joined([state.pop(key) for key in keys])
                state[name if is_dense else f"{name}.{part}"] = rows.mT if is_dense and stack.is_transposed else rows
            elif any(key in state for key in keys):
                raise ArgumentError(
                    f"the state has only some experts of '{name}'; open its folder with from_pretrained"
                )
    return state


def register() -> None:
    _check_when_training_begins()
    load_state_dict = PreTrainedModel.load_state_dict

    def load(self: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return load_state_dict(self, _in_own_names(self, state_dict), *args, **kwargs)

    PreTrainedModel.load_state_dict = load


def _check_when_training_begins() -> None:
    """Every Trainer has this callback. Checking when training begins leaves `evaluate` and `predict` free."""
    on_train_begin = DefaultFlowCallback.on_train_begin

    def checked(*args: Any, **kwargs: Any) -> Any:
        if isinstance(model := kwargs.get("model"), nn.Module):
            check_trainable(model)
        return on_train_begin(*args, **kwargs)

    DefaultFlowCallback.on_train_begin = checked
