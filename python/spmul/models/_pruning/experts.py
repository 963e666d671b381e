"""Shows a block's stacked experts as a linear layer each, so that each is pruned on the tokens routed to it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from spmul.models._pruning.blocks import linear_layers, weight_of
from spmul.models._pruning.calls import Call
from spmul.models._pruning.inputs import Inputs, observe
from spmul.torch import SparseExperts, _sources
from spmul.torch._stacks import DenseStack, dense_stacks, projections

# With as many tokens as inputs a Hessian is only just invertible, and pruning would fit its noise.
_TOKENS_PER_INPUT = 2


class _Unstacked(nn.ModuleList):
    """Its layers' parameters are views of the stack and of its biases."""

    def __init__(self, stack: DenseStack) -> None:
        super().__init__()
        biases = getattr(stack.experts, f"{stack.projection}_bias", None)
        for index, weight in enumerate(weight_of(stack)):
            self.append(layer := nn.Linear(weight.shape[1], len(weight), False, "meta"))
            layer.weight = nn.Parameter(weight, requires_grad=False)
            if biases is not None:
                layer.bias = nn.Parameter(biases.detach()[index], requires_grad=False)

    def forward(self, rows: Tensor, ends: Tensor, _: object) -> Tensor:
        *groups, later = rows.tensor_split(ends.tolist())
        outputs = torch.cat([layer(group) for layer, group in zip(self, groups, strict=True)])
        return functional.pad(outputs, (0, 0, 0, len(later)))


@contextlib.contextmanager
def unstacked(block: nn.Module) -> Iterator[None]:
    """Meanwhile, expert 3 of the stack `experts.down_proj` is the layer `experts.down_proj.3`."""
    with contextlib.ExitStack() as undo:
        for name, module in list(block.named_modules()):
            if (stacks := dense_stacks(module)) and not any(map(_sources.obstacle, stacks.values())):
                experts = SparseExperts(module)
                for projection, stack in stacks.items():
                    experts._replace(projection, _Unstacked(stack))
                block.set_submodule(name, experts)
                undo.callback(block.set_submodule, name, module)
        yield


def matrices(block: nn.Module, names: Collection[str]) -> dict[str, nn.Module]:
    """The named layers of an unstacked block, with each stack's experts in its place."""
    return {name: layer for name, layer in linear_layers(block).items() if name in names or _owner(name) in names}


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def observe_routed(
    block: nn.Module, layers: Mapping[str, nn.Module], calls: Sequence[Call], *, correlations: bool
) -> tuple[dict[str, Inputs], dict[str, int]]:
    """`observe`, for an unstacked block. It also gives the layers of experts that got too few tokens, and how many.

    Such an expert is run on a sample of all its mixture's tokens too, until it has enough. Other experts' statistics
    would not do: the inputs of its second product are its own features.
    """
    mixtures = {name: module for name, module in block.named_modules() if isinstance(module, SparseExperts)}
    samples: dict[nn.Module, list[Tensor]] = {experts: [] for experts in mixtures.values()}
    random = torch.Generator().manual_seed(0)

    def drawn(rows: Tensor, count: int) -> Tensor:
        return rows[torch.randperm(len(rows), generator=random)[:count].to(rows.device)].float()

    def keep_some(experts: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        tokens = args[0] if args else kwargs["hidden_states"]
        samples[experts].append(drawn(tokens, math.ceil(_enough(experts) / len(calls))))

    with contextlib.ExitStack() as hooks:
        for experts in samples:
            hooks.enter_context(experts.register_forward_pre_hook(keep_some, with_kwargs=True))
        inputs = observe(block, layers, calls, correlations=correlations)
    rare = {}
    for path, experts in mixtures.items():
        for index in range(experts.num_experts if samples[experts] else 0):
            first, second = (f"{path}.{projection}.{index}" for projection in projections(experts))
            count = next((inputs[name].count for name in (first, second) if name in inputs), 0)
            if count >= _enough(experts) or layers.keys().isdisjoint((first, second)):
                continue
            tokens = drawn(torch.cat(samples[experts]), _enough(experts) - count)
            for name, rows in (first, tokens), (second, experts._apply_gate(block.get_submodule(first)(tokens))):
                if name in layers:
                    inputs.setdefault(name, Inputs(rows.shape[1], rows.device, correlations=correlations)).add(rows)
                    rare[name] = count
    return inputs, rare


def expert_of(name: str) -> str:
    """`experts.3` for the layer `experts.down_proj.3`."""
    return f"{_owner(_owner(name))}.{name.rpartition('.')[2]}"


def _enough(experts: Any) -> int:
    return _TOKENS_PER_INPUT * max(int(getattr(experts, name)[0].in_features) for name in projections(experts))
