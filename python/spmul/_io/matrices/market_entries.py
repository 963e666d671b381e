"""The entries of a Matrix Market file: checked here, converted by SciPy's parser.

That parser stops at the first character it does not know and ignores the rest of the line, so it reads `1.5D+02` and
`1,5` as 1.5 and 1. It is therefore given only lines that match a strict grammar. Matching each line would take ten
times as long as parsing it. But with every digit replaced by 0, a million lines have only a few hundred distinct
outlines, and matching those is enough.
"""

import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
import scipy.io
from numpy.typing import NDArray

from spmul._core.errors import FormatError
from spmul._io.matrices.market_header import Header, line_error, quoted

BLOCK_CHARACTERS = 1 << 22

_OUTLINE = bytes.maketrans(b"123456789", b"000000000")
_TIDY = bytes.maketrans(b"d\t\f\v", b"e   ")  # Fortran writes a double's exponent with D
_COMMENT = re.compile(rb"%[^\n]*")
_INDEX = rb"0+"
_INTEGER = rb"-?0+"
_REAL = rb"-?(?:(?:0+(?:\.0*)?|\.0+)(?:[eE][-+]?0+)?|inf|infinity|nan)"
_VALUE = {"integer": _INTEGER, "unsigned-integer": _INDEX}
_LEADING_PLUS = re.compile(rb"\+(?<![^ \n]\+)(?=[0-9.in])")


@dataclass(frozen=True)
class Entries:
    """Zero-based. In an array file, the indices mean nothing."""

    rows: NDArray[Any]
    columns: NDArray[Any]
    values: NDArray[Any]


def read_entries(file: TextIO, header: Header) -> Entries:
    """Reads block by block, so that memory follows what the file holds and not what its header promises."""
    blocks: list[Entries] = []
    count, last_line = 0, header.size_line
    while text := file.read(BLOCK_CHARACTERS) + file.readline():
        block = _Block(text.encode(), last_line + 1, header)
        if count + block.entries > header.entries:
            cause = f"more entries than the {header.entries} that line {header.size_line} declares"
            raise line_error(block.line_of(header.entries - count), cause)
        if block.entries:
            blocks.append(block.parse())
        count, last_line = count + block.entries, last_line + block.lines
    if count < header.entries:
        cause = f"the file ends after {count} of the {header.entries} entries that line {header.size_line} declares"
        raise line_error(last_line, cause)
    return _joined(blocks, header)


def _joined(blocks: list[Entries], header: Header) -> Entries:
    if not blocks:
        types = {"integer": np.int64, "unsigned-integer": np.uint64, "complex": np.complex128}
        return Entries(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, types.get(header.field, np.float64)))
    values = [block.values for block in blocks]
    if any(part.dtype == np.uint64 for part in values):
        if any(part.min() < 0 for part in values):
            raise FormatError("no 64-bit type holds both the negative integers and those of 2**63 and more")
        values = [part.view(np.uint64) for part in values]
    rows, columns = [block.rows for block in blocks], [block.columns for block in blocks]
    return Entries(np.concatenate(rows), np.concatenate(columns), np.concatenate(values))


def _tidied(text: bytes) -> bytes:
    """The same numbers on the same lines, as the strict grammar spells them."""
    return _LEADING_PLUS.sub(b"", _COMMENT.sub(b"", text).lower().translate(_TIDY))


