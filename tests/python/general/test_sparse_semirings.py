"""Semirings and masks, against dense formulas and the graph algorithms of SciPy."""

import numpy as np
import pytest
import scipy.sparse as sp

import spmul
from sparse_support import BF16, assert_equal, on, sparse_on

SEMIRINGS = ["min_plus", "max_plus", "min_times", "max_times"]


def draw(rng, shape, dtype, long_row=None):
    """Nonzero values of either sign, with every third row empty, and perhaps one nearly full."""
    density = np.arange(shape[0]) % 3 * min(0.2, 8 / shape[1]) + (np.arange(shape[0]) == long_row) * 0.95
    signs = rng.choice([1] if np.dtype(dtype).kind in "ub" else [-1, 1], shape)
    return np.where(rng.random(shape) < density[:, None], signs * rng.integers(1, 10, shape), 0).astype(dtype)


def expected(semiring, a, b, is_stored):
    """The dense result, and where its sums have a term."""
    terms = (np.add if semiring.endswith("plus") else np.multiply)(a[:, :, None], b)
    has_term = (a != 0)[:, :, None] & is_stored
    low, high = (np.iinfo(a.dtype).min, np.iinfo(a.dtype).max) if a.dtype.kind in "iu" else (-np.inf, np.inf)
    reduce, identity = (np.min, high) if semiring.startswith("min") else (np.max, low)
    return reduce(np.where(has_term, terms, a.dtype.type(identity)), axis=1), has_term.any(axis=1)


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u2", "u8", "f2", "f4", "f8", BF16], ids=str)
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_each_semiring_with_a_dense_factor(where, semiring, dtype):
    rng = np.random.default_rng(SEMIRINGS.index(semiring))
    a = draw(rng, (7, 9000), dtype, long_row=3)
    for width, layout in (1, "csr"), (5, "csc"):
        x = draw(rng, (width + 1, 9000), dtype, long_row=1)[1:].T.copy()
        want, _ = expected(semiring, a, x, True)
        matrix = sparse_on(where, a, layout)
        assert_equal(spmul.matmul(matrix, on(where, x), semiring=semiring), want)
        assert_equal(spmul.matmul(on(where, x).T[None], matrix.T, semiring=semiring), want.T[None])


@pytest.mark.parametrize("dtype", ["i1", "u8", "f4"])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_each_semiring_with_two_sparse_factors_and_a_mask(where, semiring, dtype):
    rng = np.random.default_rng(SEMIRINGS.index(semiring))
    a, b = draw(rng, (8, 3000), dtype, long_row=3), draw(rng, (20, 3000), dtype, long_row=4).T
    want, has_term = expected(semiring, a, b, b != 0)
    keep = rng.random(want.shape) < 0.7
    keep[3, 4] = True
    left, right = sparse_on(where, a), sparse_on(where, b)
    for mask, stored in (None, has_term), (None, has_term), (sparse_on(where, keep, "csc"), has_term & keep):
        found = spmul.matmul(left, right, semiring=semiring, mask=mask)
        assert_equal(found.values, want[stored])
        assert_equal(found.to_scipy(layout="coo").col, stored.nonzero()[1].astype(np.int32))
    assert_equal(spmul.matmul(left, right, semiring=semiring, out=on(where, np.zeros_like(want))), want)


def test_a_heavy_row_takes_the_semiring(where):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-1, 1, (2, 600)), rng.uniform(-1, 1, (600, 500))
    found = spmul.matmul(sparse_on(where, a), sparse_on(where, b), semiring="min_plus", scratch_bytes=1 << 20)
    assert_equal(found, (a[:, :, None] + b).min(1))


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_shortest_paths_with_negative_edges_and_nodes_out_of_reach(where, dtype):
    rng = np.random.default_rng(0)
    lengths = np.triu(draw(rng, (40, 40), dtype), 1)
    far = np.iinfo(dtype).max if dtype == "i4" else np.inf
    a, distances = sparse_on(where, lengths), on(where, np.where(np.eye(40), 0, far).astype(dtype))
    for _ in range(40):
        distances = distances.clip(max=spmul.matmul(distances, a, semiring="min_plus"))
    want = sp.csgraph.bellman_ford(sp.csr_array(lengths))
    assert_equal(distances, np.where(np.isinf(want), far, want).astype(dtype))


def test_integers_saturate_and_nan_wins(where):
    a = sparse_on(where, np.int8([[100, 0], [0, -100]]))
    assert_equal(spmul.matmul(a, on(where, np.int8([2, 2])), semiring="max_times"), np.int8([127, -128]))
    for semiring in SEMIRINGS:
        found = spmul.matmul(sparse_on(where, np.ones((1, 3))), on(where, np.r_[1, np.nan, 2]), semiring=semiring)
        assert_equal(found, [np.nan])


def test_triangles_are_counted_without_the_square(where):
    edges = np.random.default_rng(0).random((300, 300)) < 0.05
    edges[:, :2] = True
    lower = np.tril(edges, -1)
    a, whole = sparse_on(where, lower), (lower | lower.T).astype(float)
    wedges = spmul.matmul(a, a.T, mask=a, out_dtype="int64")
    assert int(wedges.sum()) == np.trace(whole @ whole @ whole) / 6
    assert wedges.nnz < a.nnz


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (np.ones(2), {"semiring": "or_and"}, "min_plus"),
        (np.ones(2), {"semiring": "min_plus", "alpha": 2}, "cannot scale"),
        (np.ones(2, complex), {"semiring": "min_plus"}, "expected real numbers"),
        (np.ones((2, 2)), {"mask": sp.eye_array(2)}, "call sddmm"),
        (sp.eye_array(2), {"mask": sp.eye_array(3)}, r"mask is \[3, 3\]; expected \[2, 2\]"),
        (sp.eye_array(2), {"mask": np.eye(2)}, "expected a sparse matrix"),
    ],
)
def test_bad_arguments(b, options, message):
    with pytest.raises(spmul.Error, match=message):
        spmul.matmul(spmul.as_sparse(np.eye(2)), b, **options)
