"""General sparse products against NumPy."""

import gc
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
import torch

import spmul
from places import CUDA, NUMPY
from sparse_support import (
    LAYOUTS,
    TYPES,
    assert_canonical,
    assert_equal,
    from_arrays,
    in_default_floats,
    on,
    product_of,
    promoted,
    random_dense,
    sparse_on,
    to_numpy,
)


def test_an_integer_matrix_times_floats(where):
    a, b = on(where, sp.csc_array(np.diag([1, 2, 3]))), on(where, np.float32([[0.5], [1], [2]]))
    assert_equal(a @ b, in_default_floats(where, np.array([[0.5], [2], [6]])))
    out = on(where, np.full((3, 1), np.nan, np.float32))
    assert spmul.matmul(a, b, out=out) is out
    assert_equal(out, np.float32([[0.5], [2], [6]]))
    assert a.nbytes < 16 << 10


def test_the_bool_identity_squared(where):
    a = on(where, sp.eye_array(8000, dtype=bool, format="csc"))
    out = on(where, sp.csc_array((8000, 8000), dtype=np.float32))
    assert spmul.matmul(a, a, out=out) is out
    for result, dtype in (((a @ a).to_scipy(), bool), (out.to_scipy(), np.float32)):
        assert (result.format, result.dtype) == ("csc", dtype)
        np.testing.assert_array_equal(result.indptr, np.arange(8001))
        np.testing.assert_array_equal(result.indices, np.arange(8000))
        np.testing.assert_array_equal(result.data, 1)


def test_a_complex_matrix_times_a_real_vector(where):
    assert_equal(on(where, sp.csr_array(np.diag([1 + 3j, 3]))) @ on(where, np.array([1.0, 2])), [1 + 3j, 6])


SQUARE_OF_ONES = """
import re, numpy as np, spmul
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
a = spmul.as_sparse(np.ones((600, 600), np.float32))
before = peak()
assert ((a @ a).to_dense() == 600).all()
print(peak() - before)
"""


def test_a_full_matrix_squared_takes_little_memory():
    kibibytes = subprocess.run([sys.executable, "-c", SQUARE_OF_ONES], check=True, capture_output=True).stdout
    assert int(kibibytes) < 50 << 10


