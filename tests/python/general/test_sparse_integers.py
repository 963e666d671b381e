"""Integer sums that do not fit their factors' type."""

import numpy as np
import pytest
import scipy.sparse as sp

import spmul
from sparse_support import assert_equal, from_arrays, on, random_dense, sparse_on

WIDER = [("?", "i8"), ("?", "f4"), ("i1", "i4"), ("u1", "i2"), ("u2", "f8"), ("u2", "u8"), ("i2", "c16"), ("u4", "u8")]


@pytest.mark.parametrize(("factors", "result"), WIDER)
def test_a_wider_result_widens_the_sums(device, rng, factors, result):
    x, y = (random_dense(rng, (6, 6), factors) for _ in range(2))
    a, expected = sparse_on(device, x), np.matmul(x, y, dtype=result)
    assert not np.array_equal(expected, x @ y)
    for left, right in ((a, on(device, y)), (on(device, x), sparse_on(device, y)), (a, sparse_on(device, y))):
        assert_equal(spmul.matmul(left, right, out_dtype=result), expected)
        for out in (on(device, np.zeros_like(expected)), sparse_on(device, np.zeros_like(expected))):
            assert_equal(spmul.matmul(left, right, out=out), expected)
    assert_equal(spmul.matmul(a, on(device, y[None]), out_dtype=result), expected[None])
    assert_equal(spmul.matmul(a, on(device, y), bias=1, out_dtype=result), expected + 1)


def test_a_wider_c_or_bias_widens_the_sums(device):
    a, b, wide = sparse_on(device, np.int8([[100, 100]])), on(device, np.int8([3, 3])), on(device, np.int32([1]))
    assert_equal(spmul.matmul(a, b, beta=1, c=wide), np.int32([601]))
    assert_equal(spmul.matmul(a, b, bias=wide), np.int32([601]))
    assert_equal(spmul.matmul(a, b, alpha=0.5), np.float64([300]))


def test_a_graph_of_bools_counts_its_triangles(device):
    edges = ~np.eye(4, dtype=bool)
    graph = sparse_on(device, edges)
    paths = spmul.matmul(graph, graph, out_dtype=np.int64).to_scipy().toarray()
    assert (paths * edges).sum() // 6 == 4


def repeated(device, values):
    zeros = np.zeros(len(values), np.int64)
    return from_arrays(device, "coo", (1, 1), zeros, zeros, values)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
def test_repeats_add_up_to_the_end_of_their_type_and_no_further(device, dtype):
    limits = np.iinfo(dtype)
    assert_equal(repeated(device, np.array([limits.max - 1, 1], dtype)), np.array([[limits.max]], dtype))
    too_much = [[limits.max, 1], [limits.max] * 257]
    if limits.min < 0:
        assert_equal(repeated(device, np.array([limits.max, 5, limits.min], dtype)), np.array([[4]], dtype))
        too_much.append([limits.min, -1])
    for values in too_much:
        with pytest.raises(spmul.ArgumentError, match=r"repeated entries add up .* wider type"):
            repeated(device, np.array(values, dtype))


def test_a_matrix_of_scipy_with_repeats_that_wrap_is_refused():
    zeros = np.zeros(300, int)
    with pytest.raises(spmul.ArgumentError, match="more than uint8"):
        spmul.matmul(sp.coo_array((np.ones(300, np.uint8), (zeros, zeros))), np.ones(1))
