"""Matrices in files. SciPy is imported with the first call."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from spmul._core.arrays import find_library, type_of
from spmul._core.errors import ArgumentError, DTypeError, FormatError
from spmul._core.extras import require
from spmul._general.foreign import is_foreign
from spmul._general.matrix import SparseMatrix, as_sparse
from spmul._general.promotion import widened
from spmul._io.atomic import check_writable
from spmul._io.paths import accessing


def _formats(purpose: str) -> Any:
    require("scipy.io", purpose)
    return require("spmul._io.matrices.formats", purpose)


def read_matrix(path: str | os.PathLike[str]) -> Any:
    """A SparseMatrix, or a NumPy array from a dense file.

    Reads Matrix Market and .smtx (plain, or packed by gzip, bzip2 or xz), .npy, and .npz from SciPy or NumPy. A file
    that is invalid, or could be misread, raises FormatError with its line and the cause.
    """
    formats = _formats("read_matrix")
    with accessing(path):
        try:
            matrix = formats.read(Path(path))
            return matrix if isinstance(matrix, np.ndarray) else as_sparse(matrix)
        except (FormatError, ArgumentError, DTypeError) as error:
            raise FormatError(f"{path}: {error}") from None


def check_name(path: Path) -> None:
    """Fails as write_matrix would, before the work that makes the matrix."""
    _formats("write_matrix").writer_for(path)
    check_writable(path)


def _storable(m: Any) -> Any:
    """As a SciPy sparse array or a NumPy array, of a type that the files have."""
    if isinstance(m, SparseMatrix) or is_foreign(m):
        matrix = as_sparse(m)
        return (matrix if matrix.ndim == 2 else matrix._with_ndim(2).T).to_scipy()
    if (library := find_library(m)) is None:
        raise DTypeError(f"m is a {type(m).__name__}; expected a SparseMatrix, or a sparse or dense array")
    array = np.asarray(library.to_numpy(library.readable(library.detached(m), "m")))
    element = type_of(array.dtype, "the type of m")
    if element.name.startswith("float8"):
        raise DTypeError(f"m has type {element}, which these files cannot hold; convert it to float32")
    if array.ndim not in (1, 2):
        raise ArgumentError(f"m is {list(array.shape)}; expected a vector or a matrix")
    return array.astype(widened(element).numpy, copy=False)


def write_matrix(path: str | os.PathLike[str], m: Any) -> None:
    """Writes a sparse or dense matrix, or a vector, as the name's ending says: .mtx, .mtx.gz, .npz or .npy (dense).

    Every value reads back exactly; 16-bit floats are written as float32. A failure leaves the old file whole.
    """
    formats = _formats("write_matrix")
    with accessing(path):
        formats.write(Path(path), _storable(m))
