"""What every sparse object shares."""

from typing import Any


class SparseOperand:
    """Gives `@` the meaning of `matmul`, with the sparse object on either side."""

    __slots__ = ("__weakref__",)

    # NumPy and CuPy then leave `array @ sparse` to __rmatmul__.
    __array_ufunc__ = None

    def __matmul__(self, other: Any) -> Any:
        import spmul  # matmul knows every kind of operand, so it is defined after them.

        return spmul.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        import spmul

        return spmul.matmul(other, self)
