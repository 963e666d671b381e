"""The arithmetic around a product, sparse vectors and tuples of arrays, against SciPy."""

import itertools
import operator
import pickle

import numpy as np
import pytest
import scipy.sparse as sp

import spmul
from sparse_support import BF16, LAYOUTS, assert_equal, in_default_floats, on, random_dense

FORMULAS = {
    "sum": lambda a, b, x: a + b,
    "difference": lambda a, b, x: (a - b.T.T) - a * 3,
    "multiples": lambda a, b, x: -(np.float64(2.5) * a) / 2,
    "builtin sum": lambda a, b, x: sum([a, b, a]),
    "intersection": lambda a, b, x: a.multiply(b) + a * a,
    "dense factor": lambda a, b, x: a.multiply(x) + x[0] * b + b * x[:, :1],
    "dense term": lambda a, b, x: (x[0] - a) + (b + x),
    "astype": lambda a, b, x: (a * 0.75).astype(np.int16),
    "sums": lambda a, b, x: a.sum(0)[:4] + a.sum(-1) * a.sum(),
    "diagonals": lambda a, b, x: a.diagonal() + a.diagonal(2) * a.diagonal(-3),
    "diagonal outside": lambda a, b, x: a.diagonal(9),
}


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize(("layout", "dtype"), [("csr", "f8"), ("csc", "i1")])
def test_formulas_agree_with_scipy(where, formula, layout, dtype):
    rng = np.random.default_rng(0)
    a, b = (sp.coo_array(random_dense(rng, (4, 6), "f8", 0.6).astype(dtype)).asformat(layout) for _ in "ab")
    x = random_dense(rng, (4, 6), "f8")
    found, expected = (FORMULAS[formula](*each) for each in ([on(where, m) for m in (a, b, x)], (a, b, x)))
    assert isinstance(found, spmul.SparseMatrix) == sp.issparse(expected)
    expected = expected.toarray() if sp.issparse(expected) else expected
    assert_equal(found, in_default_floats(where, expected) if (dtype, formula) == ("i1", "multiples") else expected)


def test_division_by_an_array_takes_no_inverse(where):
    dense, tiny = np.float16([[2**-10, 0], [0, 3 * 2**-12]]), np.float16([2**-20, 2**-21])
    assert_equal(spmul.as_sparse(on(where, dense)) / on(where, tiny), dense / tiny)


def test_a_total_of_bfloat16_is_rounded_once(where):
    total = spmul.as_sparse(on(where, np.ones((32, 32), BF16))).sum()
    assert float(total) == 1024
    assert total.dtype == on(where, np.ones(1, BF16)).dtype


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", [None, "?", "i1", "u2", "f2", "c16"])
def test_numpys_sum_takes_it_with_any_type(where, axis, dtype):
    dense = np.array([[100.5, 0, 100.5], [0, 0, 60.5]])
    assert_equal(np.sum(on(where, sp.csc_array(dense)), axis, dtype)[None], dense.sum(axis, dtype)[None])


def test_the_sums_of_a_scipy_matrix_broadcast():
    m = sp.csr_matrix([[1.0, 3], [0, 2]])
    assert_equal(spmul.as_sparse(m) / m.sum(1), np.array([[0.25, 0.75], [0, 1]]))


