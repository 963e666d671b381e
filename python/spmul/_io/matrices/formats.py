"""Choosing a file's format: by its content when reading, and by its name when writing."""

import bz2
import codecs
import errno
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from spmul._core.errors import ArgumentError, FormatError
from spmul._io.atomic import replacing
from spmul._io.matrices import market, numpy_files, smtx

_UNPACKING_ERRORS = (
    EOFError,
    OSError,
    NotImplementedError,
    UnicodeDecodeError,  # From the name of an archive's member.
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


def read(path: Path) -> Any:
    """A SciPy sparse array or a NumPy array."""
    with path.open("rb") as file:
        try:
            return _read_stream(file, is_smtx=".smtx" in path.name.lower())
        except _UNPACKING_ERRORS as error:
            if getattr(error, "errno", None) not in (None, errno.EINVAL):  # EINVAL: an archive pointed outside itself.
                raise
            raise FormatError(f"the compressed data is damaged or cut short: {error}") from None


def _read_stream(file: Any, *, is_smtx: bool) -> Any:
    with ExitStack() as stack:
        if file.peek(3).startswith(b"\x1f\x8b"):
            file = stack.enter_context(gzip.open(file))
        elif file.peek(3).startswith(b"BZh"):
            file = stack.enter_context(bz2.open(file))
        start = file.peek(6)
        if start.startswith(b"\x93NUMPY"):
            return numpy_files.read_npy(file)
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return numpy_files.read_npz(file)
        # Only comments may hold anything but ASCII, so a wrong guess at an 8-bit encoding does no harm.
        encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = stack.enter_context(io.TextIOWrapper(file, encoding, errors="replace"))
        return smtx.read(text) if is_smtx else market.read(text)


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
