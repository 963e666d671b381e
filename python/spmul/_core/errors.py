"""What spmul raises. Each error is also the built-in class that Python code would expect."""

import re
from collections.abc import Mapping, Sequence
from typing import SupportsFloat, TypeVar

T = TypeVar("T")


class Error(Exception):
    """The base of every error that spmul raises."""

    def __str__(self) -> str:
        """Messages quote names from files, which must not reach a terminal as escape sequences."""
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], super().__str__())


class ArgumentError(Error, ValueError):
    """A wrong shape, stride, size or option."""


class DTypeError(Error, TypeError):
    """An element type, or a kind of object, that the operation or the card does not support."""


class PatternError(Error, ValueError):
    """A weight that is not pruned. Its first bad group starts at `row` and `column`; `batch` counts in C order."""

    def __init__(self, message: str, row: int, column: int, batch: int = 0) -> None:
        super().__init__(message)
        self.row, self.column, self.batch = row, column, batch

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.row, self.column, self.batch)


class DeviceError(Error, RuntimeError, ValueError):
    """A missing or failing GPU, or operands on different devices (PyTorch's RuntimeError and CuPy's ValueError)."""


class FormatError(Error, ValueError):
    """A file that is damaged, or not of the format expected."""


class GradientError(Error, RuntimeError):
    """A tensor that requires a gradient, in a call that cannot give it one."""


class OutOfMemoryError(Error, MemoryError):
    """There was no memory for a result or for scratch. The next call is unaffected."""


class MissingExtraError(Error, ImportError):
    """An optional package that is not installed."""


class InternalError(Error, RuntimeError):
    """A fault in spmul itself."""


class PlanWarning(UserWarning):
    """A plan from another release or card, which was ignored."""


def choose(name: str, value: object, choices: Mapping[str, T]) -> T:
    """What the option `name` means when it is `value`, or an error that lists the choices."""
    if isinstance(value, str) and value in choices:
        return choices[value]
    raise ArgumentError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")


def require_broadcast(name: str, shape: Sequence[int], target: Sequence[int]) -> None:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or not all(size in (full, 1) for size, full in sizes):
        raise ArgumentError(f"{name} is {list(shape)}; expected a shape that broadcasts to {list(target)}")


def require_double(value: SupportsFloat, name: str) -> float:
    """Python's integers and fractions have no largest value."""
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for float64; expected at most 1.8e308 in magnitude") from None
