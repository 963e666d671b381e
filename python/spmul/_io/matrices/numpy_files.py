"""NumPy's .npy, and the .npz archives of scipy.sparse.save_npz.

numpy.load allocates what a header promises before it reads, so the data is read here. Nothing is unpickled.
"""

import math
import tokenize
import zipfile
from types import SimpleNamespace
from typing import IO, Any, BinaryIO

import numpy as np
import scipy.sparse
from numpy.lib import format as npy
from numpy.typing import NDArray

from spmul._core.errors import FormatError

_PIECE_BYTES = 1 << 22
_LARGEST_ITEM = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}
_INDEX_ARRAYS = {
    "csr": ("indices", "indptr"),
    "csc": ("indices", "indptr"),
    "bsr": ("indices", "indptr"),
    "coo": ("row", "col"),
    "dia": ("offsets",),
}


def read_npy(file: IO[bytes]) -> NDArray[Any]:
    return _as_matrix(_read_array(file))


def read_npz(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if len(names) == 1:
            return _as_matrix(_read_member(archive, names[0]))
        if "format" not in names:
            found = ", ".join(names[:8]) or "no array"
            raise FormatError(f"expected one array or the arrays of scipy.sparse.save_npz, found {found}")
        return _read_sparse(archive, names)


def write_npy(file: BinaryIO, matrix: Any) -> None:
    # Given a real file, NumPy writes through C's stdio, and misses a disk that fills in the last buffer.
    stream: Any = SimpleNamespace(write=file.write)
    npy.write_array(stream, matrix.toarray() if scipy.sparse.issparse(matrix) else matrix, allow_pickle=False)


def write_npz(file: BinaryIO, matrix: Any) -> None:
    if scipy.sparse.issparse(matrix):
        scipy.sparse.save_npz(file, matrix)
    else:
        np.savez_compressed(file, matrix)


def _read_array(file: IO[bytes]) -> NDArray[Any]:
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_column_major, dtype = read_header(file)
    # Python 3.12's tokenizer raises SystemError for a null byte after an indented line.
    except (ValueError, TypeError, SyntaxError, SystemError, tokenize.TokenError) as error:
        raise FormatError(f"damaged .npy header: {error}") from None
    if dtype.hasobject:
        raise FormatError("the array holds pickled Python objects, which are never loaded")
    if min(shape, default=0) < 0 or dtype.itemsize == 0:
        raise FormatError(f"damaged .npy header: shape {shape} of {dtype}")
    promised, data = math.prod(shape) * dtype.itemsize, bytearray()
    while len(data) < promised and (piece := file.read(min(_PIECE_BYTES, promised - len(data)))):
        data += piece
    if len(data) < promised:
        raise FormatError(f"the header promises {promised} bytes ({dtype}, shape {shape}), but {len(data)} follow")
    if file.read(1):  # Reaching the end also makes gzip and zip verify their checksums.
        raise FormatError(f"more data follows the {promised} bytes ({dtype}, shape {shape}) that the header declares")
    array = np.frombuffer(data, dtype).reshape(shape, order="F" if is_column_major else "C")
    return array.astype(dtype.newbyteorder("="), copy=False)


def _as_numbers(array: NDArray[Any]) -> NDArray[Any]:
    if array.itemsize > _LARGEST_ITEM.get(array.dtype.kind, 0):
        raise FormatError(f"the array's type is {array.dtype}; expected bool, or numbers of up to 64 bits a part")
    return array


def _as_matrix(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim not in (1, 2):
        raise FormatError(f"the array's shape is {array.shape}; expected a vector or a matrix")
    return _as_numbers(array)


def _read_member(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    try:
        with archive.open(f"{name}.npy") as member:
            return _read_array(member)
    except KeyError:
        raise FormatError(f"the archive lacks the array {name!r}") from None
    except (FormatError, RuntimeError) as error:  # zipfile's word for encryption or an unknown compression
        raise FormatError(f"{name}.npy: {error}") from None


def _read_integers(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    array = _read_member(archive, name)
    if array.dtype.kind not in "iu":
        raise FormatError(f"the array {name!r} holds {array.dtype}; expected integers")
    return array


def _read_sparse(archive: zipfile.ZipFile, names: list[str]) -> Any:
    label = _read_member(archive, "format")
    layout = label.item() if label.size == 1 else None
    layout = layout.decode("latin-1") if isinstance(layout, bytes) else layout
    if layout not in _INDEX_ARRAYS:
        raise FormatError(f"the sparse format is {layout!r}; expected one of {', '.join(_INDEX_ARRAYS)}")
    shape = tuple(_read_integers(archive, "shape").ravel().tolist())
    if len(shape) != 2:
        raise FormatError(f"the shape is {shape}; expected a matrix")
    values = _as_numbers(_read_member(archive, "data"))
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    if layout == "coo" and "coords" in names:
        indices = tuple(_read_integers(archive, "coords"))
    else:
        indices = tuple(_read_integers(archive, name) for name in _INDEX_ARRAYS[layout])
    parts = (values, indices) if layout == "coo" else (values, *indices)
    try:
        return getattr(scipy.sparse, f"{layout}_array")(parts, shape=shape)
    except (ValueError, TypeError, OverflowError, ZeroDivisionError) as error:
        raise FormatError(f"the {layout} arrays do not fit together: {error}") from None
