"""The banner and the size line of a Matrix Market file."""

import re
from dataclasses import dataclass
from typing import TextIO

from spmul._core.errors import FormatError
from spmul._general.foreign import LARGEST_DIMENSION

_MOST_ENTRIES = 2**63 - 1

_BANNER = "%%MatrixMarket matrix coordinate real general"
_BANNER_WORDS = {
    "object": ("matrix", "vector"),
    "format": ("coordinate", "array"),
    "field": ("real", "double", "complex", "integer", "unsigned-integer", "pattern"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


def line_error(line: int, cause: str) -> FormatError:
    return FormatError(f"line {line}: {cause}")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


@dataclass(frozen=True)
class Header:
    """A vector is described as a matrix of one column."""

    is_vector: bool
    is_dense: bool
    field: str
    symmetry: str
    rows: int
    columns: int
    entries: int  # as stored, before symmetry is expanded
    size_line: int

    @property
    def index_names(self) -> tuple[str, ...]:
        return () if self.is_dense else ("row",) if self.is_vector else ("row", "column")

    @property
    def value_names(self) -> tuple[str, ...]:
        return {"pattern": (), "complex": ("real part", "imaginary part")}.get(self.field, ("value",))


def read_header(file: TextIO) -> Header:
    """Leaves the file at the line after the sizes."""
    number, text = _next_line(file, 0, skip_comments=False)
    if not text:
        raise line_error(1, f"the file is empty; expected a banner such as {_BANNER!r}")
    kind, layout, field, symmetry = _parse_banner(number, text)
    is_vector, is_dense = kind == "vector", layout == "array"
    if is_vector and symmetry != "general":
        raise line_error(number, f"a vector cannot be {symmetry}")
    if is_dense and field == "pattern":
        raise line_error(number, "an array holds values, so its field cannot be 'pattern'")
    if field == "unsigned-integer" and symmetry == "skew-symmetric":
        raise line_error(number, "unsigned integers cannot be skew-symmetric")

    names = ["rows"] + ([] if is_vector else ["columns"]) + ([] if is_dense else ["entries"])
    number, text = _next_line(file, number, skip_comments=True)
    sizes = _parse_sizes(number, text, names)
    rows, columns = sizes["rows"], sizes.get("columns", 1)
    if symmetry != "general" and rows != columns:
        raise line_error(number, f"a {symmetry} matrix must be square, but this one is {rows} x {columns}")
    triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
    entries = sizes.get("entries", rows * columns if symmetry == "general" else triangle)
    field = "real" if field == "double" else field
    return Header(is_vector, is_dense, field, symmetry, rows, columns, entries, number)


def _next_line(file: TextIO, number: int, *, skip_comments: bool) -> tuple[int, str]:
    """The next line with anything on it, and its number. At the end of the file, the text is empty."""
    for line in iter(file.readline, ""):
        number += 1
        if text := (line.partition("%")[0] if skip_comments else line).strip():
            return number, text
    return number, ""


def _parse_banner(number: int, text: str) -> list[str]:
    first, *words = text.lower().split()
    if first not in ("%%matrixmarket", "%matrixmarket"):
        raise line_error(number, f"expected a Matrix Market banner such as {_BANNER!r}, found {quoted(text)}")
    if len(words) != len(_BANNER_WORDS):
        raise line_error(number, f"the banner must name an object, format, field and symmetry, as in {_BANNER!r}")
    for word, (role, choices) in zip(words, _BANNER_WORDS.items(), strict=True):
        if word not in choices:
            raise line_error(number, f"the banner's {role} is {quoted(word)}; expected one of {', '.join(choices)}")
    return words


def _parse_sizes(number: int, text: str, names: list[str]) -> dict[str, int]:
    words = text.split()
    if len(words) != len(names):
        found = quoted(text) if text else "the end of the file"
        raise line_error(number, f"expected the sizes ({', '.join(names)}), found {found}")
    for name, word in zip(names, words, strict=True):
        largest = _MOST_ENTRIES if name == "entries" else LARGEST_DIMENSION
        if not re.fullmatch(r"\+?[0-9]{1,40}", word) or int(word) > largest:
            raise line_error(number, f"the number of {name} is {quoted(word)}; expected 0 to {largest}")
    return dict(zip(names, map(int, words), strict=True))
