"""The arguments of a general product, checked, with the shape and the type that they lead to."""

import numbers
from dataclasses import dataclass
from typing import Any

from spmul._core.activation import Activation, as_activation
from spmul._core.arrays import Array, Type, find_library, library_of
from spmul._core.errors import ArgumentError, DTypeError, GradientError
from spmul._core.tracing import is_legacy_batch, is_observed, is_tensor, needs_gradient
from spmul._general.foreign import is_foreign
from spmul._general.matrix import SparseMatrix, as_sparse
from spmul._general.promotion import Kind, general_type, kind_of, number_of, promote, promote_with_number


def is_sparse(operand: object) -> bool:
    return isinstance(operand, SparseMatrix)


def native(operand: Any) -> Any:
    return operand._sparse if isinstance(operand, SparseMatrix) else operand


def element_type(operand: Any, name: str) -> Type:
    return operand._type if isinstance(operand, SparseMatrix) else general_type(operand.dtype, f"the type of {name}")


def _operand(given: Any, name: str) -> Any:
    if is_sparse(given) or is_foreign(given):
        matrix = as_sparse(given)
        if needs_gradient(matrix._entries):
            raise GradientError(
                f"{name} comes from a sparse tensor that requires a gradient, which a product cannot give it; "
                "detach the tensor or use torch.no_grad()"
            )
        return matrix
    library_of(given, name)
    return given


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """NumPy's, where one factor is a matrix."""
    if not a or not b:
        raise ArgumentError(f"a is {list(a)} and b is {list(b)}; expected at least one dimension in each")
    if len(b) == 1:
        rows, shape = b[0], a[:-1]
    else:
        rows, shape = b[-2], (*b[:-2], *a[:-1], b[-1])
    if a[-1] != rows:
        raise ArgumentError(f"a is {list(a)} and b is {list(b)}; expected b to have {a[-1]} rows")
    return shape


def _require_broadcast(operand: Array, name: str, shape: tuple[int, ...]) -> None:
    sizes = zip(reversed(operand.shape), reversed(shape), strict=False)
    if operand.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise ArgumentError(f"{name} is {list(operand.shape)}; expected a shape that broadcasts to {list(shape)}")


@dataclass
class Request:
    """activation(alpha * a @ b + beta * c + bias). Each matrix is a SparseMatrix or an array."""

    a: Any
    b: Any
    alpha: complex = 1
    beta: complex = 0
    c: Any = None
    bias: Any = None
    activation: Any = None
    scratch_bytes: Any = None
    names_type: bool = False  # Whether the call has `out` or `out_dtype`.

    def __post_init__(self) -> None:
        if not any(is_sparse(each) or is_foreign(each) for each in (self.a, self.b)):
            kinds = f"a is a {type(self.a).__name__} and b is a {type(self.b).__name__}"
            raise DTypeError(f"{kinds}; expected one of them to be sparse")
        self.a, self.b = _operand(self.a, "a"), _operand(self.b, "b")
        self.shape = _result_shape(tuple(self.a.shape), tuple(self.b.shape))
        self.alpha, self.beta = number_of(self.alpha, "alpha"), number_of(self.beta, "beta")
        factors = promote(element_type(self.a, "a"), element_type(self.b, "b"))
        self.type = promote_with_number(factors, self.alpha)
        # Sums are as wide as the result. But bool factors count only if the caller names a type, as in NumPy.
        self.sum_type = Type.bool if factors is Type.bool and not self.names_type else None
        self._check_c()
        self._check_bias()
        self._check_activation()
        budget = self.scratch_bytes
        if budget is not None and not (isinstance(budget, numbers.Integral) and 0 < int(budget) < 2**63):
            raise ArgumentError(f"scratch_bytes is {budget!r}; expected a positive integer")
        self.scratch_bytes = int(budget or 0)

    def _check_c(self) -> None:
        if self.beta == 0:
            self.c = None
            return
        if self.c is None:
            raise ArgumentError(f"beta is {self.beta}, but there is no c or out to scale")
        self.c = _operand(self.c, "c")
        if is_sparse(self.c) and self.c.shape != self.shape:
            raise ArgumentError(f"c is {list(self.c.shape)}; expected {list(self.shape)}")
        _require_broadcast(self.c, "c", self.shape)
        self.type = promote(self.type, promote_with_number(element_type(self.c, "c"), self.beta))

    def _check_bias(self) -> None:
        if find_library(self.bias) is not None:
            _require_broadcast(self.bias, "bias", self.shape)
            self.type = promote(self.type, element_type(self.bias, "bias"))
        elif self.bias is not None:
            self.bias = number_of(self.bias, "bias")
            self.type = promote_with_number(self.type, self.bias)

    def _check_activation(self) -> None:
        if self.activation is None:
            return
        self.activation = as_activation(self.activation)
        if kind_of(self.type) == Kind.complex:
            raise DTypeError(f"the product has type {self.type}; expected real numbers for {self.activation.name!r}")
        if self.activation != Activation("relu"):
            self.type = promote_with_number(self.type, 1.0)

    @property
    def arrays(self) -> dict[str, Array]:
        """The dense operands, by name. The first gives the result its library."""
        operands = {"a": self.a, "b": self.b, "c": self.c, "bias": self.bias}
        return {name: each for name, each in operands.items() if find_library(each) is not None}

    @property
    def is_tracked(self) -> bool:
        """Whether PyTorch differentiates or traces a dense operand, and so must see each step."""
        tensors = [each for each in (self.a, self.b, self.c, self.bias) if is_tensor(each)]
        return len(tensors) > 0 and (
            is_observed() or any(needs_gradient(each) or is_legacy_batch(each) for each in tensors)
        )

    @property
    def has_epilogue(self) -> bool:
        return self.bias is not None or self.activation is not None

    @property
    def native_arguments(self) -> tuple[Any, Any, complex, complex, Any, int, int]:
        return (
            native(self.a),
            native(self.b),
            self.alpha,
            self.beta,
            native(self.c),
            self.scratch_bytes,
            self.sum_type or 0,
        )
