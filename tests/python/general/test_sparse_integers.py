"""Integer sums that do not fit their factors' type."""

import numpy as np
import pytest
import scipy.sparse as sp

import spmul
from places import Place
from sparse_support import BF16, assert_equal, from_arrays, in_default_floats, on, random_dense, sparse_on

WIDER = [("?", "i8"), ("?", "f4"), ("i1", "i4"), ("u1", "i2"), ("u2", "f8"), ("u2", "u8"), ("i2", "c16"), ("u4", "u8")]


@pytest.mark.parametrize(("factors", "result"), WIDER)
def test_a_wider_result_widens_the_sums(where, rng, factors, result):
    x, y = (random_dense(rng, (6, 6), factors) for _ in range(2))
    a, expected = sparse_on(where, x), np.matmul(x, y, dtype=result)
    assert not np.array_equal(expected, x @ y)
    for left, right in ((a, on(where, y)), (on(where, x), sparse_on(where, y)), (a, sparse_on(where, y))):
        assert_equal(spmul.matmul(left, right, out_dtype=result), expected)
        for out in (on(where, np.zeros_like(expected)), sparse_on(where, np.zeros_like(expected))):
            assert_equal(spmul.matmul(left, right, out=out), expected)
    assert_equal(spmul.matmul(a, on(where, y[None]), out_dtype=result), expected[None])
    assert_equal(spmul.matmul(a, on(where, y), bias=1, out_dtype=result), expected + 1)


def test_a_wider_c_or_bias_widens_the_sums(where):
    a, b, wide = sparse_on(where, np.int8([[100, 100]])), on(where, np.int8([3, 3])), on(where, np.int32([1]))
    assert_equal(spmul.matmul(a, b, beta=1, c=wide), np.int32([601]))
    assert_equal(spmul.matmul(a, b, bias=wide), np.int32([601]))
    assert_equal(spmul.matmul(a, b, alpha=0.5), in_default_floats(where, np.float64([300])))


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize(
    ("integers", "dtype", "expected"),
    [(np.int32([[70_000, -69_000]]), "f2", 500), (np.int16([[257, -256]]), BF16, 0.5)],
    ids=["too large for fp16", "too fine for bf16"],
)
def test_a_16_bit_result_does_not_round_the_integers_first(device, integers, dtype, expected):
    where = Place("torch", device)
    x, y = on(where, integers), on(where, np.full((2, 1), 0.5, dtype))
    a, b, zero = spmul.as_sparse(x), spmul.as_sparse(y), y.new_zeros(1, 1)
    learning, pattern = y.clone().requires_grad_(), spmul.as_sparse(zero + 1)
    results = [a @ y, x @ b, a @ b, a.with_values(a.values) @ y, (a @ y[None])[0], a @ learning]
    results += [x @ b.with_values(learning[:, 0]), a @ b.with_values(learning[:, 0])]
    results += [spmul.matmul(x.to_sparse_csr(), y), spmul.matmul(a, y, out=zero.clone()), spmul.matmul(a, y, bias=zero)]
    results += [spmul.sddmm(pattern, *factors) for factors in ((x, y), (a, b), (x, learning))]
    for result in results:
        assert_equal(result.detach(), np.full((1, 1), expected, dtype))


def test_a_graph_of_bools_counts_its_triangles(where):
    edges = ~np.eye(4, dtype=bool)
    graph = sparse_on(where, edges)
    paths = spmul.matmul(graph, graph, out_dtype=np.int64).to_scipy().toarray()
    assert (paths * edges).sum() // 6 == 4


def repeated(where, values):
    zeros = np.zeros(len(values), np.int64)
    return from_arrays(where, "coo", (1, 1), zeros, zeros, values)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_repeats_add_up_to_the_end_of_their_type_and_no_further(where, dtype):
    limits = np.iinfo(dtype)
    assert_equal(repeated(where, np.array([limits.max - 1, 1], dtype)), np.array([[limits.max]], dtype))
    too_much = [[limits.max, 1], [limits.max] * 257]
    if limits.min < 0:
        assert_equal(repeated(where, np.array([limits.max, 5, limits.min], dtype)), np.array([[4]], dtype))
        too_much.append([limits.min, -1])
    for values in too_much:
        with pytest.raises(spmul.ArgumentError, match=r"repeated entries add up .* wider type"):
            repeated(where, np.array(values, dtype))


def test_a_matrix_of_scipy_with_repeats_that_wrap_is_refused():
    zeros = np.zeros(300, int)
    with pytest.raises(spmul.ArgumentError, match="more than uint8"):
        spmul.matmul(sp.coo_array((np.ones(300, np.uint8), (zeros, zeros))), np.ones(1))
