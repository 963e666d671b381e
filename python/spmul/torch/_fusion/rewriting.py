"""The pass itself."""

import inspect
import operator
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from spmul.torch import _ops
from spmul.torch._fusion import activations, tokens
from spmul.torch._fusion.nodes import COPIES, aten, call_of, is_laid_out_as, is_pointwise, replace, update, value_of


def other_factor(node: Node) -> Node | None:
    """The product that multiplies a value in its only use, as one of Llama's gate and `up` does the other.

    Before an 8-bit layer, Inductor's kernel for that step converts its result too, which saves as much.
    """
    if len(node.users) != 1 or (user := next(iter(node.users))).target is not aten.mul.Tensor:
        return None
    other = user.args[user.args[0] is node]
    if not isinstance(other, Node) or other is node or other.target is not _ops.fused_linear:
        return None
    return other if call_of(other).scale is None and is_laid_out_as(other, value_of(node)) else None


def fuse_activation(product: Node) -> None:
    if (match := activations.recognise(product)) is None:
        return
    end, z = match.end, value_of(product)
    # Before any other elementwise step, Inductor has a pass over the values anyway.
    is_before_step = all(is_pointwise(user) and user.target is not aten.add.Tensor for user in end.users)
    if is_before_step and not match.gated and other_factor(end) is None:
        return
    if is_laid_out_as(end, z.new_empty((*z.shape[:-1], z.shape[-1] // 2)) if match.gated else z):
        update(product, activation=match.activation, gated=match.gated)
        product.meta["val"] = value_of(end)
        replace(end, product)


def can_add(product: Node, residual: Any) -> bool:
    """The product stays where it is in the graph, so the residual must be there already."""
    is_ready = isinstance(residual, Node) and residual < product
    return is_ready and call_of(product).residual is None and is_laid_out_as(residual, value_of(product))


def fuse_factor(product: Node) -> None:
    """The later of two products multiplies its result by the earlier one's."""
    factor = other_factor(product)
    if can_add(product, factor) and is_laid_out_as(user := next(iter(product.users)), value_of(product)):
        update(product, residual=factor, residual_is_factor=True)
        replace(user, product)


def fuse_residual(product: Node) -> None:
    y = product
    while len(y.users) == 1 and (user := next(iter(y.users))).target in COPIES:
        y = user
    if len(y.users) != 1 or user.target is not aten.add.Tensor or user.kwargs:
        return
    residual = user.args[user.args[0] is y]
    if can_add(product, residual) and is_laid_out_as(user, value_of(product)):
        update(product, residual=residual)
        replace(user, product)


class FusionPass(CustomGraphPass):
    @classmethod
    def install(cls) -> None:
        """Inductor has one place for such a pass, and the program's own keeps it."""
        if config.post_grad_custom_pre_pass is None or type(config.post_grad_custom_pre_pass) is FusionPass:
            config.post_grad_custom_pre_pass = cls()

    def uuid(self) -> bytes:
        files = [*sorted(Path(__file__).parent.glob("*.py")), inspect.getfile(_ops), inspect.getfile(type(self))]
        return get_hash_for_files(tuple(map(str, files)))

    def __call__(self, graph: Graph) -> None:
        products = graph.find_nodes(op="call_function", target=torch.ops.spmul.linear.default)
        for product in products:
            product.target = _ops.fused_linear
            update(product)
        for product in products:
            fuse_activation(product)
            fuse_factor(product)
            fuse_residual(product)
        self.fuse_inputs(products)

    def fuse_inputs(self, products: list[Node]) -> None:
        """Converts an input to 8 bits in the kernel that computes it, or once for all the layers that read it."""
        readers: dict[tuple[Node, torch.dtype], list[Node]] = {}
        for product in products:
            if (call := call_of(product)).scale is not None and call.input_scale is None:
                readers.setdefault((call.x, call.dtype), []).append(product)
        for (x, dtype), group in readers.items():
            if tokens.can_convert(value_of(x).device, dtype) and (len(group) > 1 or self.is_generated(x)):
                narrow, scale = tokens.quantize(x, dtype, before=group[0])
                for product in group:
                    update(product, x=narrow, input_scale=scale, out_dtype=value_of(x).dtype)

    def is_generated(self, node: Node) -> bool:
        """Whether Inductor writes the node's kernel. After any other, ours converts sooner, as its launches overlap."""
        if node.target is operator.getitem or getattr(node.target, "is_view", False):
            return self.is_generated(node.all_input_nodes[0])
        return is_pointwise(node)
