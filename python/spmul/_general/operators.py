"""The operators behind general sparse matrices with tensors. Their derivatives are more of the same operators.

A matrix comes to an operator as the fields of its Contents, with a tensor for the key, and the operation of its view.
"""

import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from spmul import _native
from spmul._core.arrays import Gpu, move
from spmul._core.arrays.torch_library import LIBRARY, TYPES, as_tensor
from spmul._core.operators import define, define_product
from spmul._general.batches import NativeOptions, multiply_batches
from spmul._general.entries import ADJOINT, AS_IS, CONJUGATE, TRANSPOSE, Contents, Entries, native_view
from spmul._general.foreign import LAYOUTS

# The key is read on the host, so a replay would miss a change of matrix. A first use waits for the GPU too.
TAG = torch.Tag.cudagraph_unsafe


def native(key: Tensor, base: int, values: Tensor | None, operation: int = AS_IS) -> _native.Sparse:
    return native_view(int(key), base, None if values is None else values.detach().contiguous(), operation)


def _pattern(key: Tensor, base: int) -> _native.Sparse:
    return native(key, AS_IS, None, base)


class _Values(NamedTuple):
    """The values that the entries hold, in the order of their view `operation`."""

    key: Tensor
    operation: int
    entries: int
    dtype: torch.dtype
    gpu: Gpu

    def run(self) -> Tensor:
        return move(_pattern(self.key, self.operation).values(), LIBRARY, self.gpu)  # type: ignore[no-any-return]

    def describe(self) -> Tensor:
        return torch.empty(self.entries, dtype=self.dtype, device=LIBRARY.device(self.gpu))


class _Coordinates(NamedTuple):
    """The row of each entry, and below that its column."""

    key: Tensor
    base: int
    entries: int
    gpu: Gpu

    def run(self) -> Tensor:
        pattern = _pattern(self.key, self.base)
        *indices, _ = pattern.to_arrays(LAYOUTS["coo"], pattern.type, True)
        return torch.stack([move(each, LIBRARY, self.gpu) for each in indices])

    def describe(self) -> Tensor:
        return torch.empty(2, self.entries, dtype=torch.int64, device=LIBRARY.device(self.gpu))


class _Transpose(NamedTuple):
    """Values in the order of the view `base`, put into the order of its transpose."""

    values: Tensor
    key: Tensor
    base: int

    def run(self) -> Tensor:
        return native(self.key, self.base, self.values, TRANSPOSE).values()  # type: ignore[no-any-return]

    def describe(self) -> Tensor:
        return self.values.new_empty(self.values.shape)

    def saved(self, wanted: Container[str]) -> Container[str]:
        return ("key",)

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        return {"values": general_transpose(dy, self.key, self.base ^ TRANSPOSE)}

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        yield general_transpose(given["values"], self.key, self.base)

    def stacked(self) -> None:
        return None


class _Matmul(NamedTuple):
    """matrix @ dense if `is_left`, or else dense @ matrix, summed in the type of `dense`, which `values` have too.

    The matrix is `rows` x `cols`.
    """

    dense: Tensor
    values: Tensor | None
    key: Tensor
    base: int
    operation: int
    rows: int
    cols: int
    entries: int
    is_left: bool

    def run(self) -> Tensor:
        matrix = native(self.key, self.base, self.values, self.operation)
        a, b = (matrix, self.dense) if self.is_left else (self.dense, matrix)
        product: Tensor = multiply_batches(a, b, NativeOptions(sum_type=TYPES[self.dense.dtype]), LIBRARY, matrix.gpu)
        return product.contiguous().detach()  # Autograd forbids writing to a view that a Function returned.

    def describe(self) -> Tensor:
        shape = list(self.dense.shape)
        shape[-2 if self.is_left and len(shape) > 1 else -1] = self.rows if self.is_left else self.cols
        return self.dense.new_empty(shape)

    def saved(self, wanted: Container[str]) -> Container[str]:
        return ["key", *(other for name, other in (("dense", "values"), ("values", "dense")) if name in wanted)]

    def _by_nodes(self, tensor: Tensor) -> Tensor:
        """The operand or the result as a matrix, with the axis that the product works along first."""
        moved = tensor.movedim(-2 if self.is_left and tensor.ndim > 1 else -1, 0)
        return moved.reshape(moved.shape[0], math.prod(moved.shape[1:]))

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        found = {}
        if "dense" in wanted:
            adjoint = self._replace(dense=dy, operation=self.operation ^ ADJOINT, rows=self.cols, cols=self.rows)
            found["dense"] = general_matmul(*adjoint)
        if "values" in wanted:
            left, right = self._by_nodes(dy), self._by_nodes(self.dense).conj()
            if self.is_left == bool(self.operation & TRANSPOSE):
                left, right = right, left
            sampled = general_sddmm(left, right, self.key, self.base, self.entries)
            found["values"] = sampled.conj() if self.operation & CONJUGATE else sampled
        return found

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        for name, tangent in given.items():
            yield general_matmul(*self._replace(**{name: tangent.to(self.dense.dtype)}))  # type: ignore[arg-type]

    def stacked(self) -> "_Matmul":
        if self.is_left and self.dense.ndim == 2:  # The vectors are rows now.
            return self._replace(operation=self.operation ^ TRANSPOSE, rows=self.cols, cols=self.rows, is_left=False)
        return self