@pytest.mark.parametrize(
    "call",
    [
        lambda a: a[0],
        lambda a: operator.setitem(a, (0, 0), 1),
        lambda a: a**2,
        lambda a: a.tolil(),
        lambda a: a / a,
        lambda a: 2 / a,
        lambda a: np.ones(2) / a,
        lambda a: a // 2,
        lambda a: 2 // a,
        lambda a: a % 2,
        lambda a: 2**a,
        lambda a: a.size,
        lambda a: np.sum(a, 0, out=np.zeros(2)),
        lambda a: a == 0,
        lambda a: a != a.T,
        lambda a: a > 0,
        abs,
    ],
)
def test_anything_else_points_to_scipy(call):
    with pytest.raises((TypeError, AttributeError), match=r"to_scipy\(\)"):
        call(spmul.as_sparse(np.eye(2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a + 1, "would fill"),
        (lambda a: a + sp.eye_array(3), r"the shapes are \[2, 2\] and \[3, 3\]"),
        (lambda a: a * np.ones(3), "broadcasts to"),
        (lambda a: a * "x", "expected a number"),
        (lambda a: sp.csr_matrix(np.eye(2)) * a, "may mean a matrix product"),
        (lambda a: a * np.ma.masked_equal([1, 2], 2), "masked array"),
        (lambda a: a.with_values(np.ma.masked_equal([1, 2], 2)), "masked array"),
        (lambda a: a.sum(2), "axis is 2"),
        (lambda a: a.diagonal(0.5), "expected an integer"),
        (lambda a: spmul.as_sparse(([1], [0], [0, 1]), shape=(1, -1)), "expected sizes from 0"),
        (lambda a: spmul.as_sparse(([1], [3], [0, 1]), shape=(1, 2)), r"col_indices\[0\] is 3"),
        (lambda a: spmul.as_sparse((1, 2)), "a tuple of another form"),
        (lambda a: spmul.as_sparse(a, shape=(2, 2)), "describe a tuple"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(spmul.Error, match=message):
        call(spmul.as_sparse(np.eye(2)))


def test_tuples_of_arrays(where):
    data, indices, indptr = (on(where, np.array(each)) for each in ([1.0, 2, 3], [2, 0, 2], [0, 3, 3]))
    expected = np.array([[2.0, 0, 4], [0, 0, 0]])
    assert_equal(spmul.as_sparse((data, indices, indptr)), expected)
    assert_equal(spmul.as_sparse((data, indices, indptr), layout="csc"), expected.T)
    assert_equal(spmul.as_sparse((data, ([0, 0, 0], indices)), shape=(2, 3)), expected)


@pytest.mark.parametrize("layout", ["coo", "csr", "dok"])
def test_sparse_vectors_multiply_as_numpys_dense_ones(where, layout):
    rng = np.random.default_rng(0)
    v, m, batch = (random_dense(rng, shape, "f8", 0.7) for shape in ([5], [5, 5], [2, 5, 5]))
    vector = on(where, sp.coo_array(v).asformat(layout))
    assert vector @ vector == vector @ on(where, v) == on(where, v) @ vector == v @ v
    matrix = on(where, sp.csc_array(m))
    for other, dense in (matrix, m), (on(where, m), m), (on(where, batch), batch):
        assert_equal(vector @ other, v @ dense)
        assert_equal(other @ vector, dense @ v)
    assert_equal((matrix @ vector + 2 * vector.T).to_scipy().toarray(), m @ v + 2 * v)
    assert_equal(spmul.as_sparse(vector.to_torch()), v)
    assert_equal(pickle.loads(pickle.dumps(vector)), v)


@pytest.mark.parametrize(("layout", "index"), list(itertools.product(LAYOUTS, ["i4", "i8"])))
def test_a_scipy_matrix_is_read_in_place_and_checked(layout, index):
    rng = np.random.default_rng(0)
    dense, x = random_dense(rng, (6, 6), "f4", 0.5), random_dense(rng, (6, 6), "f4")
    m = sp.coo_array(dense).asformat(layout)
    if layout == "coo":
        m.coords = tuple(each.astype(index) for each in m.coords)
    else:
        m.indices, m.indptr = m.indices.astype(index), m.indptr.astype(index)
    for other in (x, x.T, x[:, 0], x.astype("i4")):
        assert_equal(spmul.matmul(m, other), dense @ other)
        assert_equal(spmul.matmul(other, m), other @ dense)
    (m.col if layout == "coo" else m.indices)[3] = -1
    with pytest.raises(spmul.ArgumentError, match=r"_indices\[3\] is -1"):
        spmul.matmul(m, x)


def test_the_linear_operator_takes_a_block_at_once(monkeypatch):
    dense = np.array([[1j, 2], [0, 3]])
    monkeypatch.setattr(spmul.SparseMatrix, "matvec", lambda *_: pytest.fail("a column at a time"))
    operator = spmul.as_sparse(dense).as_linear_operator()
    assert_equal(operator @ np.eye(2), dense)
    assert_equal(operator.H @ np.eye(2), dense.conj().T)
