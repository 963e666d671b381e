"""Matrices for the tests of general sparse products, and NumPy's answers."""

import ml_dtypes
import numpy as np
import scipy.sparse as sp

import spmul
from places import NUMPY
from spmul._core.arrays import library_named, library_of
from spmul._general.foreign import Parts

BF16 = np.dtype(ml_dtypes.bfloat16)
TYPES = [*map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]), BF16]
LAYOUTS = ["csr", "csc", "coo"]


def promoted(a, b, where=NUMPY):
    if where.framework == "torch" and (a.kind in "biu") != (b.kind in "biu"):
        return b if a.kind in "biu" else a
    return a if a == b else np.result_type(*(np.float32 if each == BF16 else each for each in (a, b)))


def in_default_floats(where, expected):
    """For NumPy's product of integers and a Python number. If that is no integer, PyTorch's has single precision."""
    narrower = {"f": np.float32, "c": np.complex64} if where.framework == "torch" else {}
    return expected.astype(narrower.get(expected.dtype.kind, expected.dtype))


def random_dense(rng, shape, dtype, density=1.0):
    """Integers span their type, so sums wrap. Floats are small whole numbers, so sums are exact in any order."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    else:
        values = rng.integers(-3, 4, shape) + (1j * rng.integers(-3, 4, shape) if dtype.kind == "c" else 0)
    return np.where(rng.random(shape) < density, values, 0).astype(dtype)


def product_of(a, b):
    dtype = promoted(a.dtype, b.dtype)
    wide = np.float32 if dtype in (np.float16, BF16) else dtype
    return (a.astype(dtype).astype(wide) @ b.astype(dtype).astype(wide)).astype(dtype)


def on(where, operand):
    """A NumPy array or a SciPy matrix as spmul's operand in that place. An array keeps its strides."""
    if not isinstance(operand, np.ndarray):
        return spmul.as_sparse(operand).to(where.device, framework=where.framework)
    return operand if where == NUMPY else library_named("torch").from_numpy(operand, 0 if where.is_gpu else None)


def from_arrays(where, layout, shape, rows, columns, values):
    """Made on the device, from arrays that no other library has checked or sorted."""
    return spmul.SparseMatrix._from_parts(
        Parts(layout, shape, *(on(where, np.asarray(each)) for each in (rows, columns, values)))
    )


def sparse_on(where, dense, layout="csr"):
    """SciPy lacks 16-bit floats, so it lays out the positions of the values and not the values."""
    positions = sp.coo_array(np.where(dense != 0, np.arange(1, dense.size + 1).reshape(dense.shape), 0)).asformat(
        layout
    )
    if layout == "coo":
        rows, columns = positions.row, positions.col
    else:
        rows, columns = (positions.indptr, positions.indices)[:: 1 if layout == "csr" else -1]
    return from_arrays(where, layout, dense.shape, rows, columns, dense.ravel()[positions.data - 1])


def to_numpy(result):
    dense = result.to_dense() if isinstance(result, spmul.SparseMatrix) else result
    return library_of(dense).to_numpy(dense)


def assert_equal(result, expected):
    np.testing.assert_array_equal(to_numpy(result), np.asarray(expected), strict=True)


def assert_canonical(matrix):
    """Sorted, unique indices and valid pointers, as found afresh by SciPy."""
    given = matrix.to_scipy(layout="csr")
    fresh = sp.csr_array((given.data, given.indices, given.indptr), shape=given.shape)
    fresh.check_format(full_check=True)
    assert fresh.has_canonical_format
    assert given.indptr[-1] == matrix.nnz
