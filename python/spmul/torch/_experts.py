"""The module that stands in for a mixture's experts."""

import copy
from typing import Any

from torch import Tensor, nn

from spmul._core.errors import ArgumentError
from spmul.torch import _routing, _stacks, _tracing
from spmul.torch._stacked_layer import StackedLinear, dense_product

# The activations that the kernels have, by the names of their classes in PyTorch and transformers.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}


class SparseExperts(nn.Module):
    """The experts of a transformers model, with a `StackedLinear` for each projection that is 2:4.

    `sparsify` makes it from their module, whose biases and dense projections it keeps under their own names.
    """

    __module__ = "spmul.torch"  # What pickles record must last.

    has_gate: bool
    is_transposed: bool
    num_experts: int
    _formula: Any  # The model's own module with no weights, for what it does between the two products.

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        if not _stacks.is_experts(experts):
            raise ArgumentError(f"experts is a {type(experts).__name__}; expected the experts of a transformers model")
        public = {name: value for name, value in vars(experts).items() if not name.startswith("_")}
        vars(self).update({name: value for name, value in public.items() if name != "forward"})  # A hook leaves one.
        self._parameters.update(experts._parameters)
        self.num_experts = len(experts.down_proj)  # type: ignore[arg-type]
        vars(self)["_formula"] = formula = copy.copy(experts)
        formula._parameters = {}
        for name in ("forward", *_stacks.projections(experts)):
            vars(formula).pop(name, None)
        has_usual_gate = not self.has_gate or self._formula._apply_gate.__name__ == "_default_apply_gate"
        self._activation = _ACTIVATIONS.get(type(self._formula.act_fn).__name__) if has_usual_gate else None

    def _apply_gate(self, sums: Tensor) -> Tensor:
        hidden: Tensor = self._formula._apply_gate(sums) if self.has_gate else self._formula.act_fn(sums)
        return hidden

    def _replace(self, projection: str, layer: nn.Module) -> None:
        """`layer` takes the sorted rows, their groups' ends and the biases."""
        delattr(self, projection)
        self.add_module(projection, layer)

    def _project(self, projection: str, rows: Tensor, ends: Tensor, *epilogue: object) -> Tensor:
        layer, bias = getattr(self, projection), getattr(self, f"{projection}_bias", None)
        if isinstance(layer, Tensor):
            return dense_product(rows, layer.mT if self.is_transposed else layer, ends, bias)
        return layer(rows, ends, bias, *epilogue)  # type: ignore[no-any-return]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For [tokens, hidden], the sum of each token's chosen experts' outputs, times their weights."""
        tokens = hidden_states.to(_tracing.autocast_type(hidden_states) or hidden_states.dtype)
        rows, ends, places = _routing.sort_by_expert(tokens, top_k_index, self.num_experts)
        up, down = _stacks.projections(self)
        if self._activation and type(getattr(self, up)) is StackedLinear:  # An adapter must see the sums.
            hidden = self._project(up, rows, ends, self._activation, self.has_gate)
        else:
            hidden = self._apply_gate(self._project(up, rows, ends)).to(rows.dtype)
        return _routing.weighted_sum(self._project(down, hidden, ends), places, top_k_weights).to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The dense model's state has a stack under the name that is now its layer's."""
        for key in (prefix + name for name in self._modules if prefix + name in state_dict):
            state_dict[f"{key}.weight"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
