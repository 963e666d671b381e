"""The arithmetic around a product, as SciPy's sparse arrays have it. Gradients flow through all of it."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from spmul._core.arrays import Array, Library, Type, device_name, find_library, library_of, move
from spmul._core.errors import ArgumentError, DeviceError, DTypeError, require_broadcast
from spmul._core.modules import imported
from spmul._core.operand import SparseOperand
from spmul._core.tracing import is_tensor
from spmul._general.entries import Contents
from spmul._general.foreign import Parts, is_foreign
from spmul._general.promotion import Kind, general_type, kind_of, number_of, promote, promote_with_number
from spmul._general.sources import convert
from spmul._general.stored import Matrix, StoredMatrix, gathered, placed


def left_to_scipy(what: str) -> DTypeError:
    return DTypeError(f"a SparseMatrix does not have {what}; call to_scipy() for that")


def _keys(m: StoredMatrix) -> Array:
    """A number for each entry's place. They rise."""
    rows, columns = m._coordinates()
    return rows * m._matrix_shape[1] + columns


def _positions(of: StoredMatrix, among: StoredMatrix) -> Array:
    return imported(of._library.name).searchsorted(_keys(among), _keys(of))


def pattern_of(m: Matrix) -> Matrix:
    """A constant with m's entries, and any values."""
    return m._view([Contents(m._entries)], m._pattern, m._layout, m._ndim)


def _stays_in_arrays(m: StoredMatrix) -> bool:
    """Whether the array library should work on its values. That never waits, but some lack arithmetic on integers."""
    return m._uses_operators or (not m._shared[0].is_stored and kind_of(m._type) >= Kind.real)


def _mapped(m: Matrix, function: Callable[[Array], Array]) -> Matrix:
    """Applies a function to the values as they lie."""
    if not m._is_by_rows and m.ndim == 2:
        return _mapped(m.T, function).T
    result = m._with(function(m.values))
    # With values of its own, a matrix keeps their transpose and other forms from product to product.
    return result if _stays_in_arrays(m) else _scaled_copy(result, 1, result._type)


def _scaled_copy(m: Matrix, factor: complex, element: Type) -> Matrix:
    return m._wrap(m._sparse.add(factor, None, 0, element), m._layout, m._ndim)


def converted(m: Matrix, element: Type) -> Matrix:
    return _mapped(m, lambda values: m._library.cast(values, element))


def _is_sparse(other: Any) -> bool:
    return isinstance(other, SparseOperand) or is_foreign(other)


def _beside(m: Matrix, other: Any) -> tuple[Matrix, Matrix]:
    """Two sparse operands, checked and of one library."""
    other = convert(type(m), other)
    if other.shape != m.shape:
        raise ArgumentError(f"the shapes are {list(m.shape)} and {list(other.shape)}; to broadcast, call to_scipy()")
    if other._gpu != m._gpu:
        raise DeviceError(f"the operands are on {device_name(m._gpu)} and {device_name(other._gpu)}")
    library = other._library if other._is_tracked else m._library
    return m._moved(library, m._gpu), other._moved(library, m._gpu)


def _with_dense(m: StoredMatrix, dense: Array) -> tuple[Library, Type]:
    """The library and the type of the result."""
    library = library_of(dense)
    if (gpu := library.gpu(dense)) != m._gpu and dense.ndim > 0:
        raise DeviceError(f"the operands are on {device_name(m._gpu)} and {device_name(gpu)}")
    require_broadcast("the array", dense.shape, m.shape)
    library = m._library if m._is_tracked or (m._gpu is not None and not is_tensor(dense)) else library
    element = general_type(dense.dtype, "the array's type")
    if is_tensor(dense) and dense.ndim == 0 and kind_of(element) <= kind_of(m._type):
        return library, m._type  # As in PyTorch.
    return library, promote(m._type, element, library)


def _intersection(a: Matrix, b: Matrix) -> Matrix:
    library = a._library
    element = promote(a._type, b._type, library)
    if a._entries is b._entries and a._pattern == b._pattern:
        return a._with(library.cast(a.values, element) * library.cast(b.values, element))

    def match() -> tuple[Matrix, Array, Array]:
        left, right = (pattern_of(each)._moved(library, a._gpu) for each in (a, b))
        keys, others = _keys(left), _keys(right)
        search = imported(library.name).searchsorted
        in_b = search(others, keys)
        is_shared = search(others, keys, side="right") > in_b
        rows, columns = (indices[is_shared] for indices in left._coordinates())
        parts = Parts("coo", a._matrix_shape, rows, columns, is_shared[is_shared])
        return a._from_parts(parts, a._layout, a._ndim), search(keys, keys[is_shared]), in_b[is_shared]

    pattern, in_a, in_b = library.constant(match)
    return pattern._with(library.cast(a.values[in_a], element) * library.cast(b.values[in_b], element))


def _at_entries(
    function: Callable[[Array, Array], Array], m: Matrix, dense: Array, library: Library, element: Type
) -> Matrix:
    """function(value, element of `dense`) for each entry. The other elements take no part, even in a gradient."""
    if m._gpu is not None:
        m = m._moved(library, m._gpu)
    rows, columns = (move(indices, library, m._gpu) for indices in m._coordinates())
    if isinstance(dense, np.ndarray):  # A numpy.matrix, such as the sums of a SciPy matrix, never loses an axis.
        dense = np.asarray(library_of(dense).readable(dense))
    dense = library.cast(move(dense, library, m._gpu), element)
    dense = dense.reshape((1,) * (2 - dense.ndim) + tuple(dense.shape))
    # A broadcast axis is not indexed, so the gradient of a row or a column is never the size of the matrix.
    if dense.shape[0] == 1:
        dense = dense[0, 0] if dense.shape[1] == 1 else gathered(dense[0], columns)
    else:
        dense = gathered(dense[:, 0], rows) if dense.shape[1] == 1 else dense[rows, columns]
    return m._with(function(library.cast(move(m.values, library, m._gpu), element), dense))


