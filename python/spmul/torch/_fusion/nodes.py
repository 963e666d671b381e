"""Reads and edits the nodes of Inductor's graph. Each has a fake tensor that describes its value."""

from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spmul.torch._ops import FusedLinear

aten: Any = torch.ops.aten
CONVERT: Any = torch.ops.prims.convert_element_type.default
COPIES = (aten.clone.default, aten.alias.default)  # What dropout leaves in evaluation mode.


def value_of(node: Node) -> Tensor:
    return node.meta["val"]  # type: ignore[no-any-return]


def call_of(product: Node) -> Any:
    """The arguments by name. Each tensor among them is a node."""
    arguments: Any = product.args
    named: Any = product.kwargs
    return FusedLinear(*arguments, **named)


def update(product: Node, **arguments: Any) -> None:
    product.args, product.kwargs = tuple(call_of(product)._replace(**arguments)), {}
    product.meta.pop("eager_input_vals", None)


def insert(before: Node, target: Any, *arguments: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    fakes: Any = map_arg(arguments, value_of)
    mode: Any = detect_fake_mode(fakes)
    with mode, enable_python_dispatcher():
        node.meta["val"] = target(*fakes)
    return node


def replace(old: Node, new: Node) -> None:
    """Erases `old`, and the steps that only it needed."""
    old.replace_all_uses_with(new)
    unused = [old]
    for node in unused:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        unused += [each for each in inputs if not each.users and each.op == "call_function" and each is not new]


def is_pointwise(node: Node) -> bool:
    return node.target is CONVERT or torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_laid_out_as(node: Node, like: Tensor) -> bool:
    """Whether the value has the type, device, shape and strides of `like`, whatever the dynamic sizes are."""
    tensor = node.meta.get("val")
    if not isinstance(tensor, Tensor) or tensor.ndim != like.ndim or tensor.dtype != like.dtype:
        return False
    return tensor.device == like.device and all(
        statically_known_true(tensor.size(axis) == size)
        and (statically_known_true(size == 1) or statically_known_true(tensor.stride(axis) == like.stride(axis)))
        for axis, size in enumerate(like.shape)
    )
