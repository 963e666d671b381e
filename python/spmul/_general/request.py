"""The arguments of a general product, checked, with the shape and the type that they lead to."""

import numbers
from dataclasses import dataclass
from typing import Any

from spmul._core.activation import Activation, as_activation
from spmul._core.arrays import Array, Library, Type, find_library, library_of
from spmul._core.errors import ArgumentError, DTypeError, choose, require_broadcast
from spmul._general.batches import SEMIRINGS, NativeOptions
from spmul._general.foreign import is_foreign
from spmul._general.matrix import SparseMatrix, as_sparse
from spmul._general.promotion import (
    Kind,
    at_least_as_wide,
    general_type,
    kind_of,
    number_of,
    promote,
    promote_with_number,
    working_type,
)
from spmul._general.stored import is_tracked


def is_sparse(operand: object) -> bool:
    return isinstance(operand, SparseMatrix)


def native(operand: Any) -> Any:
    return operand._sparse if isinstance(operand, SparseMatrix) else operand


def element_type(operand: Any, name: str) -> Type:
    return operand._type if isinstance(operand, SparseMatrix) else general_type(operand.dtype, f"the type of {name}")


def as_operand(given: Any, name: str) -> Any:
    """A SparseMatrix or an array."""
    if is_sparse(given):
        return given
    if is_foreign(given):
        return as_sparse(given)
    library_of(given, name)
    return given


def result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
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
    semiring: Any = "plus_times"
    mask: Any = None
    one_off: bool = False
    names_type: bool = False  # Whether the call has `out` or `out_dtype`.

    def __post_init__(self) -> None:
        if not any(is_sparse(each) or is_foreign(each) for each in (self.a, self.b)):
            kinds = f"a is a {type(self.a).__name__} and b is a {type(self.b).__name__}"
            raise DTypeError(f"{kinds}; expected one of them to be sparse")
        self.a, self.b = as_operand(self.a, "a"), as_operand(self.b, "b")
        self.shape = result_shape(tuple(self.a.shape), tuple(self.b.shape))
        self.alpha, self.beta = number_of(self.alpha, "alpha"), number_of(self.beta, "beta")
        self._check_c()
        library = self.library
        types = element_type(self.a, "a"), element_type(self.b, "b")
        self.factors = working_type(*types, library)
        self.type = promote_with_number(promote(*types, library), self.alpha, library)
        if self.c is not None:
            self.type = promote(self.type, promote_with_number(element_type(self.c, "c"), self.beta, library), library)
        self._check_semiring()
        self._check_mask()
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
        self.c = as_operand(self.c, "c")
        if is_sparse(self.c) and (self.c.shape != self.shape or self.c.ndim != 2):
            raise ArgumentError(f"c is {list(self.c.shape)}; expected {list(self.shape)}, and a matrix if sparse")
        require_broadcast("c", self.c.shape, self.shape)

    def _check_semiring(self) -> None:
        name, self.semiring = self.semiring, choose("semiring", self.semiring, SEMIRINGS)
        if self.semiring and (self.alpha != 1 or self.beta != 0):
            raise ArgumentError(f"alpha and beta cannot scale a {name} product; expected 1 and 0")
        if self.semiring and kind_of(self.type) == Kind.complex:
            raise DTypeError(f"the product has type {self.type}; expected real numbers for {name!r}")

    def _check_mask(self) -> None:
        if self.mask is None:
            return
        if not (is_sparse(self.a) and is_sparse(self.b)):
            raise ArgumentError("mask needs two sparse factors; for two dense ones, call sddmm")
        self.mask = as_operand(self.mask, "mask")
        if not is_sparse(self.mask):
            raise DTypeError(f"mask is a {type(self.mask).__name__}; expected a sparse matrix, such as as_sparse gives")
        if self.mask.shape != self.shape:
            raise ArgumentError(f"mask is {list(self.mask.shape)}; expected {list(self.shape)}")

    def _check_bias(self) -> None:
        if find_library(self.bias) is not None:
            require_broadcast("bias", self.bias.shape, self.shape)
            self.type = promote(self.type, element_type(self.bias, "bias"), self.library)
        elif self.bias is not None:
            self.bias = number_of(self.bias, "bias")
            self.type = promote_with_number(self.type, self.bias, self.library)

    def _check_activation(self) -> None:
        if self.activation is None:
            return
        self.activation = as_activation(self.activation)
        if kind_of(self.type) == Kind.complex:
            raise DTypeError(f"the product has type {self.type}; expected real numbers for {self.activation.name!r}")
        if self.activation != Activation("relu"):
            self.type = promote_with_number(self.type, 1.0, self.library)

    @property
    def arrays(self) -> dict[str, Array]:
        """The dense operands, by name. The first gives the result its library."""
        operands = {"a": self.a, "b": self.b, "c": self.c, "bias": self.bias}
        return {name: each for name, each in operands.items() if find_library(each) is not None}

    @property
    def library(self) -> Library:
        """That of the result, whose rules for types hold."""
        if arrays := list(self.arrays.values()):
            return library_of(arrays[0])
        sparse = [each for each in (self.a, self.b, self.c) if is_sparse(each)]
        first: SparseMatrix = [*(each for each in sparse if each._is_tracked), *sparse][0]
        return first._library

    @property
    def is_tracked(self) -> bool:
        return any(is_tracked(each) for each in (self.a, self.b, self.c, self.bias))

    @property
    def sparse_layout(self) -> str:
        return "csc" if self.a.layout == "csc" else "csr"

    @property
    def has_epilogue(self) -> bool:
        return self.bias is not None or self.activation is not None

    def sum_type(self, result: Type) -> Type:
        """Sums are as wide as the result. But bool factors count only if the caller names a type, as in NumPy."""
        if self.factors is Type.bool and not self.names_type:
            return Type.bool
        return at_least_as_wide(self.factors, result)

    def product_options(self, sum_type: Type) -> NativeOptions:
        """For a @ b alone."""
        mask = None if self.mask is None else self.mask._entries.views[self.mask._pattern]
        return NativeOptions(1, 0, None, self.scratch_bytes, sum_type, self.semiring, mask, bool(self.one_off))

    def native_arguments(self, result: Type) -> tuple[Any, Any, NativeOptions]:
        options = self.product_options(self.sum_type(result))
        return native(self.a), native(self.b), options._replace(alpha=self.alpha, beta=self.beta, c=native(self.c))
