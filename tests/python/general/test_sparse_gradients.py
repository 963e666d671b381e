"""General products under PyTorch's derivatives, transforms and tracers."""

import copy
import gc

import pytest
import scipy.sparse as sp
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import spmul
from derivatives import DERIVATIVES, TRACES, assert_agree, backward, double_backward, dual_numbers, late_vjp


@pytest.fixture
def draw(device):
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=device, **options) / 2


def vectors_on_either_side(draw):
    a = spmul.as_sparse(d := draw(3, 4).relu())
    return lambda x: (a @ x) @ a + a.T @ (x @ a.T), lambda x: 2 * (d @ x) @ d, [draw(4)]


def a_batch_with_every_option(draw):
    a = spmul.as_sparse(d := draw(3, 4).relu())
    return (
        lambda b, c, bias: spmul.matmul(a, b, alpha=2, beta=0.5, c=c, bias=bias, activation="gelu"),
        lambda b, c, bias: torch.nn.functional.gelu(2 * d @ b + 0.5 * c + bias),
        [draw(2, 4, 2), draw(3, 1), draw(2)],
    )


def a_matrix_of_integers_from_scipy(draw):
    d = (9 * draw(3, 4)).long()
    a = spmul.as_sparse(sp.csc_array(d.cpu().numpy())).to(d.device, framework="torch" if d.is_cuda else "numpy")
    return lambda x: spmul.matmul(x, a, out_dtype=torch.float32), lambda x: x @ d.float(), [draw(2, 3) / 4]


@pytest.mark.parametrize("use", DERIVATIVES + TRACES)
@pytest.mark.parametrize("case", [vectors_on_either_side, a_batch_with_every_option, a_matrix_of_integers_from_scipy])
def test_derivatives_and_traces_are_the_dense_formulas(draw, case, use):
    assert_agree(use, *case(draw))


@pytest.mark.parametrize("use", [backward, double_backward, dual_numbers, late_vjp])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_complex_matrix_is_conjugated_for_the_gradient(draw, dtype, use):
    a = spmul.as_sparse(d := draw(3, 4, dtype=torch.complex64))
    assert_agree(use, lambda x: a.H @ (a @ x), lambda x: d.mH @ (d @ x.to(d.dtype)), [draw(4, 2, dtype=dtype)])


@pytest.mark.parametrize("use", DERIVATIVES)
def test_sparse_tensors_and_a_sparse_c_are_constants(draw, use):
    d = draw(3, 3).relu()
    tensor, a = d.to_sparse(), spmul.as_sparse(d)
    assert_agree(
        use,
        lambda x: spmul.matmul(tensor, x, beta=1, c=a) + spmul.matmul(a, a, beta=2, c=x) + (a @ a) @ x,
        lambda x: d @ x + d + d @ d + 2 * x + d @ d @ x,
        [draw(3, 3)],
    )


def test_a_sparse_tensor_that_wants_a_gradient_is_refused(draw):
    tensor, x = draw(3, 3).to_sparse().requires_grad_(), draw(3, 3)
    a, constant = spmul.as_sparse(tensor), spmul.as_sparse(x)
    calls = [
        lambda: spmul.matmul(tensor, x),
        lambda: spmul.matmul(x, tensor),
        lambda: spmul.matmul(constant, x, beta=1, c=tensor),
        lambda: constant @ tensor,
        lambda: a.T @ x,
        lambda: copy.deepcopy(a) @ x,
    ]
    for call in calls:
        with pytest.raises(spmul.GradientError, match="sparse tensor that requires a gradient"):
            call()
    with torch.no_grad():
        torch.testing.assert_close(a @ x, tensor.to_dense() @ x)


def test_a_tangent_is_never_dropped_in_silence(draw):
    a = spmul.as_sparse(draw(3, 3))
    with pytest.raises(spmul.GradientError, match="sparse out"):
        dual_numbers(lambda x: spmul.matmul(a, x, out=copy.copy(a)), [draw(3, 3)])
    with pytest.raises(spmul.GradientError, match="derivative"):
        dual_numbers(lambda alpha: spmul.matmul(a, draw(3), alpha=alpha), [draw()])
    with pytest.raises(spmul.GradientError, match="derivative"):
        dual_numbers(lambda m: spmul.as_sparse(m) @ draw(3), [draw(3, 3)])
    with pytest.raises(spmul.GradientError, match="derivative"):
        torch.func.grad(lambda m: (spmul.as_sparse(m) @ draw(3)).sum())(draw(3, 3))


def test_the_gradient_is_of_the_entries_that_were_multiplied(draw):
    a, x = spmul.as_sparse(d := draw(3, 3)), draw(3).requires_grad_()
    y = a @ x
    spmul.matmul(a, a, out=a)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], d.sum(0))


def test_one_compiled_graph_serves_other_matrices_and_replaced_entries(draw):
    torch.compiler.reset()
    graphs, x = [], draw(3)
    run = torch.compile(lambda a, x: a @ x, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for d in (draw(3, 3), draw(3, 3)):
        a = spmul.as_sparse(d)
        torch.testing.assert_close(run(a, x), d @ x)
        spmul.matmul(a, a, out=a)
        torch.testing.assert_close(run(a, x), d @ d @ x)
    assert len(graphs) == 1


def test_a_graph_keeps_its_matrix_alive_and_a_copy_says_when_it_is_gone(draw):
    d, x = draw(3, 3), draw(3)
    held = [spmul.as_sparse(d)]
    graph = make_fx(lambda x: held.pop() @ x)(x)
    gc.collect()
    torch.testing.assert_close(graph(-x), d @ -x)
    graph = copy.deepcopy(graph)
    gc.collect()
    with pytest.raises(spmul.ArgumentError, match="no longer exists"):
        graph(x)
