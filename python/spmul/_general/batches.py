"""A product whose dense factor may have more axes than the extension takes."""

import math
from typing import Any

from spmul import _native
from spmul._core.arrays import Array, Gpu, Library, Type
from spmul._general.entries import TRANSPOSE


def multiply_batches(a: Any, b: Any, element: Type, library: Library, gpu: Gpu, scratch_bytes: int = 0) -> Array:
    """a @ b in `element`, in any order in memory. A batch becomes more rows of one dense factor on the left."""
    if len(b.shape) > 2:
        return multiply_batches(b.swapaxes(-1, -2), a.view(TRANSPOSE), element, library, gpu).swapaxes(-1, -2)
    *leading, depth = a.shape
    if len(leading) > 1:
        a = a.reshape(math.prod(leading), depth)
    product = library.empty((*a.shape[:-1], *b.shape[1:]), element, gpu)
    _native.multiply_into(a, b, 1, 0, None, scratch_bytes, 0, product)
    return product.reshape((*leading, *b.shape[1:]))
