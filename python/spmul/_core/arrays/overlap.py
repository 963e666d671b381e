"""Whether two arrays of any library share memory."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from spmul._core.arrays.library import Array, Description
from spmul._core.arrays.registry import library_of

# The exact answer is a knapsack problem. Strides that take more steps than this count as overlapping.
_MOST_STEPS: Any = 100_000  # Some of NumPy's stubs allow only -1 and 0.


def _described(array: Array) -> Description:
    return library_of(array).describe(array)


def _outline(array: Description) -> Array:
    """A NumPy array at the same addresses. They may be a GPU's, so it must never be read."""
    size = array.type.itemsize
    interface = {
        "version": 3,
        "data": (array.address, True),
        "typestr": f"|V{size}",
        "shape": tuple(array.shape),
        "strides": tuple(stride * size for stride in array.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(first: Array, second: Array) -> bool:
    a, b = _described(first), _described(second)
    if a.gpu != b.gpu or 0 in (*a.shape, *b.shape):
        return False
    return np.may_share_memory(_outline(a), _outline(b), max_work=_MOST_STEPS)


def is_same_view(first: Array, second: Array) -> bool:
    def places(array: Description) -> tuple[object, ...]:
        steps = [(size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
        return array.address, array.type, array.gpu, steps

    return places(_described(first)) == places(_described(second))
