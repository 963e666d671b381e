"""What every sparse object shares."""

import operator
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from spmul._core.errors import DTypeError


class _TorchFunction(classmethod):  # type: ignore[type-arg]
    """Dynamo turns `a @ tensor` into `tensor.matmul(a)`, since its table of reflected operators lacks `@`.

    It looks `__torch_function__` up just before it reads that table, so this is the moment to complete it.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if (builtins := sys.modules.get("torch._dynamo.variables.builtin")) is not None:
            reflected = getattr(builtins, "BUILTIN_TO_TENSOR_RFN_MAP", {})
            reflected.setdefault(operator.matmul, sys.modules["torch"].Tensor.__rmatmul__)
        return super().__get__(instance, owner)


class SparseOperand:
    """Gives `@` the meaning of `matmul`, with the sparse object on either side."""

    __slots__ = ("__weakref__",)

    # NumPy and CuPy then leave `array @ sparse` to __rmatmul__.
    __array_ufunc__ = None

    # matmul knows every kind of operand, so it is defined after them, and puts itself here.
    _matmul: ClassVar[Callable[..., Any]]

    # The names of PyTorch's functions that mean `matmul`.
    _products: ClassVar[tuple[str, ...]] = ("matmul", "__matmul__", "__rmatmul__")

    # For PyTorch's other functions of a tensor and a sparse object, the method that computes each. Python would find
    # it by itself, but Dynamo does not.
    _reflections: ClassVar[dict[str, str]] = {}

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        """NumPy would otherwise wrap the object in an array of no axes, and compute with that."""
        if sys._getframe(1).f_code.co_name == "_matmul_dispatch":  # SciPy's `@` needs that to try __rmatmul__.
            return np.empty((), object)
        raise DTypeError(f"a {type(self).__name__} does not become an array by itself; call its to_dense()")

    def __matmul__(self, other: Any) -> Any:
        return SparseOperand._matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return SparseOperand._matmul(other, self)

    @_TorchFunction
    def __torch_function__(cls: Any, /, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Without this, `tensor @ sparse` reaches __rmatmul__ through a C++ exception, which takes 15 us."""
        name = getattr(function, "__name__", "")
        if kwargs or len(args) != 2:
            return NotImplemented
        if name in cls._products:
            return SparseOperand._matmul(*(args[::-1] if name == "__rmatmul__" else args))
        if name in cls._reflections and isinstance(args[1], cls):
            return getattr(args[1], cls._reflections[name])(args[0])
        return NotImplemented
