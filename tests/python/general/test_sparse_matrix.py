"""as_sparse and SparseMatrix: to and from SciPy, PyTorch and CuPy."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import spmul
from places import CUDA
from sparse_support import LAYOUTS, TYPES, assert_equal, from_arrays, on, random_dense, sparse_on

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

DENSE = np.float32([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 4, 5]])


@pytest.mark.parametrize("layout", [*LAYOUTS, "bsr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", [sp.coo_array, sp.coo_matrix])
def test_from_scipy_and_back(kind, layout):
    a = spmul.as_sparse(kind(DENSE).asformat(layout))
    assert (a.shape, a.nnz, a.dtype, a.device) == ((3, 4), 5, np.float32, "cpu")
    assert a.layout == a.to_scipy().format == (layout if layout in LAYOUTS else "csr")
    assert_equal(a.to_scipy().toarray(), DENSE)
    assert spmul.as_sparse(a) is a


@pytest.mark.parametrize("layout", LAYOUTS)
def test_from_pytorch_and_back(device, layout):
    dense = torch.from_numpy(DENSE).to(device)
    tensor = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    a = spmul.as_sparse(tensor)
    assert (a.dtype, a.device, a.to_torch().layout) == (torch.float32, dense.device, tensor.layout)
    assert torch.equal(a.to_dense(), dense)
    assert torch.equal(a.to_torch().to_dense(), dense)
    assert torch.equal(a @ dense.T, dense @ dense.T)
    assert torch.equal((a.T @ tensor).to_dense(), dense.T @ dense)


def test_a_tensor_that_is_not_coalesced(device):
    tensor = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], [1, 2, 3], (2, 2), device=device, check_invariants=True)
    assert_equal(spmul.as_sparse(tensor), [[0, 2], [4, 0]])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_from_cupy_and_back(layout):
    cupy = pytest.importorskip("cupy")
    sparse = pytest.importorskip("cupyx.scipy.sparse")
    with cupy.cuda.Stream(non_blocking=True):
        used = cupy.get_default_memory_pool().used_bytes
        given = getattr(sparse, f"{layout}_matrix")(sp.coo_matrix(DENSE).asformat(layout))
        before = used()
        a = spmul.as_sparse(given)
        assert used() - before >= a.nbytes
        for b in (cupy.asarray(DENSE.T), torch.from_numpy(DENSE).cuda().T):
            result = a @ b
            assert type(result) is type(b)
            assert_equal(result, DENSE @ DENSE.T)
        assert a.to_cupy().format == layout
        assert_equal(a.to_cupy().toarray(), DENSE)
        assert_equal(a.to_torch().to_dense(), DENSE)
        assert_equal(spmul.as_sparse(DENSE).to_cupy(layout=layout).toarray(), DENSE)
        assert_equal(spmul.matmul(a, cupy.asarray(DENSE.T), bias=-9, activation="relu"), (DENSE @ DENSE.T - 9).clip(0))
        out = on(CUDA, sp.csr_array((3, 3)))
        assert_equal(spmul.matmul(a, a.T, out=out), (DENSE @ DENSE.T).astype(float))
        with pytest.raises(TypeError, match="CuPy has no sparse matrices of int8"):
            spmul.as_sparse(cupy.ones((2, 2), "i1")).to_cupy()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type_converts_among_the_layouts(where, dtype):
    dense = random_dense(np.random.default_rng(0), (6, 9), dtype, 0.4)
    widened = dense.astype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else dense
    for a in (spmul.as_sparse(on(where, dense)), *(sparse_on(where, dense, layout) for layout in LAYOUTS)):
        assert a.nnz == np.count_nonzero(dense)
        for layout in LAYOUTS:
            assert_equal(a.to_scipy(layout=layout).toarray(), widened)
            assert_equal(a.H.to_scipy(layout=layout).toarray(), widened.conj().T.astype(widened.dtype))
            assert_equal(spmul.as_sparse(a.to_torch(layout=layout)), dense)


def test_later_changes_to_either_side_are_not_seen():
    source = sp.csr_array(DENSE)
    a = spmul.as_sparse(source)
    for other in (source, a.to_scipy()):
        other.data[:], other.indices[:] = 9, 99
    assert_equal(a, DENSE)


@pytest.mark.parametrize(
    ("layout", "rows", "columns", "message"),
    [
        ("csr", [0, 1, 3], [0, 2, 3], r"col_indices\[2\] is 3; expected an index from 0 to 2"),
        ("csr", [0, 1, 3], [0, -1, 2], r"col_indices\[1\] is -1"),
        ("csr", [0, 1, 2], [0, 1, 2], r"row_indices\[2\] is 2; expected pointers that end at 3"),
        ("csr", [1, 1, 3], [0, 1, 2], "expected the first pointer to be 0"),
        ("csr", [0, 3], [0, 1, 2], r"row pointers have shape \(2,\); expected \(3,\)"),
        ("csr", [0, 1, 3], [0, 1, 2, 0], r"column indices have shape \(4,\); expected \(3,\)"),
        ("csc", [0, 1, 0], [0, 2, 1, 3], r"col_indices\[2\] is 1, after 2; expected pointers that never fall"),
        ("coo", [0, 2**32, 1], [0, 1, 2], r"row_indices\[1\] is 4294967296"),
        ("coo", [0, 0.5, 1], [0, 1, 2], "row indices have type float64"),
    ],
)
def test_a_bad_index_is_reported_with_its_position(where, layout, rows, columns, message):
    with pytest.raises(spmul.Error, match=message):
        from_arrays(where, layout, (2, 3), rows, columns, [1.0, 2, 3])


def test_index_arrays_of_any_integer_type_and_stride():
    source = sp.csr_array(DENSE)
    source.indptr, source.indices = source.indptr.astype(np.uint8), np.repeat(source.indices, 2)[::2]
    assert_equal(spmul.as_sparse(source), DENSE)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [[1.0]], "m is a list"),
        (lambda: np.ones(3), "expected a matrix"),
        (lambda: torch.ones(2, 2, 2).to_sparse(), "expected a matrix"),
        (lambda: torch.ones(2, 2).to_sparse(1), "blocks of values"),
        (lambda: torch.ones(2, 2).to_sparse_bsr((2, 2)), "blocks of values"),
        (lambda: torch.ones(2, 2, dtype=torch.float8_e5m2), "fp8_e5m2"),
        (lambda: sp.csr_array(DENSE, dtype=np.longdouble), "float128"),
        (lambda: sp.coo_array((1, 2**31)), "expected sizes from 0 to"),
    ],
)
def test_what_is_no_matrix_is_refused(make, message):
    with pytest.raises(spmul.Error, match=message):
        spmul.as_sparse(make())


def test_moving_between_libraries_and_devices(device):
    a = spmul.as_sparse(sp.coo_array(DENSE))
    assert a.to("cpu") is a
    moved = a.T.to(device, framework="torch")
    assert (moved.layout, moved.device.type) == ("coo", device)
    assert isinstance(moved.to_dense(), torch.Tensor)
    assert_equal(moved.to("cpu", framework="numpy"), DENSE.T)


def test_the_result_is_of_the_dense_operands_kind():
    assert isinstance(spmul.as_sparse(DENSE) @ torch.ones(4), torch.Tensor)
    assert isinstance(np.ones(3) @ spmul.as_sparse(torch.from_numpy(DENSE)), np.ndarray)
    assert_equal(spmul.matmul(sp.csr_array(DENSE), DENSE.T), DENSE @ DENSE.T)
    assert_equal(sp.csr_array(DENSE) @ spmul.as_sparse(DENSE).T, DENSE @ DENSE.T)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_a_copy_is_independent(where, duplicate):
    square = DENSE[:, :3]
    a = sparse_on(where, square, "coo").T
    other = duplicate(a)
    assert repr(other) == repr(a)
    spmul.matmul(a, a, out=a)
    assert_equal(other, square.T)


def test_it_is_a_linear_operator_to_scipys_solvers():
    rng = np.random.default_rng(0)
    matrix = sp.diags_array([-1, 4, -1 + 0.5j], offsets=[-1, 0, 1], shape=(40, 40), format="csr")
    a, x = spmul.as_sparse(matrix), rng.standard_normal(40)
    for solver in (sp.linalg.gmres, sp.linalg.bicg, sp.linalg.lsqr):
        np.testing.assert_allclose(solver(a, matrix @ x)[0], x, atol=1e-3)
    np.testing.assert_allclose(sp.linalg.cg(a.H @ a, a.H @ (a @ x))[0], x, atol=1e-3)
    largest = sp.linalg.svds(a, k=1, return_singular_vectors=False, v0=x)
    np.testing.assert_allclose(largest, np.linalg.norm(matrix.toarray(), 2))
