"""What every sparse object shares."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

from spmul._core.errors import DTypeError


class SparseOperand:
    """Gives `@` the meaning of `matmul`, with the sparse object on either side."""

    __slots__ = ("__weakref__",)

    # NumPy and CuPy then leave `array @ sparse` to __rmatmul__.
    __array_ufunc__ = None

    # matmul knows every kind of operand, so it is defined after them, and puts itself here.
    _matmul: ClassVar[Callable[..., Any]]

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        """NumPy would otherwise wrap the object in an array of no axes, and compute with that."""
        raise DTypeError(f"a {type(self).__name__} does not become an array by itself; call its to_dense()")

    def __matmul__(self, other: Any) -> Any:
        return SparseOperand._matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return SparseOperand._matmul(other, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Without this, `tensor @ sparse` reaches __rmatmul__ through a C++ exception, which takes 15 us."""
        if getattr(function, "__name__", "") in ("matmul", "__matmul__") and not kwargs:
            return SparseOperand._matmul(*args)
        return NotImplemented
