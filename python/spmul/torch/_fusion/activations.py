"""Recognises an activation or a gate after a product by what it computes.

Models spell one function in many ways, and so do PyTorch's releases. So the steps after the product are run on sample
values, and compared with the kernel's functions. Only smooth steps are followed, and ReLU of the sums themselves: a
clamp or a comparison could change values that lie between the samples.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from spmul._core.activation import ACTIVATIONS, Activation, activate
from spmul._core.arrays.torch_library import LIBRARY
from spmul.torch._fusion.nodes import CONVERT, COPIES, aten, value_of

_SMOOTH = {
    *(getattr(aten, name).default for name in ("neg", "reciprocal", "exp", "erf", "tanh", "sigmoid", "silu", "gelu")),
    *(getattr(getattr(aten, name), kind) for name in ("add", "sub", "mul", "div") for kind in ("Tensor", "Scalar")),
    aten.pow.Tensor_Scalar,
}
_TOLERANCE = 1e-7  # GELU's two forms differ by 1e-4, and the constants in models' code have ten digits.


class Match(NamedTuple):
    end: Node
    activation: str | None
    gated: bool


@functools.cache
def _samples() -> tuple[Tensor, Tensor]:
    """Values for a gate and for what it multiplies."""
    place: Any = {"dtype": torch.float64, "device": "cpu"}
    magnitudes = torch.cat([torch.logspace(-6, 12, 37, **place), torch.linspace(0.1, 8, 80, **place)])
    # Zero leaves no tolerance, so it shows even the tiny constant that guards a logarithm or a division.
    gate = torch.cat([-magnitudes, torch.zeros(1, **place), magnitudes])
    return gate, gate.roll(61)


def _half_read_by(node: Node, product: Node) -> int | None:
    """0 or 1, if the node is that half of the product's last axis."""
    z = value_of(product)
    rows, last = z.shape[-1], (-1, z.ndim - 1)
    if not isinstance(rows, int) or rows % 2 or node.kwargs:
        return None
    if node.target is aten.slice.Tensor and len(node.args) >= 4 and node.args[0] is product and node.args[1] in last:
        bounds: Any = node.args[2:]
        if all(isinstance(bound, int | None) for bound in bounds):
            halves: dict[range, int] = {range(rows // 2): 0, range(rows // 2, rows): 1}
            return halves.get(range(rows)[slice(*bounds)])
    elif node.target is operator.getitem:
        split: Any = node.args[0]
        sizes = {aten.split.Tensor: rows // 2, aten.split_with_sizes.default: [rows // 2] * 2}
        if split.args in [(product, sizes.get(split.target, ()), axis) for axis in last]:
            return int(node.args[1] != 0)
    return None


def _follow(sources: dict[Node, Tensor], dtype: torch.dtype) -> dict[Node, Tensor]:
    """The values of the nodes that depend on the sources alone, each after those of its inputs."""
    values, reached = dict(sources), list(sources)
    for node in reached:
        for user in node.users:
            if user in values or not all(each in values for each in user.all_input_nodes):
                continue
            target: Any = user.target
            if target in COPIES or (target is CONVERT and user.args[1] in (dtype, torch.float32, torch.float64)):
                values[user] = values[node]
            elif target in _SMOOTH or (target is aten.relu.default and any(values[node] is s for s in _samples())):
                arguments, named = map_arg((user.args, user.kwargs), values.__getitem__)
                values[user] = target(*arguments, **named)
            else:
                continue
            reached.append(user)
    return values


def _is_only_way_out(end: Node, product: Node) -> bool:
    """Whether no value from the product's up to `end` is read elsewhere."""
    steps, inputs = {product}, list(end.all_input_nodes)
    for node in inputs:
        if node not in steps:
            steps.add(node)
            inputs += node.all_input_nodes
    return all(user in steps or user is end for step in steps for user in step.users)


def recognise(product: Node) -> Match | None:
    dtype = value_of(product).dtype
    parts = [part for user in product.users for part in (user, *user.users)]
    halves = {part: half for part in parts if (half := _half_read_by(part, product)) is not None}
    with _disable_current_modes():
        gate, up = _samples()
        functions: dict[str | None, Tensor] = {name: activate(gate, Activation(name), LIBRARY) for name in ACTIVATIONS}
        values = _follow({part: (gate, up)[half] for part, half in halves.items()} or {product: gate}, dtype)
        factor = up if halves else 1
        for end, found in reversed(values.items()):
            for name, wanted in (functions | {None: gate} if halves else functions).items():
                is_equal = ((found - wanted * factor).abs() <= _TOLERANCE * (gate * factor).abs()).all()
                if is_equal and value_of(end).dtype == dtype and _is_only_way_out(end, product):
                    return Match(end, name, bool(halves))
    return None
