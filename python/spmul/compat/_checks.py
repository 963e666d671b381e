"""Argument checks that both interfaces share."""

import operator
from typing import Any

from spmul._core.errors import ArgumentError, DTypeError


def integer(value: Any, name: str, least: int = 0, most: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} is a {type(value).__name__}; expected an integer") from None
    if not least <= number <= most:
        raise ArgumentError(
            f"{name} is {number}; expected {f'at least {least}' if number < least else f'at most {most}'}"
        )
    return number


def require_product_shapes(a: tuple[int, int], b: tuple[int, int], **results: tuple[int, int]) -> None:
    if a[1] != b[0]:
        raise ArgumentError(f"A has {a[1]} columns, but B has {b[0]} rows; expected them to be equal")
    for name, (rows, cols) in results.items():
        if (rows, cols) != (a[0], b[1]):
            raise ArgumentError(f"{name} is {rows} x {cols}; expected {a[0]} x {b[1]}")
