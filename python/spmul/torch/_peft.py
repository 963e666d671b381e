"""PEFT takes a SparseLinear for the nn.Linear that it is. It has no plug-ins, so a hook learns when it wraps one."""

from torch import nn

from spmul._core.errors import ArgumentError
from spmul.torch._layer import SparseLinear


def note_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(child, SparseLinear):
        # An adapter that was made for the dense Conv1D reads its weight as [in, out], and any other as [out, in].
        transposed = bool(vars(parent).get("fan_in_fan_out")) if name == "base_layer" else None
        if transposed is not None or child._is_transposed_for_adapter is not None:
            child._is_transposed_for_adapter = transposed
    is_saved_whole = name == "original_module" and hasattr(type(parent), "unload_and_optionally_merge_module")
    inside = child.modules() if is_saved_whole and child is not None else ()
    if any(isinstance(module, SparseLinear) and not module.trainable for module in inside):
        raise ArgumentError(
            "modules_to_save names a packed layer, whose weight would not be trained; "
            "leave it dense, or make it trainable with sparsify(model, trainable=True)"
        )
