"""Matrix Market files, to and from SciPy and NumPy arrays."""

from typing import Any, BinaryIO, TextIO

import numpy as np
import scipy.io
import scipy.sparse
from numpy.typing import NDArray

from spmul._io.matrices.market_entries import Entries, read_entries
from spmul._io.matrices.market_header import Header, line_error, read_header


def read(file: TextIO) -> Any:
    header = read_header(file)
    entries = read_entries(file, header)
    return _dense(header, entries.values) if header.is_dense else _sparse(header, entries)


def write(file: BinaryIO, matrix: Any) -> None:
    # A float32's shortest digits name another double, and double is what readers parse into.
    widest = {"f": np.float64, "c": np.complex128}.get(matrix.dtype.kind, np.int64)
    dtype = np.uint64 if matrix.dtype == np.uint64 else widest
    if scipy.sparse.issparse(matrix):
        coo = matrix.tocoo()
        if matrix.dtype == np.bool_:
            coo.sum_duplicates()  # As integers, two trues would add up to 2.
        matrix = scipy.sparse.coo_array((coo.data.astype(dtype, copy=False), (coo.row, coo.col)), shape=coo.shape)
    else:
        matrix = (matrix[:, None] if matrix.ndim == 1 else matrix).astype(dtype, copy=False)
    if matrix.size == 0:
        _write_empty(file, matrix)
    else:
        scipy.io.mmwrite(file, matrix, symmetry="general")


def _write_empty(file: BinaryIO, matrix: Any) -> None:
    """SciPy's writer calls every empty matrix real, and cannot write an array with no rows."""
    field = {"f": "real", "c": "complex", "i": "integer", "u": "unsigned-integer"}[matrix.dtype.kind]
    layout, count = ("coordinate", " 0") if scipy.sparse.issparse(matrix) else ("array", "")
    file.write(f"%%MatrixMarket matrix {layout} {field} general\n{matrix.shape[0]} {matrix.shape[1]}{count}\n".encode())


def _mirrored(values: NDArray[Any], symmetry: str) -> NDArray[Any]:
    return -values if symmetry == "skew-symmetric" else values.conj() if symmetry == "hermitian" else values


def _dense(header: Header, values: NDArray[Any]) -> NDArray[Any]:
    if header.symmetry == "general":
        return np.ascontiguousarray(values.reshape(header.columns, header.rows).T)
    matrix = np.zeros((header.rows, header.rows), values.dtype)
    stored = np.triu(np.ones(matrix.shape, bool), int(header.symmetry == "skew-symmetric"))
    matrix[stored] = _mirrored(values, header.symmetry)
    matrix.T[stored] = values  # Last, so that the diagonal is as written.
    return matrix


def _sparse(header: Header, entries: Entries) -> Any:
    rows, columns, values = entries.rows, entries.columns, entries.values
    if header.symmetry != "general":
        _refuse_both_triangles(header, rows, columns)
        off = rows != columns
        rows, columns = np.concatenate([rows, columns[off]]), np.concatenate([columns, rows[off]])
        values = np.concatenate([values, _mirrored(values[off], header.symmetry)])
    return scipy.sparse.coo_array((values, (rows, columns)), shape=(header.rows, header.columns))


def _refuse_both_triangles(header: Header, rows: NDArray[Any], columns: NDArray[Any]) -> None:
    """An entry may lie in either triangle. A whole matrix under a symmetric banner would be read doubled."""
    below, above = rows > columns, rows < columns
    if not (below.any() and above.any()):
        return
    high, low = np.maximum(rows, columns), np.minimum(rows, columns)
    order = np.lexsort((low, high))
    high, low, below = high[order], low[order], below[order]
    clashes = np.flatnonzero((high[1:] == high[:-1]) & (low[1:] == low[:-1]) & (below[1:] != below[:-1]))
    if clashes.size:
        row, column = int(high[clashes[0]]) + 1, int(low[clashes[0]]) + 1
        cause = f"a {header.symmetry} file stores one triangle, but this one has both ({row}, {column}) and "
        raise line_error(header.size_line, f"{cause}({column}, {row}); if it is whole, its banner should say 'general'")
