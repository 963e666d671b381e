"""Muon for matrices whose 2:4 masks may move, and Adam for vectors and embeddings.

Parameters of one shape and form are updated as one stack, since a kernel for each would leave a GPU idle. Muon needs
whole matrices, so under FSDP2 each stack's state lives in one process, which gathers its gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import spmul
from spmul.models._recovery.ranks import Ranks
from spmul.models._recovery.rounding import Form

# A stack's temporaries take about 30 bytes for each element.
_STACK_ELEMENTS = 1 << 25
_MOMENTUM = 0.9
_DRIFT_RATE = 0.02
_SQUARES_RATE = 0.02
# A pruned weight follows its gradient while it decays, so only a steady gradient lifts it over a kept one.
_PRUNED_DECAY = 0.01
_STEPS_BETWEEN_MOVES = 10
# Keller Jordan's coefficients (2024), which bring singular values near 1 in five steps.
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 5
# Biases, and the gains of some norms, start near zero and must still move.
_SMALLEST_VECTOR_UNIT = 0.1
# A rare word's row gets few gradients, and Adam would follow each as far as a steady one.
_TABLE_STEP = 0.7
_TINY = 1e-30


@dataclass
class Stack:
    names: list[str]
    parameters: list[nn.Parameter]
    form: Form
    owner: int
    state: dict[str, Tensor] = field(default_factory=dict)
    """Is empty in other processes. "best" is on the host."""

    def start(self, weights: Tensor) -> None:
        master = weights.to(torch.float32, copy=True)
        size = master.square().flatten(1).mean(1).sqrt()
        best = weights.to("cpu", self.form.dtype, copy=True)
        self.state = {"master": master, "momentum": torch.zeros_like(weights), "best": best}
        if weights.ndim == 2:
            self.state |= {"unit": size.clamp(min=_SMALLEST_VECTOR_UNIT)[:, None], "squares": torch.zeros_like(master)}
        elif self.form.is_table:
            self.state |= {"unit": _TABLE_STEP * size[:, None, None], "squares": torch.zeros_like(master)}
        else:
            self.state |= {"unit": size[:, None, None], "squares": torch.zeros_like(master[:, :1])}
        if self.form.is_pruned:
            self.state |= {"mask": _best_two_of_four(master.abs()), "drift": torch.zeros_like(weights)}

    def weights(self) -> Tensor:
        """What the model computes with: masked, and rounded as it will be stored."""
        master = self.state["master"]
        masked = torch.where(self.state["mask"], master, 0) if self.form.is_pruned else master
        return self.form.rounded(masked).contiguous()

    def update(self, gradient: Tensor, rate: float, step: int, *, may_move: bool) -> None:
        state = self.state
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        share = max(_SQUARES_RATE, 1 / (step + 1))
        if gradient.ndim == 2 or self.form.is_table:
            state["squares"].lerp_(gradient.float().square(), share)
            # Of noise, the momentum keeps a quarter.
            direction = 4 * state["momentum"] / (state["squares"] + _TINY).sqrt()
            state["master"].addcmul_(direction, state["unit"], value=-rate)
            return
        # A column's gradients grow with its input. Some inputs are a thousand times the rest, and need small steps.
        state["squares"].lerp_(_norm(gradient, 1).square(), share)
        columns = (state["squares"] + _TINY).sqrt()
        columns = (columns / columns.median(2, keepdim=True).values).clamp(min=0.5)
        if self.form.is_pruned:
            direction = self._pruned_direction(gradient, columns)
        else:
            direction = _orthogonalized(_balanced(state["momentum"], columns))
        state["master"].addcmul_(direction, state["unit"] / columns, value=-rate)
        if self.form.is_pruned and may_move and (step + 1) % _STEPS_BETWEEN_MOVES == 0:
            state["mask"] = _best_two_of_four(state["master"].abs() * columns)

    def _pruned_direction(self, gradient: Tensor, columns: Tensor) -> Tensor:
        """Muon mixes a matrix's entries, so the pruned ones need care.

        Their gradient does not vanish at the optimum, and mixed in, it would push the kept weights away from there.
        Masking it is no better: that scatters the few steep directions that Muon is meant to find. So only its slow
        average, the drift, is taken out.
        """
        master, mask, momentum, drift = (self.state[name] for name in ("master", "mask", "momentum", "drift"))
        drift.lerp_(gradient, _DRIFT_RATE)
        kept = _orthogonalized(_balanced(torch.where(mask, momentum, momentum - drift), columns))
        master.addcmul_(master, ~mask, value=-_PRUNED_DECAY)
        return torch.where(mask, kept, _balanced(momentum, columns))


def _stacked(tensors: list[Tensor]) -> Tensor:
    """Each expert of a mixture's parameter is a matrix of its own."""
    return torch.cat(tensors) if tensors[0].ndim == 3 else torch.stack(tensors)


