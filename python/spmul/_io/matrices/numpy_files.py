"""NumPy's .npy, and .npz archives of one dense array or of scipy.sparse.save_npz. Nothing is unpickled."""

import io
import math
import tokenize
from types import SimpleNamespace
from typing import IO, Any, BinaryIO

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from spmul._core.errors import FormatError

_LARGEST_ITEM = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}
_INDEX_ARRAYS = ("shape", "indices", "indptr", "row", "col", "coords", "offsets")


def _checked_type(file: IO[bytes], size: int, what: str) -> np.dtype[Any]:
    """NumPy allocates all that a header promises before it reads, and ignores what follows the array."""
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    # Python 3.12's tokenizer raises SystemError for a null byte after an indented line.
    except (ValueError, TypeError, SyntaxError, SystemError, tokenize.TokenError) as error:
        raise FormatError(f"{what} has a damaged header: {error}") from None
    if dtype.hasobject:
        raise FormatError(f"{what} holds pickled Python objects, which are never loaded")
    if (promised := math.prod(shape) * dtype.itemsize) != (found := size - file.tell()):
        raise FormatError(f"{what} has {found} bytes, but its header promises {promised} ({dtype}, shape {shape})")
    return dtype


def _as_matrix(array: Any) -> Any:
    if array.ndim not in (1, 2):
        raise FormatError(f"the array's shape is {array.shape}; expected a vector or a matrix")
    if array.dtype.itemsize > _LARGEST_ITEM.get(array.dtype.kind, 0):
        raise FormatError(f"the array's type is {array.dtype}; expected bool, or numbers of up to 64 bits a part")
    return array.astype(array.dtype.newbyteorder("="), copy=False) if isinstance(array, np.ndarray) else array


def read_npy(file: IO[bytes]) -> Any:
    size = file.seek(0, io.SEEK_END)  # Reaching the end also verifies a compressed file's checksum.
    file.seek(0)
    _checked_type(file, size, "the array")
    file.seek(0)
    return _as_matrix(np.load(file))


def read_npz(file: IO[bytes]) -> Any:
    with np.load(file) as archive:
        types = {}
        for member in filter(lambda member: member.filename.endswith(".npy"), archive.zip.infolist()):
            with archive.zip.open(member) as array:
                types[member.filename.removesuffix(".npy")] = _checked_type(array, member.file_size, member.filename)
        if not types or (len(types) == 1 and len(archive.files) > 1):
            names = ", ".join(archive.files[:4]) or "nothing"
            raise FormatError(f"this is a zip archive of {names}, not an .npz; unzip it, and give one matrix file")
        if len(types) == 1:
            return _as_matrix(archive[next(iter(types))])
        if "format" not in types:
            found = ", ".join(list(types)[:8])
            raise FormatError(f"expected one array or the arrays of scipy.sparse.save_npz, found {found}")
        for name in _INDEX_ARRAYS:  # SciPy would drop a fraction.
            if name in types and types[name].kind not in "iu":
                raise FormatError(f"the array {name!r} holds {types[name]}; expected integers")
        if types.get("data", "") == np.float16:  # SciPy saves such values, but may refuse to load them.
            np.savez(file := io.BytesIO(), **{**archive, "data": archive["data"].astype(np.float32)})
    file.seek(0)
    try:
        return _as_matrix(scipy.sparse.load_npz(file))
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, NotImplementedError) as error:
        raise FormatError(f"the arrays do not make a sparse matrix: {error}") from None


def write_npy(file: BinaryIO, matrix: Any) -> None:
    # Given a real file, NumPy writes through C's stdio, and misses a disk that fills in the last buffer.
    stream: Any = SimpleNamespace(write=file.write)
    npy.write_array(stream, matrix.toarray() if scipy.sparse.issparse(matrix) else matrix, allow_pickle=False)


def write_npz(file: BinaryIO, matrix: Any) -> None:
    if scipy.sparse.issparse(matrix):
        scipy.sparse.save_npz(file, matrix)
    else:
        np.savez_compressed(file, matrix)
