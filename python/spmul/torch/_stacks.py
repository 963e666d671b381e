"""A mixture's experts as transformers' experts interface holds them: each projection is one stack of all their weights.

The interface is known by its attributes, to spare the import.
"""

import re
from typing import Any

from torch import Tensor, nn

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "_apply_gate")
_ROUTER = re.compile(r"(\w+_)?(gate|router)")


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, name) for name in _INTERFACE)


def projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class DenseStack(nn.Module):
    """Shows one projection of `experts` as a layer, whose weight is [experts, out, in] unless it is transposed."""

    experts: Any
    bias = None  # It stays with the experts when the stack is replaced.

    def __init__(self, experts: Any, projection: str) -> None:
        super().__init__()
        self.projection, self._is_transposed, self.training = projection, experts.is_transposed, experts.training
        self.weight = getattr(experts, projection)
        vars(self)["experts"] = experts  # Not as a child, whose tensors would count as this layer's.


def dense_stacks(module: nn.Module) -> dict[str, DenseStack]:
    """The projections of `module` that are plain stacks. There are none unless it is a mixture's experts."""
    names = projections(module) if is_experts(module) else ()
    weights = {name: getattr(module, name, None) for name in names}
    return {name: DenseStack(module, name) for name, w in weights.items() if isinstance(w, Tensor) and w.ndim == 3}


def layer_named(model: nn.Module, name: str) -> nn.Module:
    """`get_submodule`, which also finds a dense stack."""
    path, _, last = name.rpartition(".")
    stacks = dense_stacks(model.get_submodule(path))
    return stacks[last] if last in stacks else model.get_submodule(name)


def obstacle(experts: nn.Module) -> str | None:
    """Why the experts may compute something other than what the interface says."""
    own = {name + suffix for name in projections(experts) for suffix in ("", "_bias")}
    tensors = (name for name, _ in (*experts.named_parameters(), *experts.named_buffers()))
    if any(name.partition(".")[0] not in own for name in tensors):
        return "its experts hold more than weights and biases"
    if getattr(experts, "has_post_expert_norm", False):
        return "its experts normalize their outputs"
    if not hasattr(type(experts).forward, "__wrapped__") and not hasattr(experts, "_formula"):
        return "its experts have a forward method of their own"
    return None


def routers(model: nn.Module) -> set[str]:
    """The modules beside a mixture's experts that choose or weigh them, and all inside those."""
    return {
        inner
        for path, mixture in model.named_modules()
        if any(map(is_experts, mixture.children()))
        for name, child in mixture.named_children()
        if _ROUTER.fullmatch(name)
        for inner, _ in child.named_modules(prefix=f"{path}.{name}".lstrip("."))
    }
