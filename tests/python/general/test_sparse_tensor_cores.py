"""A 16-bit matrix that is dense enough takes the tensor cores by itself, and `explain` says so."""

import numpy as np
import pytest

import spmul

torch = pytest.importorskip("torch")

ROWS, COLS = 1100, 2056


def whole_numbers(*shape, dtype=torch.bfloat16):
    """Their sums are exact in fp32, in any order."""
    return torch.randint(-3, 4, shape, device="cuda").to(dtype)


@pytest.fixture
def w():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    torch.manual_seed(0)
    return whole_numbers(ROWS, COLS) * (torch.rand(ROWS, COLS, device="cuda") < 0.4)


def exact(x, w, dtype=None):
    return (x.double() @ w.double().T).to(dtype or x.dtype)


def test_explain_takes_a_general_matrix():
    matrix = spmul.as_sparse(np.eye(3, 4, dtype=np.float16))
    before = matrix.nbytes
    for shape in (4,), (2, 4), (5, 2, 4):
        assert spmul.explain(np.ones(shape, np.float16), matrix, np.ones(3), activation="relu").startswith("csr")
    assert spmul.explain(torch.ones(2, 3, requires_grad=True), matrix.T).startswith("csr")
    assert spmul.explain(np.ones((0, 4)), matrix).startswith("none")
    assert matrix.nbytes == before


def test_explain_refuses_what_matmul_would():
    matrix = spmul.as_sparse(np.eye(3, 4))
    with pytest.raises(spmul.ArgumentError, match="expected b to have 3 rows"):
        spmul.explain(np.ones((2, 3)), matrix)
    with pytest.raises(spmul.ArgumentError, match="no options but"):
        spmul.explain(np.ones((2, 4)), matrix, kernel="mma")
    with pytest.raises(spmul.DTypeError, match="x is a list"):
        spmul.explain([1, 2, 3, 4], matrix)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(24,), (100,), (700,), (3, 50)])
def test_a_pruned_weight_in_both_directions(w, dtype, shape):
    w = w.to(dtype)
    for dense, matrix in (w, spmul.as_sparse(w)), (w.T, spmul.as_sparse(w).T):
        x = whole_numbers(*shape, dense.shape[1], dtype=dtype)
        assert spmul.explain(x, matrix).startswith("bitmap")
        assert torch.equal(x @ matrix.T, exact(x, dense))
        assert torch.equal(matrix @ x.mT.contiguous(), exact(x, dense).mT)


@pytest.mark.gpu
def test_other_types_and_sparser_matrices_keep_their_kernels(w):
    x = whole_numbers(64, COLS)
    assert spmul.explain(x.float(), spmul.as_sparse(w)).startswith("csr")
    assert spmul.explain(x.half(), spmul.as_sparse(w)).startswith("csr")
    assert spmul.explain(x, spmul.as_sparse(w), out_dtype=torch.float64).startswith("csr")
    assert "too few entries" in spmul.explain(x, spmul.as_sparse(w * (torch.rand_like(w) < 0.05)))


@pytest.mark.gpu
def test_a_minimum_is_not_taken_for_a_sum(w):
    x, matrix = whole_numbers(64, COLS), spmul.as_sparse(w)
    expected = spmul.matmul(x.float(), matrix.T, semiring="min_plus")
    assert torch.equal(spmul.matmul(x, matrix.T, semiring="min_plus").float(), expected)


@pytest.mark.gpu
def test_values_that_change_are_packed_by_each_product_and_never_kept(w):
    pattern, x = spmul.as_sparse(w), whole_numbers(700, COLS)
    values = pattern.values.requires_grad_()
    matrix = pattern.with_values(values)
    assert spmul.explain(x, matrix).startswith("bitmap")
    assert spmul.explain(x[0], matrix).startswith("csr")
    with torch.no_grad():
        before = matrix.nbytes
        assert torch.equal(x @ matrix.T, exact(x, w))
        assert matrix.nbytes < before + matrix.nnz
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x @ matrix.T
        values.neg_()
        graph.replay()
    assert torch.equal(y, exact(x, -w))


@pytest.mark.gpu
def test_the_gradient_of_the_dense_factor(w):
    matrix, x, dy = spmul.as_sparse(w), whole_numbers(90, COLS).requires_grad_(), whole_numbers(90, ROWS)
    assert spmul.explain(x, matrix).startswith("bitmap")
    (x @ matrix.T).backward(dy)
    assert torch.equal(x.grad, exact(dy, w.T))


@pytest.mark.gpu
def test_options_round_once(w):
    matrix, x, c, bias = spmul.as_sparse(w), whole_numbers(64, COLS), whole_numbers(64, ROWS), whole_numbers(ROWS)
    sums = exact(x, w, torch.float64)
    assert spmul.explain(x, matrix, bias, out_dtype=torch.float32).startswith("bitmap")
    assert torch.equal(spmul.matmul(x, matrix.T, out_dtype=torch.float32), sums.float())
    assert torch.equal(spmul.matmul(x, matrix.T, bias=bias, activation="relu"), (sums + bias).relu().bfloat16())
    assert torch.equal(spmul.matmul(x, matrix.T, alpha=3, beta=2, c=bias), (3 * sums + 2 * bias).bfloat16())
    assert torch.equal(spmul.matmul(x, matrix.T, alpha=3, beta=-1, out=c.clone()), (3 * sums - c).bfloat16())


@pytest.mark.gpu
def test_an_infinity_meets_stored_entries_alone_and_stored_zeros_too(w):
    tensor = w.to_sparse_csr()
    tensor.values()[::7] = 0
    matrix, x = spmul.as_sparse(tensor), whole_numbers(40, COLS)
    x[0, 5], x[1, 9], x[2, 3], x[2, 4] = torch.inf, torch.nan, -torch.inf, torch.inf
    assert spmul.explain(x, matrix).startswith("bitmap")
    expected = x.cpu() @ matrix.to("cpu").T
    assert expected[0].isnan().any()
    assert expected[0].isinf().any()
    assert expected[1].isfinite().any()
    torch.testing.assert_close((x @ matrix.T).cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_the_form_is_made_once_and_counted(w):
    matrix, x = spmul.as_sparse(w), whole_numbers(64, COLS)
    before = matrix.nbytes
    x[0] @ matrix.T
    after = matrix.nbytes
    assert before + 2 * matrix.nnz + w.numel() // 8 < after < 2 * before
    x @ matrix.T
    assert matrix.nbytes == after


@pytest.mark.gpu
def test_bits_repeat_from_the_first_call_and_on_any_stream(w):
    matrix, x = spmul.as_sparse(w * torch.randn_like(w)), torch.randn(33, COLS, device="cuda").bfloat16()
    first = x @ matrix.T
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert all(torch.equal(x @ matrix.T, first) for _ in range(5))


@pytest.mark.gpu
def test_after_any_first_product_a_chain_of_them_can_be_captured(w):
    matrix, x = spmul.as_sparse(w.sign()), whole_numbers(300, COLS)
    x[0] @ matrix.T @ matrix
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x @ matrix.T @ matrix
    x.copy_(whole_numbers(300, COLS))
    graph.replay()
    assert torch.equal(y, exact(exact(x, w.sign()), w.sign().T))