def _norm(values: Tensor, dim: int | tuple[int, int]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(values, dim=dim, keepdim=True, dtype=torch.float32)
    return norm


def _balanced(matrices: Tensor, columns: Tensor) -> Tensor:
    """Divides by the columns' sizes, and gives each row a root mean square of 1."""
    scaled = matrices / columns.to(matrices.dtype)
    return scaled.div_((_norm(scaled, 2) / matrices.shape[2] ** 0.5 + _TINY).to(matrices.dtype))


def _orthogonalized(matrices: Tensor) -> Tensor:
    """The same singular vectors, with even singular values and a root mean square near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalized(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    matrices = matrices / (_norm(matrices, (1, 2)) + _TINY).to(matrices.dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices.mul_(matrices.shape[2] ** 0.5)


def _best_two_of_four(scores: Tensor) -> Tensor:
    mask: Tensor = spmul.prune(scores + _TINY) != 0
    return mask


class Optimizer:
    """Trains the parameters that `forms` names, and remembers the best that they have been."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, forms: Mapping[str, Form], ranks: Ranks) -> None:
        self._ranks = ranks
        self.stacks: list[Stack] = []
        alike: dict[tuple[Form, torch.Size, torch.dtype], list[str]] = defaultdict(list)
        for name, form in forms.items():
            parameter = model.get_parameter(name)
            alike[form, parameter.shape, parameter.dtype].append(name)
        loads = [0] * ranks.size
        for (form, shape, _), names in alike.items():
            count = max(1, _STACK_ELEMENTS // shape.numel())
            for members in (names[first : first + count] for first in range(0, len(names), count)):
                stack = Stack(members, [model.get_parameter(name) for name in members], form, loads.index(min(loads)))
                loads[stack.owner] += len(members) * shape.numel()
                weights = _stacked([ranks.gathered(parameter) for parameter in stack.parameters])
                if stack.owner == ranks.rank:
                    stack.start(weights)
                self.stacks.append(stack)

    @torch.no_grad()
    def step(self, rate: float, step: int, *, may_move: bool) -> None:
        """Moves each weight by about `rate` of a typical one's size, and clears the gradients."""
        gradients = []
        for stack in self.stacks:
            parts = (torch.zeros_like(each) if each.grad is None else each.grad for each in stack.parameters)
            gradient = _stacked([self._ranks.gathered(part) for part in parts])
            if stack.state:
                gradients.append((stack, gradient))
            for parameter in stack.parameters:
                parameter.grad = None
        while gradients:
            stack, gradient = gradients.pop()
            stack.update(gradient, rate, step, may_move=may_move)
        self.assign()

    @torch.no_grad()
    def assign(self) -> None:
        """Gives the model its weights."""
        for stack in self.stacks:
            self._ranks.assign(stack.parameters, self._shared(stack, stack.weights() if stack.state else None))

    def keep_as_best(self) -> None:
        for stack in self.stacks:
            if stack.state:
                stack.state["best"].copy_(stack.weights())

    def best(self) -> Iterator[tuple[str, Tensor]]:
        for stack in self.stacks:
            yield from zip(stack.names, self._shared(stack, stack.state.get("best")).cpu(), strict=True)

    def _shared(self, stack: Stack, weights: Tensor | None) -> Tensor:
        shape, device = stack.parameters[0].shape, self._ranks.device
        if weights is None:
            weights = torch.empty(len(stack.names), *shape, dtype=stack.form.dtype, device=device)
        weights = weights.view(len(stack.names), *shape)
        return weights if self._ranks.size == 1 else self._ranks.broadcast(weights.to(device), stack.owner)
