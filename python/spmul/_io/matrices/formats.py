"""Choosing a file's format: by its content when reading, and by its name when writing."""

import bz2
import errno
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from spmul._core.errors import ArgumentError, FormatError
from spmul._io.atomic import replacing
from spmul._io.matrices import market, numpy_files, smtx
from spmul._io.matrices.lines import line_error, quoted

_START_BYTES = 1 << 14

# The formats that are known by their first bytes.
_READERS: dict[bytes, Callable[[Any, str], Any]] = {
    b"\x93NUMPY": lambda file, _: numpy_files.read_npy(file),
    b"PK\x03\x04": lambda file, _: numpy_files.read_npz(file),
    b"\x1f\x8b": lambda file, name: _read(gzip.open(file), name),  # noqa: SIM115
    b"BZh": lambda file, name: _read(bz2.open(file), name),  # noqa: SIM115
    b"\xfd7zXZ": lambda file, name: _read(lzma.open(file), name),  # noqa: SIM115
}

# Formats that people keep matrices in but that spmul does not read: how each starts, and what to do.
_THEN = "and save the matrix with spmul.write_matrix"
_OTHER_FORMATS = {
    rb"MATLAB 7\.3|\x89HDF": f"an HDF5 file, as MATLAB 7.3's .mat files are; read it with h5py, {_THEN}",
    rb"MATLAB |.\0\0\0.{9}\0\0\0.\0\0\0\w+\0": f"a MATLAB .mat file; read it with scipy.io.loadmat, {_THEN}",
    rb"# Created by Octave": f"Octave's text; save it with -v7, read that with scipy.io.loadmat, {_THEN}",
    rb"(?i:([^\n]*\n){2}[rcipq][suhzr][ae]( +\d+){3})": (
        f"a Harwell-Boeing or Rutherford-Boeing file; get its Matrix Market form, or try scipy.io.hb_read, {_THEN}"
    ),
    rb".{257}ustar": "a tar archive; unpack it with tar xf, and give the matrix file in it",
    rb"PK\x05\x06": "an empty zip archive",
    rb"7z\xbc\xaf|Rar!": "a 7z or RAR archive; unpack it, and give the matrix file in it",
    rb"\x28\xb5\x2f\xfd": "packed by zstd; unpack it with unzstd",
    rb"\x80[\2-\5]": f"a pickle, which is never loaded; if you trust it, load it yourself, {_THEN}",
    rb".{4}\0\0\0\0\{": "a safetensors checkpoint; read it with spmul.load",
    rb"PAR1": f"a Parquet table; build a scipy.sparse.coo_array from its columns, {_THEN}",
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; run git lfs pull",
    rb"\s*<(?i:!doctype|html)": "a web page; download the file itself",
}
_TABLE_ADVICE = f"If this is an edge list or a CSV table, read it with numpy.loadtxt, build a SciPy coo_array, {_THEN}"


def _read(file: Any, name: str) -> Any:
    start = file.read(_START_BYTES)
    file.seek(0)
    for signature, reader in _READERS.items():
        if start.startswith(signature):
            return reader(file, name)
    # Only comments may hold anything but ASCII, so a wrong guess at an 8-bit encoding does no harm.
    with io.TextIOWrapper(file, json.detect_encoding(start), errors="replace") as text:
        head = text.read(_START_BYTES)
        text.seek(0)
        if re.match(r"\s*%%?matrixmarket\s", head + "\n", re.IGNORECASE):
            return market.read(text)
        for pattern, advice in _OTHER_FORMATS.items():
            if re.match(pattern, start, re.DOTALL):
                raise FormatError(f"this is {advice}")
        if ".smtx" in name.lower():
            return smtx.read(text)
    expected = f"expected a Matrix Market banner such as {market.BANNER!r}"
    if not (first := head.strip().partition("\n")[0]):
        raise line_error(1, f"the file is empty; {expected}")
    raise line_error(1, f"{expected}, found {quoted(first)}. {_TABLE_ADVICE}")


def read(path: Path) -> Any:
    """A SciPy sparse array or a NumPy array."""
    with path.open("rb") as file:
        try:
            return _read(file if file.seekable() else io.BytesIO(file.read()), path.name)
        except FormatError:
            raise
        # zipfile raises RuntimeError for encryption or an unknown method, and ValueError for a member's name.
        except (EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):  # EINVAL: an archive pointed outside itself.
                raise
            raise FormatError(f"the data is damaged or cut short: {error}") from None


def _write_gzipped_market(file: BinaryIO, matrix: Any) -> None:
    # With no name or time in the header, the same matrix gives the same bytes.
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
        market.write(packed, matrix)  # type: ignore[arg-type]


_WRITERS: dict[str, Callable[[BinaryIO, Any], None]] = {
    ".mtx": market.write,
    ".mtx.gz": _write_gzipped_market,
    ".npz": numpy_files.write_npz,
    ".npy": numpy_files.write_npy,
}


def writer_for(path: Path) -> Callable[[BinaryIO, Any], None]:
    for ending, writer in _WRITERS.items():
        if path.name.lower().endswith(ending):
            return writer
    raise ArgumentError(f"cannot tell the format from the name {path}; expected it to end in {', '.join(_WRITERS)}")


def write(path: Path, matrix: Any) -> None:
    writer = writer_for(path)
    with replacing(path) as file:
        writer(file, matrix)
