"""Matrix Market files. SciPy parses them, behind one pass for what it would refuse or misread."""

import io
import itertools
import re
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np
import scipy.io
import scipy.sparse

from spmul._core.errors import FormatError
from spmul._general.foreign import LARGEST_DIMENSION
from spmul._io.matrices.lines import Column, line_error, quoted, respell_block, respell_line

BLOCK_CHARACTERS = 1 << 22
BANNER = "%%MatrixMarket matrix coordinate real general"

# What follows an entry's indices. Some writers put uint64 values under the integer banner.
_FIELDS = {
    **{name: [Column("value")] for name in ("real", "double", "float")},
    "complex": [Column("real part"), Column("imaginary part")],
    "integer": [Column("integer value", range(-(2**63), 2**64))],
    "unsigned-integer": [Column("integer value", range(2**64))],
    "pattern": [],
}
_BANNER_WORDS = {
    "object": ("matrix", "vector"),
    "format": ("coordinate", "array"),
    "field": tuple(_FIELDS),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}
_CONTRADICTIONS = [
    ("array", "pattern"),
    ("unsigned-integer", "skew-symmetric"),
    *(("vector", symmetry) for symmetry in _BANNER_WORDS["symmetry"][1:]),
]


class _Header(NamedTuple):
    layout: str
    field: str
    symmetry: str
    shape: tuple[int, int]  # A vector is one column.
    entries: int  # as stored, before symmetry is expanded
    size_line: int
    columns: list[Column]
    has_one_index: bool


def _read_banner(text: str, line: int) -> list[str]:
    _, *words = text.lower().split()
    if len(words) != len(_BANNER_WORDS):
        wanted = f"the banner must name an object, format, field and symmetry, as in {BANNER!r}"
        raise line_error(line, f"{wanted}, but it names {quoted(' '.join(words))}")
    for word, (role, choices) in zip(words, _BANNER_WORDS.items(), strict=True):
        if word not in choices:
            raise line_error(line, f"the banner's {role} is {quoted(word)}; expected one of {', '.join(choices)}")
    for first, second in _CONTRADICTIONS:
        if first in words and second in words:
            raise line_error(line, f"a file cannot be both {first!r} and {second!r}")
    return words


def _read_header(file: TextIO) -> _Header:
    lines = enumerate(iter(file.readline, ""), 1)
    line, text = next((line, text) for line, text in lines if text.strip())
    kind, layout, field, symmetry = _read_banner(text, line)
    axes = ["row", "column"] if kind == "matrix" else ["row"]
    wanted = [Column(f"number of {axis}s", range(LARGEST_DIMENSION + 1)) for axis in axes]
    wanted += [Column("number of entries", range(2**63))] if layout == "coordinate" else []
    for line, text in lines:
        if sizes := [int(word) for word in respell_line(text, wanted, line).split()]:
            break
    else:
        raise line_error(line, "expected the sizes, found the end of the file")

    rows, cols = sizes[0], sizes[1] if kind == "matrix" else 1
    if symmetry != "general" and rows != cols:
        raise line_error(line, f"a {symmetry} matrix must be square, but this one is {rows} x {cols}")
    values = _FIELDS[field]
    if (field, symmetry) == ("integer", "skew-symmetric"):  # Each value is negated too.
        values = [Column("integer value", range(1 - 2**63, 2**63))]
    if layout == "coordinate":
        entries, indices = sizes[-1], [Column(axis, range(1, n + 1)) for axis, n in zip(axes, sizes, strict=False)]
    else:
        triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
        entries, indices = rows * cols if symmetry == "general" else triangle, []
    field = "real" if field in ("double", "float") else field
    return _Header(layout, field, symmetry, (rows, cols), entries, line, indices + values, len(indices) == 1)


def _scipy_header(header: _Header, field: str) -> bytes:
    """It has as many lines as the file's own, and the same length for any field."""
    sizes = (*header.shape, header.entries) if header.layout == "coordinate" else header.shape
    banner = f"%%MatrixMarket matrix {header.layout} {field:16} {header.symmetry}\n"
    return (banner + "%\n" * (header.size_line - 2) + " ".join(map(str, sizes)) + "\n").encode()


def _clean_copy(file: TextIO, header: _Header) -> io.BytesIO:
    """Counts the entries too, since SciPy allocates all that a header promises before it reads any."""
    clean, count, line = io.BytesIO(), 0, header.size_line
    declared = f"{header.entries} that line {header.size_line} declares"
    clean.write(_scipy_header(header, header.field))
    while text := file.read(BLOCK_CHARACTERS) + file.readline():
        block, filled = respell_block(text, header.columns, line + 1)
        if count + len(filled) > header.entries:
            raise line_error(filled[header.entries - count], f"more entries than the {declared}")
        if header.has_one_index:  # SciPy reads no vectors.
            block = re.sub(rb"(?m)^[ \t]*[0-9]+", rb"\g<0> 1", block)
        clean.write(block)
        count, line = count + len(filled), line + block.count(b"\n")
    if count < header.entries:
        raise line_error(line, f"the file ends after {count} entries, of the {declared}")
    return clean


def _parse(clean: io.BytesIO, header: _Header, field: str) -> Any:
    clean.seek(0)
    clean.write(_scipy_header(header, field))
    try:  # SciPy moves its stream even after it has failed, so each try has its own. The bytes are not copied.
        return scipy.io.mmread(io.BytesIO(clean.getvalue()), spmatrix=False)
    except OverflowError:
        if field != "integer":
            raise
        return _parse(clean, header, "unsigned-integer")


def _refuse_both_triangles(matrix: Any, header: _Header) -> None:
    """An entry may lie in either triangle. A whole matrix under a symmetric banner would be read doubled."""
    # SciPy puts the mirrored entries after the stored ones.
    rows, cols = (index[: header.entries].astype(np.int64) for index in matrix.coords)
    below, above, size = rows > cols, rows < cols, header.shape[0]
    if below.any() and above.any():
        clashes = np.intersect1d((rows * size + cols)[below], (cols * size + rows)[above])
        if clashes.size:
            row, col = clashes[0] // size + 1, clashes[0] % size + 1
            cause = f"a {header.symmetry} file stores one triangle, but this has both ({row}, {col}) and ({col}, {row})"
            raise line_error(header.size_line, f"{cause}; if it is whole, its banner should say 'general'")


def read(file: TextIO) -> Any:
    """A SciPy sparse array or a NumPy array, from a file that starts with a banner."""
    header = _read_header(file)
    clean = _clean_copy(file, header)
    if header.layout == "array" and header.entries == 0:  # SciPy's parser would divide by the zero rows.
        types = {"real": np.float64, "complex": np.complex128, "integer": np.int64, "unsigned-integer": np.uint64}
        return np.zeros(header.shape, types[header.field])
    try:
        matrix = _parse(clean, header, header.field)
    except (ValueError, OverflowError) as error:
        # The pass leaves two faults to SciPy: an index out of range, and a negative value in a file that needs uint64.
        if not (found := re.match(r"Line (\d+)", str(error))):
            raise FormatError(str(error)) from None
        line = int(found[1])
        file.seek(0)
        respell_line(next(itertools.islice(file, line - 1, None)), header.columns, line)
        raise line_error(line, "no 64-bit type holds both the negative integers and those of 2**63 and more") from None
    if header.layout == "coordinate" and header.symmetry != "general":
        _refuse_both_triangles(matrix, header)
    return matrix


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
