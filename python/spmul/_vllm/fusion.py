"""Adds vLLM's own norms, which are still whole operators at this stage, to what `torch.compile` fuses.

An all-reduce or a LoRA update after a product is a node between it and the norm, so those are left as they are.
"""

import operator

import torch
from torch.fx import Node

from spmul._core.modules import untraced
from spmul._vllm import norm
from spmul.torch import _ops
from spmul.torch._fusion.nodes import call_of, insert, replace, update, value_of
from spmul.torch._fusion.rewriting import FusionPass, can_add


def _is_plain(node: Node, name: str, arguments: int) -> bool:
    """Whether it is that operator of vLLM's, with none of its later options."""
    options = (*node.args[arguments:], *node.kwargs.values())
    return str(node.target) == f"vllm_ir.{name}.default" and len(node.args) >= arguments and set(options) <= {None}


def fuse_residual(product: Node) -> None:
    """Splits `fused_add_rms_norm`. The norm then reads one tensor in place of two, and does not write their sum."""
    if len(product.users) != 1 or not _is_plain(both := next(iter(product.users)), "fused_add_rms_norm", 4):
        return
    _, residual, weight, epsilon = both.args[:4]
    if both.args[0] is product and can_add(product, residual):
        update(product, residual=residual)
        results = insert(both, torch.ops.vllm_ir.rms_norm.default, product, weight, epsilon), product
        for result in list(both.users):
            replace(result, results[1 if result.args[1] == 1 else 0])


def _type_read_by(user: Node, x: Node) -> torch.dtype | None:
    """The type in which a product takes `x`, if that is its input and no other operand."""
    if user.target is not _ops.fused_linear or x in user.args[1:]:
        return None
    call = call_of(user)
    return value_of(x).dtype if call.scale is None else call.dtype


def overlap_norm(node: Node) -> None:
    """Gives our own kernel a norm that only packed layers of one type read."""
    (x, weight, epsilon), like = node.args[:3], value_of(node)
    dtype, *others = {_type_read_by(user, node) for user in node.users}
    if dtype is None or others or not isinstance(weight, Node) or not norm.takes(like, value_of(weight)):
        return
    results = insert(node, torch.ops.spmul.rms_norm.default, x, weight, epsilon, dtype)
    if dtype.itemsize == 1:
        scales = insert(node, operator.getitem, results, 1)
        for product in list(node.users):
            update(product, input_scale=scales, out_dtype=like.dtype)
    replace(node, insert(node, operator.getitem, results, 0))


class ServingPass(FusionPass):
    def fuse_inputs(self, products: list[Node]) -> None:
        for product in products:
            fuse_residual(product)
        for x in dict.fromkeys(call_of(product).x for product in products):
            if _is_plain(x, "rms_norm", 3):
                overlap_norm(x)
        super().fuse_inputs(products)

    def is_generated(self, node: Node) -> bool:
        return str(node.target).startswith("vllm_ir.") or super().is_generated(node)


@untraced
def install() -> bool:
    ServingPass.install()
    return True