class _Sddmm(NamedTuple):
    """The elements of left @ right.T at the entries of the view `base`. Both have one type."""

    left: Tensor
    right: Tensor
    key: Tensor
    base: int
    entries: int

    def run(self) -> Tensor:
        values = self.describe()
        _native.sample_into(_pattern(self.key, self.base), self.left.detach(), self.right.detach().T, values)
        return values

    def describe(self) -> Tensor:
        return self.left.new_empty(self.entries)

    def saved(self, wanted: Container[str]) -> Container[str]:
        return ("left", "right", "key")

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        def through(operation: int, dense: Tensor, rows: int) -> Tensor:
            sizes = rows, dense.shape[0], self.entries
            return general_matmul(dense.conj(), dy, self.key, self.base, operation, *sizes, True)

        sides = {"left": (AS_IS, self.right, self.left.shape[0]), "right": (TRANSPOSE, self.left, self.right.shape[0])}
        return {name: through(*side) for name, side in sides.items() if name in wanted}

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        for name, tangent in given.items():
            yield general_sddmm(*self._replace(**{name: tangent.to(self.left.dtype)}))  # type: ignore[arg-type]

    def stacked(self) -> None:
        return None


class Factor(NamedTuple):
    values: Tensor
    key: Tensor
    base: int
    operation: int

    def view(self, operation: int) -> "Factor":
        return self._replace(operation=self.operation ^ operation)


class _SparseSddmm(NamedTuple):
    """The elements of a product of two sparse matrices of one type, at the entries of the view `base`."""

    a: Tensor
    a_key: Tensor
    a_base: int
    a_operation: int
    b: Tensor
    b_key: Tensor
    b_base: int
    b_operation: int
    key: Tensor
    base: int
    entries: int

    def run(self) -> Tensor:
        values = self.describe()
        a = native(self.a_key, self.a_base, self.a, self.a_operation)
        b = native(self.b_key, self.b_base, self.b, self.b_operation)
        _native.sample_into(_pattern(self.key, self.base), a, b, values)
        return values

    def describe(self) -> Tensor:
        return self.a.new_empty(self.entries)

    def saved(self, wanted: Container[str]) -> Container[str]:
        return self._fields

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        def at(target: Factor, left: Factor, right: Factor) -> Tensor:
            """left @ right is the gradient of a view, so its operation is undone."""
            left, right = (right, left) if target.operation & TRANSPOSE else (left, right)
            factors = *left.view(target.operation), *right.view(target.operation)
            return general_sparse_sddmm(*factors, target.key, target.base, target.values.shape[0])

        a, b, dc = Factor(*self[:4]), Factor(*self[4:8]), Factor(dy, self.key, self.base, AS_IS)
        products = {"a": (a, dc, b.view(ADJOINT)), "b": (b, a.view(ADJOINT), dc)}
        return {name: at(*product) for name, product in products.items() if name in wanted}

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        for name, tangent in given.items():
            yield general_sparse_sddmm(*self._replace(**{name: tangent.to(self.a.dtype)}))  # type: ignore[arg-type]

    def stacked(self) -> None:
        return None


general_values = define(
    "general_values(Tensor key, int operation, SymInt entries, ScalarType dtype, int? gpu) -> Tensor", _Values, TAG
)
general_coordinates = define(
    "general_coordinates(Tensor key, int base, SymInt entries, int? gpu) -> Tensor", _Coordinates, TAG
)
general_transpose = define_product("general_transpose(Tensor values, Tensor key, int base) -> Tensor", _Transpose, TAG)
general_matmul = define_product(
    "general_matmul(Tensor dense, Tensor? values, Tensor key, int base, int operation, SymInt rows, SymInt cols, "
    "SymInt entries, bool is_left) -> Tensor",
    _Matmul,
    TAG,
)
general_sddmm = define_product(
    "general_sddmm(Tensor left, Tensor right, Tensor key, int base, SymInt entries) -> Tensor", _Sddmm, TAG
)
general_sparse_sddmm = define_product(
    "general_sparse_sddmm(Tensor a, Tensor a_key, int a_base, int a_operation, Tensor b, Tensor b_key, int b_base, "
    "int b_operation, Tensor key, int base, SymInt entries) -> Tensor",
    _SparseSddmm,
    TAG,
)


def values_of(contents: Contents, operation: int) -> Tensor:
    """In the order of that view."""
    entries, values, base, _ = contents
    key = as_tensor(entries.key)
    if values is None:
        return general_values(key, operation, entries.count, LIBRARY.dtype(entries.type), entries.gpu)
    values = as_tensor(values)
    values = values.conj() if operation & CONJUGATE else values
    return general_transpose(values, key, base) if operation & TRANSPOSE else values.clone()


def coordinates_of(entries: Entries, operation: int) -> tuple[Tensor, Tensor]:
    both = general_coordinates(as_tensor(entries.key), operation, entries.count, entries.gpu)
    return both[0], both[1]