class _Block:
    """Whole lines of the file's body. Constructing one checks its syntax."""

    def __init__(self, text: bytes, first_line: int, header: Header) -> None:
        self._header, self._first_line = header, first_line
        self._original = self._text = text.removesuffix(b"\n")
        self._names = header.index_names + header.value_names
        value = _VALUE.get(header.field, _REAL)
        self._words = [_INDEX] * len(header.index_names) + [value] * len(header.value_names)
        self._grammar = re.compile(rb"[ \t]*" + rb"[ \t]+".join(self._words) + rb"[ \t]*")

        odd = self._odd_outlines()
        if any(outline.strip() for outline in odd):
            self._text = _tidied(self._text)
            odd = self._odd_outlines()
        if faulty := {outline for outline in odd if outline.strip()}:
            raise self._syntax_error(faulty)
        self.lines = self._text.count(b"\n") + 1
        kept = list(filter(bytes.strip, self._text.split(b"\n"))) if odd else None
        self._body = self._text if kept is None else b"\n".join(kept)
        self.entries = self.lines if kept is None else len(kept)

    def line_of(self, entry: int) -> int:
        return [number for number, _ in self._numbered_entries()][entry]

    def parse(self) -> Entries:
        field = self._header.field
        # Some writers put uint64 values under the integer banner.
        may_be_unsigned = field == "integer" and self._header.symmetry != "skew-symmetric" and b"-" not in self._body
        for attempt in [field, "unsigned-integer"] if may_be_unsigned else [field]:
            try:
                entries = self._parse_as(attempt)
            except (ValueError, OverflowError):
                continue
            if not self._has_overflowed(entries.values):
                return entries
        raise self._range_error(2**64 if may_be_unsigned or field == "unsigned-integer" else 2**63)

    def _odd_outlines(self) -> set[bytes]:
        outlines = set(self._text.translate(_OUTLINE).split(b"\n"))
        return {outline for outline in outlines if not self._grammar.fullmatch(outline)}

    def _parse_as(self, field: str) -> Entries:
        header, body = self._header, self._body
        if header.is_dense:
            sizes = f"array {field} general\n{self.entries} 1"
        elif header.is_vector:  # SciPy reads no vectors, so this one becomes a matrix of one row.
            sizes = f"coordinate {field} general\n1 {header.rows} {self.entries}"
            body = b"1 " + body.replace(b"\n", b"\n1 ")
        else:
            sizes = f"coordinate {field} general\n{header.rows} {header.columns} {self.entries}"
        stream = io.BytesIO(b"".join([f"%%MatrixMarket matrix {sizes}\n".encode(), body, b"\n"]))
        matrix = scipy.io.mmread(stream, spmatrix=False)
        if header.is_dense:
            return Entries(np.zeros(0, np.int32), np.zeros(0, np.int32), matrix.ravel())
        rows, columns = (matrix.col, matrix.row) if header.is_vector else (matrix.row, matrix.col)
        return Entries(rows, columns, matrix.data)

    def _has_overflowed(self, values: NDArray[Any]) -> bool:
        if values.dtype.kind in "fc":
            infinities = np.count_nonzero(np.isinf(values.view(np.float64)))
            return bool(infinities) and infinities != self._body.count(b"inf")
        return self._header.symmetry == "skew-symmetric" and values.min() == -(2**63)

    def _numbered_entries(self) -> Iterator[tuple[int, bytes]]:
        lines = enumerate(self._text.split(b"\n"), self._first_line)
        return ((number, line) for number, line in lines if line.strip())

    def _written_words(self, number: int) -> list[str]:
        line = self._original.split(b"\n")[number - self._first_line]
        return [word.decode() for word in _COMMENT.sub(b"", line).split()]

    def _syntax_error(self, faulty: set[bytes]) -> FormatError:
        number, line = next(entry for entry in self._numbered_entries() if entry[1].translate(_OUTLINE) in faulty)
        written, outlines = self._written_words(number), line.translate(_OUTLINE).split()
        if len(written) == len(self._names):
            for name, pattern, word, outline in zip(self._names, self._words, written, outlines, strict=True):
                if not re.fullmatch(pattern, outline):
                    return line_error(number, f"the {name} is {quoted(word)}; expected {self._wanted(name, word)}")
        words = "one value a line" if self._names == ("value",) else f"{', '.join(self._names)} (separated by spaces)"
        expected = f"{words} in this {self._header.field} file"
        return line_error(number, f"expected {expected}, found {quoted(' '.join(written))}")

    def _wanted(self, name: str, word: str) -> str:
        if name in self._header.index_names:
            return "a whole number, counted from 1"
        if self._header.field in _VALUE:
            return f"digits only, as the banner says {self._header.field!r}"
        return "a number with a decimal point and no commas" if "," in word else "a number such as -1.5e+02"

    def _range_error(self, integer_limit: int) -> FormatError:
        header = self._header
        lowest = -(2**63) + (header.symmetry == "skew-symmetric")
        limits = {"row": header.rows, "column": header.columns}
        for number, line in self._numbered_entries():
            for position, (name, word) in enumerate(zip(self._names, line.split(), strict=True)):
                if name in limits:
                    fits, expected = _is_within(word, 1, limits[name]), f"1 to {limits[name]}"
                elif header.field in _VALUE:
                    fits, expected = _is_within(word, lowest, integer_limit - 1), "a 64-bit integer"
                else:
                    fits, expected = b"inf" in word or not math.isinf(float(word)), "at most 1.8e308 in magnitude"
                if not fits:
                    written = quoted(self._written_words(number)[position])
                    return line_error(number, f"the {name} {written} is out of range; expected {expected}")
        return line_error(self._first_line, "SciPy's parser refused the entries that start here")


def _is_within(word: bytes, lowest: int, highest: int) -> bool:
    return len(word) < 100 and lowest <= int(word) <= highest  # Python refuses to convert thousands of digits
