"""The .smtx patterns of the Deep Learning Matrix Collection: sizes, CSR pointers and columns, a line each."""

import re
from typing import Any, TextIO

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from spmul._io.matrices.lines import line_error, quoted

_NOT_AN_INDEX = re.compile(r"[^0-9, \t\n][^, \t\n]*|[0-9]{19,}")


def read(file: TextIO) -> Any:
    rows, columns, entries = _read_line(file, 1, 3, "sizes (rows, columns, entries)").tolist()
    pointers = _read_line(file, 2, rows + 1, "row pointers")
    indices = _read_line(file, 3, entries, "column indices")
    if file.read().strip():
        raise line_error(4, "expected the end of the file")
    if pointers[0] != 0 or pointers[-1] != entries:
        raise line_error(2, f"the pointers run from {pointers[0]} to {pointers[-1]}; expected 0 to {entries}")
    return scipy.sparse.csr_array((np.ones(entries), indices, pointers), shape=(rows, columns))


def _read_line(file: TextIO, number: int, count: int, what: str) -> NDArray[np.int64]:
    text = file.readline()
    if stray := _NOT_AN_INDEX.search(text):
        raise line_error(number, f"expected {what}, found {quoted(stray.group())}")
    numbers = np.array(text.replace(",", " ").split(), dtype=np.int64)
    if numbers.size != count:
        raise line_error(number, f"expected {count} {what}, found {numbers.size}")
    return numbers
