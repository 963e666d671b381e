"""General products under PyTorch's derivatives, transforms and tracers."""

import copy
import gc

import pytest
import scipy.sparse as sp
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import spmul
from derivatives import DERIVATIVES, TRACES, assert_agree, backward, double_backward, dual_numbers, late_vjp

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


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


def values_that_learn(draw):
    keep = draw(3, 4) > -0.2
    a, places = spmul.as_sparse(keep.to_sparse_csc()), keep.nonzero(as_tuple=True)

    def formula(m, x):
        return m.T @ (m @ x) + (x.T @ m.T).sum()

    return (
        lambda v, x: formula(a.with_values(v), x),
        lambda v, x: formula(v.new_zeros(3, 4).index_put(places, v), x),
        [draw(a.nnz), draw(4, 2)],
    )


def attention(draw):
    keep = draw(3, 4) > -0.2
    a = spmul.as_sparse(keep)

    def ours(q, k):
        scores = spmul.sddmm(a, q, k.T)
        weights = scores.with_values(scores.values.exp()) * 2
        return weights.multiply(1 / (1 + weights.sum(1))[:, None]) @ k

    def dense(q, k):
        weights = (q @ k.T).exp() * keep * 2
        return weights / (1 + weights.sum(1))[:, None] @ k

    return ours, dense, [draw(3, 2), draw(4, 2)]


def operators_with_a_tensor(draw):
    a = spmul.as_sparse(d := draw(3, 3).relu())

    def formula(m, x):
        return (m * x + x[0] * m + m / (2 + x * x)) @ x + (m + x) * (x - m) + (m - x) * (x + m)

    return lambda x: formula(a, x), lambda x: formula(d, x), [draw(3, 3)]


CASES = [
    vectors_on_either_side,
    a_batch_with_every_option,
    a_matrix_of_integers_from_scipy,
    values_that_learn,
    attention,
    operators_with_a_tensor,
]


@pytest.mark.parametrize("use", DERIVATIVES + TRACES)
@pytest.mark.parametrize("case", CASES)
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


FORMULAS = {
    "products": lambda a, b, x: x.mH @ a.H + (b.T.H @ x).T,
    "sparse product": lambda a, b, x: spmul.matmul(a.H, b, alpha=2, beta=3, c=a).values,
    "masked product": lambda a, b, x: spmul.matmul(a, b.T, mask=b).to_dense(),
    "sddmm": lambda a, b, x: spmul.sddmm(a.T, x * a.sum(), x.mH).H.values,
    "algebra": lambda a, b, x: (a - b.T / 2).multiply(b).diagonal(1).sum() + (a + a + x[:, :1]) * (-b).sum(0),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("formula", FORMULAS)
def test_gradcheck_and_gradgradcheck(draw, formula, dtype):
    a, b = (spmul.as_sparse(draw(4, 4) > -0.1) for _ in "ab")
    operands = [draw(*shape, dtype=dtype).requires_grad_() for shape in ([a.nnz], [b.nnz], [4, 2])]

    def f(u, v, x):
        return FORMULAS[formula](a.with_values(u), b.with_values(v), x)

    assert torch.autograd.gradcheck(f, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, operands, fast_mode=True)


@pytest.mark.parametrize("semiring", ["min_plus", "max_times"])
def test_an_extremum_has_the_derivatives_of_its_winning_term(draw, semiring):
    keep = draw(4, 5) > -0.2
    keep[2] = False
    a = spmul.as_sparse(keep)
    operands = [draw(*shape, dtype=torch.float64).requires_grad_() for shape in ([a.nnz], [2, 5, 3])]

    def f(v, x):
        left = spmul.matmul(a.with_values(v), x, semiring=semiring)
        right = spmul.matmul(x[0, :, 0], a.with_values(v).T, semiring=semiring)
        return (left + right[:, None]).nan_to_num(posinf=0, neginf=0)

    assert torch.autograd.gradcheck(f, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, operands, fast_mode=True)


@pytest.mark.parametrize("rows", [[0, 1, 2, 2], [2, 0, 2, 1], [2, 0, 2, 0]], ids=["sorted", "unsorted", "repeated"])
def test_gradients_reach_a_tensors_own_entries(draw, rows):
    data, x = draw(4).requires_grad_(), draw(3, 2)
    places = torch.tensor([rows, [2, 1, 0, 1]], device=x.device)
    dense = data.new_zeros(3, 3).index_put(tuple(places), data, accumulate=True)
    coo = torch.sparse_coo_tensor(places, data, (3, 3), check_invariants=True)

    def gradient(matrix):
        return torch.autograd.grad((matrix @ x).sin().sum(), data, retain_graph=True)

    for source in (coo, dense, (data, places), spmul.as_sparse(coo).to_torch(layout="csr")):
        torch.testing.assert_close(gradient(spmul.as_sparse(source)), gradient(dense))


def test_a_divisor_of_zero_beside_an_empty_row_gets_no_nan(device):
    a = spmul.as_sparse(torch.tensor([[2.0, 4], [0, 0]], device=device))
    degrees = a.sum(1).requires_grad_()
    (a / degrees[:, None]).sum().backward()
    assert degrees.grad.tolist() == pytest.approx([-1 / 6, 0])


@pytest.mark.parametrize("use", ["broadcast", "maximum"])
def test_the_bits_of_a_gradient_do_not_depend_on_threads(draw, use):
    a, x, dy = spmul.as_sparse(draw(50_000, 4)), draw(4, 4).requires_grad_(), draw(50_000, 4)
    y = (a * x[0]).to_dense() if use == "broadcast" else spmul.matmul(a, x, semiring="max_plus")
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 4, 4, 4):
            torch.set_num_threads(threads)
            found += torch.autograd.grad(y, x, dy, retain_graph=True)
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(each, found[0]) for each in found)


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16], ids=str)
def test_a_matrix_of_integers_becomes_dense_in_a_trace(device, dtype):
    a = spmul.as_sparse(torch.eye(2, device=device).to(dtype))
    assert make_fx(lambda: a.to_dense())()().tolist() == [[1, 0], [0, 1]]


def test_a_copy_of_learning_values_is_not_trained_in_silence(draw):
    a, x = spmul.as_sparse((draw(2).requires_grad_(), [0, 1], [0, 2])), draw(2)
    (a @ x).sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        (a @ x).sum().backward()


def test_a_sparse_tensor_as_it_is_gets_its_gradient(draw):
    tensor, x = (d := draw(3, 3).relu()).to_sparse_csr().requires_grad_(), draw(3, 2)
    spmul.matmul(tensor, x).sum().backward()
    torch.testing.assert_close(tensor.grad.to_dense(), x.sum(1) * (d != 0))


def test_a_tangent_is_never_dropped_in_silence(draw):
    a = spmul.as_sparse(draw(3, 3))
    with pytest.raises(spmul.GradientError, match="sparse out"):
        dual_numbers(lambda x: spmul.matmul(a, x, out=copy.copy(a)), [draw(3, 3)])
    with pytest.raises(spmul.GradientError, match="minimum or maximum"):
        spmul.matmul(a.with_values(a.values.requires_grad_()), a, semiring="min_plus")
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
