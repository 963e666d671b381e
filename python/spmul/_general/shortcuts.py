"""The common general products, which take only microseconds, and so go straight to the extension."""

import functools
from typing import Any

import numpy as np

from spmul import _native
from spmul._core.arrays import Array, Type, find_library, library_of, type_of
from spmul._core.errors import ArgumentError, DTypeError, GradientError
from spmul._core.tracing import is_observed, needs_gradient
from spmul._general import foreign
from spmul._general.foreign import is_foreign
from spmul._general.matrix import SparseMatrix
from spmul._general.promotion import ILL_MATCHED, Kind, kind_of, promote, working_type
from spmul._general.request import element_type


@functools.cache
def _tensors_type(dtype: Any) -> Type | None:
    """None for the type of another library's array."""
    return type_of(dtype) if type(dtype).__module__ == "torch" else None


def _repeats_may_matter(values: Array, element: Type) -> bool:
    """Whether repeated entries might add up to something else once they are converted to another type."""
    if kind_of(element) != Kind.integer:
        return element is Type.bool
    given, limits = library_of(values).to_numpy(values), np.iinfo(element.numpy)
    lowest, highest = (int(each) * len(given) for each in (given.min(initial=0), given.max(initial=0)))
    return lowest < limits.min or highest > limits.max


def _multiply_foreign(a: Any, b: Any) -> Array | None:
    """Another library's matrix, read in place, and a plain vector or matrix."""
    matrix, dense = (a, b) if is_foreign(a) else (b, a)
    if (matrix is b and not is_foreign(b)) or matrix.ndim != 2 or needs_gradient(matrix):
        return None
    if (library := find_library(dense)) is None:
        return None
    layout, shape, rows, columns, values = foreign.parts_of(matrix)
    if values.dtype != dense.dtype:
        own = element_type(values, "the values")
        if library.gpu(dense) is not None or is_foreign(dense) or _repeats_may_matter(values, own):
            return None
        other = element_type(dense, "the dense factor")
        if (element := promote(own, other, library)) is not working_type(own, other, library):
            return None
        values, dense = library_of(values).cast(values, element), library.cast(library.readable(dense), element)
    return _native.multiply_foreign(foreign.LAYOUTS[layout], shape, rows, columns, values, dense, matrix is a)


def multiply_plainly(a: Any, b: Any, out: Any) -> Array | None:
    """A sparse matrix and a plain vector or matrix, with no checks in Python. Anything else gives None."""
    if is_observed():
        return None
    matrix, dense = (a, b) if type(a) is SparseMatrix else (b, a)
    try:
        if type(matrix) is not SparseMatrix:
            return _multiply_foreign(a, b) if out is None else None
        entries, values, _, _ = matrix._shared[0]
        if matrix._ndim != 2 or (values is not None and matrix._is_tracked):
            return None
        others = ILL_MATCHED.get(entries.type if values is None else matrix._type)
        if others is not None and _tensors_type(getattr(dense, "dtype", None)) in others:
            return None
        sparse = entries.views[matrix._operation] if values is None else matrix._sparse
        return _native.multiply_plainly(sparse, b, out) if matrix is a else _native.multiply_plainly(a, sparse, out)
    except (ArgumentError, DTypeError, GradientError):  # Nothing was written. The long way does it, or says why not.
        return None