@pytest.mark.gpu
def test_a_full_matrix_squared_takes_little_of_pytorchs_memory():
    gc.collect()
    before = torch.cuda.memory_allocated()
    a = spmul.as_sparse(torch.ones(600, 600, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    square = a @ a
    # Both count the square's pattern, which `a` keeps for a repeat.
    assert a.nbytes + 4 * square.nnz <= torch.cuda.max_memory_allocated() - before < 50 << 20
    assert (square.to_dense() == 600).all()
    del a, square
    assert torch.cuda.memory_allocated() == before


def test_a_factor_counts_the_pattern_that_it_shares_with_its_product(where):
    a = sparse_on(where, np.ones((60, 60), np.float32))
    before, square = a.nbytes, a @ a
    assert a.nbytes - before >= square.nbytes - 4 * square.nnz > 4 * square.nnz


def test_a_result_beyond_memory_is_refused_with_its_size(where):
    column = on(where, sp.csr_array(np.ones((500_000, 1))))
    with pytest.raises(MemoryError, match=r"250000000000 entries.* GB"):
        column @ column.T
    assert_equal(column.T @ column, [[500_000.0]])


def test_the_same_call_gives_the_same_bits(where, rng):
    a = on(where, sp.random_array((1000, 1000), density=0.25, dtype=np.float32, rng=rng))
    b = on(where, rng.standard_normal((1000, 16), np.float32))
    assert len({to_numpy(a @ b).tobytes() for _ in range(50)}) == 1


def assert_rounded_once(result, x, y):
    """The sums are exact, unless a factor has integers of 32 bits or more, which are rounded on their way to floats."""
    exact, bound = x.astype(complex) @ y.astype(complex), 0
    if any(each.dtype.kind in "iu" and each.itemsize >= 4 for each in (x, y)):
        epsilon = np.finfo(np.float64 if result.dtype in (np.float64, np.complex128) else np.float32).eps
        bound = len(y) * epsilon * (np.abs(x.astype(complex)) @ np.abs(y.astype(complex)))
    for found, part in (result.real, exact.real), (result.imag, exact.imag):
        with np.errstate(over="ignore"):
            low, high = ((part + each).astype(found.dtype) for each in (-bound, bound))
        assert ((low <= found) & (found <= high)).all(), y.dtype


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("left", TYPES, ids=str)
def test_every_pair_of_types_in_every_product(where, rng, layout, left):
    for right in TYPES:
        x, y = random_dense(rng, (9, 13), left, 0.4), random_dense(rng, (13, 7), right, 0.4)
        a, b = sparse_on(where, x, layout), sparse_on(where, y, layout)
        dtype = promoted(left, right, where)
        results = [a @ on(where, y), on(where, x) @ b, a @ b, (b.T @ a.T).T]
        results.append(on(where, np.stack([to_numpy(a @ on(where, column)) for column in y.T], axis=1)))
        results.append(on(where, np.stack([to_numpy(on(where, row) @ b) for row in x])))
        for result in map(to_numpy, results):
            assert result.dtype == dtype
            if dtype.kind in "biu":
                np.testing.assert_array_equal(result, product_of(x, y))
            else:
                assert_rounded_once(result, x, y)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_transposes_and_adjoints(where, rng, layout):
    x, y = (random_dense(rng, (11, 11), np.complex64, 0.4) for _ in range(2))
    a, b = sparse_on(where, x, layout), sparse_on(where, y)
    lefts = [(a, x), (a.T, x.T), (a.H, x.conj().T), (a.H.T, x.conj())]
    rights = [(b, y), (b.T, y.T), (b.H, y.conj().T), (on(where, y), y), (on(where, y).T, y.T)]
    for (p, dense_p), (q, dense_q) in itertools.product(lefts, rights):
        assert_equal(p @ q, dense_p @ dense_q)
        assert_equal(q @ p, dense_q @ dense_p)


def awkward_entries(rng, rows, columns):
    """Unsorted and repeated entries with empty rows, and perhaps one row that holds most of them."""
    count = rng.choice([0, 1, 30, 3000]) if rows and columns else 0
    row = rng.choice(rng.integers(max(rows, 1), size=rows // 2 + 1), count)
    if rng.random() < 0.5:
        row[count // 8 :] = rows // 2
    order = rng.permutation(count)
    return row[order], rng.integers(max(columns, 1), size=count)


def awkward_matrix(rng, where, shape, dtype):
    rows, columns = awkward_entries(rng, *shape)
    values = random_dense(rng, rows.shape, dtype)
    if dtype.kind in "iu":  # Repeats must add up within their type.
        repeats = np.zeros(shape, dtype=np.int64)
        np.add.at(repeats, (rows, columns), 1)
        values = np.trunc(values / repeats[rows, columns] / 2).astype(dtype)
    dense = np.zeros(shape, dtype)
    np.add.at(dense, (rows, columns), values)
    layout, indices = rng.choice(LAYOUTS), [rows, columns]
    if layout != "coo":
        major = int(layout == "csc")
        order = np.argsort(indices[major], kind="stable")
        indices, values = [each[order] for each in indices], values[order]
        indices[major] = np.searchsorted(indices[major], np.arange(shape[major] + 1))
    index_type = rng.choice([np.int32, np.int64])
    return from_arrays(where, str(layout), shape, *(each.astype(index_type) for each in indices), values), dense


@pytest.mark.parametrize("seed", range(60))
def test_awkward_matrices(where, seed):
    rng = np.random.default_rng(seed)
    m, n = rng.choice([0, 1, 2, 17, 70], 2, p=[0.08, 0.12, 0.1, 0.35, 0.35]).tolist()
    k = int(rng.choice([0, 1, 33, 2500], p=[0.08, 0.12, 0.4, 0.4]))
    dtype = np.dtype(rng.choice(["?", "i1", "u4", "i8", "f4", "f8", "c16"]))
    (a, x), (b, y), (c, z) = (awkward_matrix(rng, where, shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    assert_equal(a, x)
    for result in (a @ on(where, y), on(where, x) @ b, a @ b, spmul.matmul(a, b, scratch_bytes=1)):
        assert_equal(result, x @ y)
    vector = random_dense(rng, k, dtype)
    assert_equal(a @ on(where, vector), x @ vector)
    total = spmul.matmul(a, b, beta=1, c=c)
    assert_equal(total, x @ y + z)
    for matrix in (a, a @ b, total):
        assert_canonical(matrix)


def test_a_sparse_result_keeps_entries_that_cancel(where):
    product = sparse_on(where, np.array([[1, -1]])) @ sparse_on(where, np.array([[2], [2]]))
    assert product.to_scipy().data.tolist() == [0]


def test_many_trues_do_not_wrap_to_false(where):
    row = np.ones((1, 65536), bool)
    a = sparse_on(where, row)
    assert_equal(a @ on(where, row[0]), [True])
    assert_equal(a @ a.T, [[True]])


@pytest.mark.parametrize(
    "kinds", ["".join(each) for each in itertools.product("sd", repeat=4) if each[:2] != ("d", "d")]
)
def test_alpha_beta_and_out_of_either_kind(where, rng, kinds):
    dense = [random_dense(rng, shape, np.float32, 0.5) for shape in ((5, 7), (7, 6), (5, 6), (5, 6))]
    a, b, c, out = (
        sparse_on(where, each, "csc") if kind == "s" else on(where, each.copy())
        for each, kind in zip(dense, kinds, strict=True)
    )
    x, y, z, old = dense
    result = spmul.matmul(a, b, alpha=2, beta=-0.5, c=c)
    assert isinstance(result, spmul.SparseMatrix) == kinds.startswith("sss")
    assert_equal(result, 2 * x @ y - 0.5 * z)
    assert spmul.matmul(a, b, beta=3, out=out) is out
    assert_equal(out, x @ y + 3 * old)
    spmul.matmul(a, b, alpha=-1, beta=1, c=c, out=out)
    assert_equal(out, z - x @ y)


@pytest.mark.parametrize("alpha", [3, -(2**40) - 1, 1.0, 0.5, 2j], ids=str)
@pytest.mark.parametrize("dtype", ["?", "i8", "f4", "c8"])
def test_alpha_promotes_as_a_python_number_does(where, rng, alpha, dtype):
    x, y = (random_dense(rng, (4, 4), "?").astype(dtype) for _ in range(2))
    for b in (on(where, y), sparse_on(where, y)):
        assert_equal(spmul.matmul(sparse_on(where, x), b, alpha=alpha), in_default_floats(where, alpha * (x @ y)))


def test_strided_operands_and_outputs(rng):
    x, y = random_dense(rng, (40, 30), "f4", 0.3), random_dense(rng, (60, 70), "f4")
    a = sparse_on(NUMPY, x)
    for b in (y[::2, ::-2], y[:30].copy("F"), np.broadcast_to(y[0], (30, 70)), y[::-2, 3], y[:30].astype(">f4")):
        expected = x @ b
        result = a @ b
        assert result.flags.c_contiguous
        assert_equal(result, expected)
        memory = np.zeros((*expected.shape[::-1], 2), np.float32)
        spmul.matmul(a, b, out=memory[..., 0].T)
        assert_equal(memory[..., 0].T, expected)
        assert not memory[..., 1].any()


def test_numpy_arrays_that_c_cannot_read_as_they_lie():
    a = spmul.as_sparse(np.eye(3, dtype=np.float32))
    unaligned = np.zeros(25, np.uint8)[1:].view(np.float64)
    part_strides = np.zeros(3, [("value", np.complex64), ("gap", np.float32)])["value"]
    for x in (unaligned, part_strides):
        x[:] = [1, 2, 3]
        assert_equal(a @ x, x)
        with pytest.raises(spmul.ArgumentError, match="unaligned"):
            spmul.matmul(a, np.ones(3, np.float32), out=x)


def test_batches_of_dense_operands(where, rng):
    x, right, left = (random_dense(rng, shape, "f4", 0.7) for shape in ((4, 5), (2, 3, 5, 6), (2, 3, 6, 4)))
    a, c = sparse_on(where, x), random_dense(rng, (3, 1, 6), "f4")
    assert_equal(on(where, left) @ a, left @ x)
    assert_equal(spmul.matmul(a, on(where, right), alpha=2, beta=3, c=on(where, c)), 2 * x @ right + 3 * c)
    assert_equal(a @ on(where, right[:0]), x @ right[:0])


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_bias_and_activation(where, rng, activation):
    x, y, bias = (random_dense(rng, shape, "f4") / 2 for shape in ((4, 5), (5, 3), 3))
    result = spmul.matmul(sparse_on(where, x), on(where, y), bias=on(where, bias), activation=activation)
    options = {"approximate": "tanh"} if activation == "gelu_tanh" else {}
    function = getattr(torch.nn.functional, activation.removesuffix("_tanh"))
    expected = function(torch.from_numpy(x @ y + bias), **options).numpy()
    np.testing.assert_allclose(to_numpy(result), expected, atol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["i1", "i8", "u1", "u2", "u4", "u8"])
def test_integers_wrap_with_a_bias_as_they_do_without(place, rng, dtype):
    x, y, z = (random_dense(rng, (4, 4), dtype) for _ in range(3))
    a, b, c = spmul.as_sparse(place.put(x)), place.put(y), place.put(z)
    for number in (-1, 1000, 2**63 + 1):
        wrapped = np.array([number % 2**64], np.uint64).astype(dtype)
        expected = wrapped * (x @ y + z)
        assert_equal(spmul.matmul(a, b, alpha=number, beta=number, c=c), expected)
        result = spmul.matmul(a, b, alpha=number, beta=number, c=c, bias=number, activation="relu")
        assert_equal(result, np.maximum(expected + wrapped, 0))


def test_a_byte_swapped_bias():
    a = spmul.as_sparse(np.eye(2, dtype="u2"))
    assert_equal(spmul.matmul(a, np.ones(2, "u2"), bias=np.array([255, 256], ">u2")), np.uint16([256, 257]))


def test_with_a_bias_out_may_be_c_and_lie_between_the_other_operands(place):
    a, memory = spmul.as_sparse(place.put(np.eye(2))), place.put(np.arange(12.0).reshape(2, 6))
    spmul.matmul(a, memory[:, :2], beta=1, bias=memory[:, 4:], out=memory[:, 2:4])
    assert_equal(memory, [[0.0, 1, 6, 9, 4, 5], [6, 7, 24, 27, 10, 11]])
    with pytest.raises(spmul.ArgumentError, match="out overlaps bias"):
        spmul.matmul(a, memory[:, :2], bias=memory[:, 3:5], out=memory[:, 2:4])


@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_gradients_reach_the_dense_operands(where, rng, dtype):
    matrix = random_dense(rng, (3, 4), dtype, 0.6)
    a, dense = sparse_on(where, matrix), torch.from_numpy(matrix).to(where.device)
    shapes = [(4, 2), (3, 2), 2, (2, 2, 3), 4]
    leaves = [torch.tensor(rng.standard_normal(shape), device=where.device, requires_grad=True) for shape in shapes]
    x, c, bias, batch, vector = leaves

    def gradients(*results):
        return torch.autograd.grad(sum(each.add_(1).abs().square().sum() for each in results), leaves)

    found = gradients(spmul.matmul(a, x, alpha=2, beta=0.5, c=c, bias=bias), batch @ a, a @ vector)
    x, batch, vector = (each.to(dense.dtype) for each in (x, batch, vector))
    expected = gradients(2 * dense @ x + 0.5 * c + bias, batch @ dense, dense @ vector)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(to_numpy(one), to_numpy(other), strict=True)


def test_a_view_of_out_sees_its_new_contents(where, rng):
    x = random_dense(rng, (4, 4), "c8", 0.5)
    a = sparse_on(where, x)
    transposed = a.T
    spmul.matmul(a, a, out=a.H)
    assert_equal(a, (x @ x).conj().T)
    assert_equal(transposed, (x @ x).conj())


def test_threads_may_share_a_matrix_from_its_first_use(where, rng):
    x = random_dense(rng, (50, 50), "i1", 0.3)
    a = sparse_on(where, x)

    def use(dtype):
        y = np.ones((50, 3), dtype)
        assert_equal(a.T @ on(where, y), product_of(x.T, y))
        assert a.nbytes > 0

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, ["i4", "i8", "f4", "f8"] * 4))


@pytest.mark.gpu
def test_a_product_can_be_captured_after_its_first_call(rng):
    x, y = random_dense(rng, (300, 200), "f4", 0.1), random_dense(rng, (200, 8), "i2")
    a, b = sparse_on(CUDA, x), on(CUDA, np.zeros_like(y))
    a @ b
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = a @ b
    b.copy_(on(CUDA, y))
    graph.replay()
    assert_equal(result, x @ y)


FULL = np.ones((2, 2))
REPEATING = np.lib.stride_tricks.as_strided(FULL, strides=(0, 8))


@pytest.mark.parametrize(
    ("b", "options", "error", "message"),
    [
        (np.ones(3), {}, ValueError, r"a is \[2, 2\] and b is \[3\]; expected b to have 2 rows"),
        (np.ones((4, 3, 2)), {}, ValueError, "expected b to have 2 rows"),
        (np.ones(()), {}, ValueError, "at least one dimension"),
        ([1, 2], {}, TypeError, "b is a list"),
        (np.array(["x", "y"]), {}, TypeError, "the type of b is <U1"),
        (FULL, {"out": np.zeros((2, 3))}, ValueError, r"out is \[2, 3\]; expected \[2, 2\]"),
        (FULL, {"out": np.zeros((2, 2), int)}, TypeError, "out is int64, which cannot hold float64"),
        (FULL, {"out": FULL}, ValueError, "out overlaps b"),
        (FULL, {"out": FULL, "bias": 1}, ValueError, "out overlaps b"),
        (np.eye(2), {"out": FULL, "bias": FULL[0]}, ValueError, "out overlaps bias"),
        (np.eye(2), {"out": FULL, "bias": 1, "beta": 1, "c": FULL.T}, ValueError, "out overlaps c"),
        (np.eye(2), {"out": REPEATING, "bias": 1}, ValueError, "overlap one another"),
        (FULL, {"bias": np.ma.masked_array([1, 2], [0, 1])}, TypeError, "bias is a masked array"),
        (FULL, {"bias": np.ones(2, ml_dtypes.float8_e5m2)}, TypeError, "the type of bias is float8_e5m2"),
        (FULL, {"bias": 1, "out_dtype": "fp8_e5m2"}, TypeError, "out_dtype is float8_e5m2"),
        (FULL, {"alpha": 10**400}, ValueError, "alpha is too large"),
        (FULL, {"out": sp.csr_array((2, 2))}, TypeError, "a SparseMatrix from as_sparse"),
        (FULL, {"out": np.zeros((2, 2)), "out_dtype": "fp32"}, TypeError, "but out_dtype is float32"),
        (FULL, {"beta": 1}, ValueError, "no c or out"),
        (FULL, {"beta": 1, "c": np.ones(3)}, ValueError, r"c is \[3\]"),
        (FULL, {"alpha": "2"}, TypeError, "alpha is a str"),
        (FULL, {"alpha": np.ones(2)}, TypeError, "alpha is an array"),
        (FULL, {"alpha": 1j, "activation": "relu"}, TypeError, "expected real numbers"),
        (FULL, {"scratch_bytes": -1}, ValueError, "scratch_bytes is -1"),
        (FULL, {"kernel": "wide"}, ValueError, "2:4 kernels"),
        (sp.csr_array(FULL), {"bias": 1}, ValueError, "need a dense result"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(b, options, error, message):
    with pytest.raises(error, match=message) as caught:
        spmul.matmul(spmul.as_sparse(FULL), b, **options)
    assert isinstance(caught.value, spmul.Error)
    assert (FULL == 1).all()


@pytest.mark.gpu
def test_operands_on_different_devices_are_refused():
    for a, b in ((sparse_on(CUDA, FULL), FULL), (sparse_on(NUMPY, FULL), on(CUDA, FULL))):
        with pytest.raises(spmul.DeviceError):
            a @ b
        with pytest.raises(spmul.DeviceError):
            spmul.matmul(a, a, out=spmul.as_sparse(b))
