"""Lines of numbers, checked and respelled for SciPy's parser.

That parser stops at the first character that it does not know, so it reads `1.5D+02`, `1,5` and `50%` as 1.5, 1 and 50.
"""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from spmul._core.errors import FormatError

_NUMBER = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)([de][-+]?[0-9]{1,9})?|inf|infinity|nan)", re.I | re.ASCII)
# A % that touches a number, or that ends its line, may be a percent sign.
_COMMENT = re.compile(r"^\s*%.*|\s%\s*\S.*")
_FORTRAN_EXPONENT = bytes.maketrans(b"dD", b"ee")

# A line's outline has 0 for each digit. A million lines have only a few hundred outlines, so checking those is cheap.
_OUTLINE = bytes.maketrans(b"123456789dDE", b"000000000eee")
# The outlines of numbers that SciPy reads rightly, and that are too short to overflow.
_PLAIN_REAL = rb"-?(0{1,99}(\.0*)?|\.0+)(e-0{1,3}|e\+?00?)?"
_PLAIN_INT32, _PLAIN_INT64 = rb"0{1,9}", rb"0{1,18}"


class Column(NamedTuple):
    name: str
    allowed: range | None = None
    """None stands for any real number."""

    @property
    def plain(self) -> bytes:
        if self.allowed is None:
            return _PLAIN_REAL
        sign = b"-?" if self.allowed.start < 0 else b""
        return sign + (_PLAIN_INT64 if self.allowed.stop > 2**31 else _PLAIN_INT32)


def line_error(line: int, cause: str) -> FormatError:
    return FormatError(f"line {line}: {cause}")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _respell_word(word: str, column: Column, line: int) -> str:
    if not _NUMBER.fullmatch(word):
        wanted = "a number such as -1.5e+02" if column.allowed is None else "a whole number"
        advice = ", with no commas" if "," in word else ", with no percent sign" if "%" in word else ""
        raise line_error(line, f"the {column.name} is {quoted(word)}; expected {wanted}{advice}")
    exact, allowed = Decimal(word.lower().replace("d", "e")), column.allowed
    if allowed is None:
        if math.isinf(value := float(exact)) and exact.is_finite():
            raise line_error(line, f"the {column.name} {quoted(word)} is out of range; expected at most 1.8e308")
        return repr(value)
    if not exact.is_finite() or exact != exact.to_integral_value():
        raise line_error(line, f"the {column.name} is {quoted(word)}; expected a whole number")
    lowest, highest = allowed.start, allowed.stop - 1
    if not lowest <= exact <= highest:
        raise line_error(line, f"the {column.name} {quoted(word)} is out of range; expected {lowest} to {highest}")
    # R writes 100000 as 1e+05, which is exact. C's %g writes 1234567 as 1.23457e+06, which is not.
    if len(digits := exact.as_tuple().digits) >= 6 and exact.adjusted() >= len(digits):
        raise line_error(line, f"the {column.name} {quoted(word)} may have been rounded; expected all of its digits")
    return str(int(exact))


def respell_line(text: str, columns: Sequence[Column], line: int) -> str:
    """Gives nothing for a blank line or a comment."""
    if not (words := _COMMENT.sub("", text).split()):
        return ""
    if len(words) != len(columns):
        names = ", ".join(column.name for column in columns)
        wanted = f"{names} (separated by spaces)" if len(columns) > 1 else f"one {names} a line"
        raise line_error(line, f"expected {wanted} under this banner, found {quoted(text.strip())}")
    return " ".join([_respell_word(word, column, line) for word, column in zip(words, columns, strict=True)])


def respell_block(text: str, columns: Sequence[Column], first_line: int) -> tuple[bytes, Sequence[int]]:
    """The same numbers on the same lines, and which of the lines have any. Only the odd ones are read word by word."""
    text = text.removesuffix("\n")
    outlines = text.encode().translate(_OUTLINE).split(b"\n")
    plain = re.compile(rb"[ \t]*%s[ \t]*" % rb"[ \t]+".join(column.plain for column in columns))
    filled: Sequence[int] = range(first_line, first_line + len(outlines))
    if odd := {outline for outline in set(outlines) if not plain.fullmatch(outline)}:
        lines = [
            respell_line(line, columns, number) if outline in odd else line
            for number, line, outline in zip(filled, text.split("\n"), outlines, strict=True)
        ]
        text, filled = "\n".join(lines), [number for number, line in enumerate(lines, first_line) if line]
    return text.encode().translate(_FORTRAN_EXPONENT) + b"\n", filled
