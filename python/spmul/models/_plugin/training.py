"""Refuses a `Trainer` run that would leave every 2:4 layer as it is."""

from typing import Any

from torch import nn
from transformers.trainer_callback import DefaultFlowCallback

from spmul._core.errors import ArgumentError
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


def register() -> None:
    """Every Trainer has this callback. Checking when training begins leaves `evaluate` and `predict` free."""
    on_train_begin = DefaultFlowCallback.on_train_begin

    def checked(*args: Any, **kwargs: Any) -> Any:
        if isinstance(model := kwargs.get("model"), nn.Module):
            check_trainable(model)
        return on_train_begin(*args, **kwargs)

    DefaultFlowCallback.on_train_begin = checked
