"""Every way in which PyTorch differentiates or traces a function, for comparing a product with its dense formula."""

import pytest
import torch
import torch.utils.checkpoint
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx


def other(*operands):
    """Values of the same shapes."""
    return tuple((1.5 * each + 0.25).cos() for each in operands)


def total(f):
    return lambda *operands: f(*operands).sin().real.sum()


def everything(operands):
    return tuple(range(len(operands)))


def gradients(f, operands, **options):
    leaves = [each.detach().requires_grad_() for each in operands]
    return leaves, torch.autograd.grad(total(f)(*leaves), leaves, **options)


def backward(f, operands):
    return gradients(f, operands)[1]


def backward_of_each_alone(f, operands):
    def with_only(index):
        return backward(lambda one: f(*operands[:index], one, *operands[index + 1 :]), [operands[index]])

    return [with_only(index) for index in everything(operands)]


def double_backward(f, operands):
    leaves, first = gradients(f, operands, create_graph=True)
    return torch.autograd.grad(sum(each.abs().square().sum() for each in first), leaves)


def dual_numbers(f, operands):
    with torch.no_grad(), forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*map(forward_ad.make_dual, operands, other(*operands)))))


def vectorised_jacobians(f, operands):
    strategies = ("reverse-mode", "forward-mode")
    return [functional.jacobian(f, operands, vectorize=True, strategy=each) for each in strategies]


def hessians(f, operands):
    pairs = (func.jacfwd, func.jacrev), (func.jacrev, func.jacfwd), (func.jacfwd, func.jacfwd)
    every = everything(operands)
    return [outer(inner(total(f), every), every)(*operands) for outer, inner in pairs]


def late_vjp(f, operands):
    y, pull_back = func.vjp(f, *operands)
    return pull_back(y.cos())


def vmap(f, operands):
    stacks = [torch.stack(pair, -1) for pair in zip(operands, other(*operands), strict=True)]
    over_first = func.vmap(lambda x: f(x, *operands[1:]), -1)(stacks[0])
    return over_first, func.vmap(f, -1)(*stacks), func.vmap(func.grad(total(f)), -1)(*stacks)


def linearize(f, operands):
    return func.linearize(f, *operands)[1](*other(*operands))


def fx_graph(f, operands):
    graphs = [make_fx(lambda *each: f(*each), pre_dispatch=is_early)(*operands) for is_early in (False, True)]
    return [(graph(*other(*operands)), backward(graph, operands)) for graph in graphs]


def jit_trace(f, operands):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    graph = torch.jit.trace(lambda *each: f(*each), operands)
    return graph(*other(*operands)), backward(graph, operands)


def compiled(f, operands):
    torch.compiler.reset()
    # Inductor's CPU back end would spend longer in the C++ compiler than all these tests take.
    graph = torch.compile(f, fullgraph=True, backend="inductor" if operands[0].is_cuda else "aot_eager")
    return backward(graph, operands)


def checkpointed(f, operands):
    return backward(lambda *each: torch.utils.checkpoint.checkpoint(f, *each, use_reentrant=False), operands)


DERIVATIVES = [backward, backward_of_each_alone, double_backward, dual_numbers, vectorised_jacobians, late_vjp, vmap]
TRACES = [hessians, checkpointed, linearize, fx_graph, jit_trace, compiled]


def assert_agree(use, ours, dense, operands):
    operands = tuple(operands)
    reference = backward if use is compiled else use
    torch.testing.assert_close(use(ours, operands), reference(dense, operands), rtol=2e-4, atol=2e-4)