def multiply(m: Matrix, other: Any) -> Matrix:
    if _is_sparse(other):
        return _intersection(*_beside(m, other))
    if find_library(other) is None:
        factor = number_of(other, "the factor")
        element = promote_with_number(m._type, factor, m._library)
        if _stays_in_arrays(m):
            return _mapped(m, lambda values: m._library.cast(m._library.cast(values, element) * factor, element))
        return _scaled_copy(m, factor, element)
    return _at_entries(operator.mul, m, other, *_with_dense(m, other))


def divide(m: Matrix, other: Any) -> Matrix:
    if _is_sparse(other):
        raise left_to_scipy("division by a sparse array")
    if find_library(other) is not None:
        library, element = _with_dense(m, other)
        return _at_entries(operator.truediv, m, other, library, promote_with_number(element, 1.0, library))
    divisor = number_of(other, "the divisor")
    element = promote_with_number(m._type, divisor * 1.0, m._library)
    return _mapped(m, lambda values: m._library.cast(m._library.cast(values, element) / divisor, element))


def _union(a: Matrix, alpha: int, b: Matrix, beta: int) -> Matrix:
    library = a._library
    element = promote_with_number(promote(a._type, b._type, library), alpha * beta)
    is_same_pattern = a._entries is b._entries and a._pattern == b._pattern
    if not (a._is_tracked or b._is_tracked or (is_same_pattern and _stays_in_arrays(a))):
        left, right = a._sparse, b._sparse
        return library.constant(lambda: a._wrap(left.add(alpha, right, beta, element), a._layout, a._ndim))
    terms = [library.cast(each.values, element) for each in (a, b)]
    pattern = a
    if not is_same_pattern:

        def merge() -> tuple[Matrix, list[Array]]:
            left, right = (pattern_of(each)._moved(library, a._gpu) for each in (a, b))
            union = _union(left, 1, right, 1)
            return union, [_positions(left, union), _positions(right, union)]

        pattern, positions = library.constant(merge)
        terms = [placed((pattern.nnz,), (at,), values) for at, values in zip(positions, terms, strict=True)]
    return pattern._with(_signed_sum(terms[0], alpha, terms[1], beta))


def _signed_sum(a: Array, alpha: int, b: Array, beta: int) -> Array:
    return b - a if alpha < 0 else a - b if beta < 0 else a + b


def add(m: Matrix, alpha: int, other: Any, beta: int) -> Any:
    """alpha * m + beta * other, where one sign may be -1 and the rest are 1."""
    if _is_sparse(other):
        left, right = _beside(m, other)
        return _union(left, alpha, right, beta)
    if find_library(other) is None:
        if number_of(other, "the other operand") != 0:
            raise ArgumentError("adding a number would fill a sparse matrix; call to_dense(), or with_values()")
        return multiply(m, alpha)
    library, element = _with_dense(m, other)
    element = promote_with_number(element, alpha * beta)
    left, right = (library.cast(move(each, library, m._gpu), element) for each in (m.to_dense(), other))
    return _signed_sum(left, alpha, right, beta)


def _integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} is {value!r}; expected an integer") from None


def total(m: StoredMatrix, axis: int | None) -> Array:
    if axis is not None and not -m.ndim <= _integer(axis, "axis") < m.ndim:
        raise ArgumentError(f"axis is {axis}; expected None, or {-m.ndim} to {m.ndim - 1}")
    library, element = m._library, m._type
    if axis is None or m.ndim == 1:
        values = (m if m._is_by_rows else m.T).values
        if element is Type.bfloat16 and not is_tensor(values):  # NumPy would round after each term.
            return library.cast(values, Type.float32).sum().astype(values.dtype)
        return values.sum()
    if kind_of(element) < Kind.real:
        element = Type.uint64 if element.name.startswith("u") and library.name != "torch" else Type.int64
    ones = library.empty((m.shape[axis],), element, m._gpu)
    ones[...] = 1
    product = m @ ones if axis % 2 == 1 else ones @ m
    return library.cast(product, element)


def diagonal(m: StoredMatrix, k: int) -> Array:
    if m.ndim != 2:
        raise ArgumentError("a vector has no diagonal; expected a matrix")
    k, (height, width) = _integer(k, "k"), m.shape
    if not m._is_by_rows:
        return diagonal(m.T, -k)
    length, values = max(0, min(height + min(k, 0), width - max(k, 0))), m.values
    if length == 0 or m.nnz == 0:
        return placed((length,), (m._coordinates()[0][:0],), values[:0])
    xp, keys = imported(m._library.name), _keys(m)
    steps = xp.arange(length, device=keys.device) if is_tensor(keys) else xp.arange(length)
    wanted = steps * (width + 1) + (k if k > 0 else -k * width)
    found = xp.searchsorted(keys, wanted).clip(max=m.nnz - 1)
    return xp.where(keys[found] == wanted, values[found], xp.zeros_like(values[:1]))
