"""Runs a function as the compiler's pass leaves it."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

from spmul.torch import _ops
from spmul.torch._fusion import nodes

PLAIN, RESIDUAL, GATED = (None, False, False), (None, False, True), ("silu", True, False)
FACTOR = (None, False, "factor")


def compiled(function, *operands, **options):
    """The result, and the products, of Inductor's graph after the pass. Generating its code would take too long."""
    products = []

    def run_pass(module, _):
        config.post_grad_custom_pre_pass(module.graph)
        module.graph.lint()
        module.recompile()
        products.extend(nodes.call_of(node) for node in module.graph.nodes if node.target is _ops.fused_linear)
        return make_boxed_func(module)

    backend = aot_autograd(fw_compiler=run_pass, decompositions=select_decomp_table())
    return torch.compile(function, backend=backend, fullgraph=True, **options)(*operands), products


def steps_of(products):
    return [
        (call.activation, call.gated, "factor" if call.residual_is_factor else call.residual is not None)
        for call in products
    ]
