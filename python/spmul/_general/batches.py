"""A product whose dense factor may have more axes than the extension takes."""

import math
from typing import Any, NamedTuple

from spmul import _native
from spmul._core.arrays import Array, Gpu, Library, Type
from spmul._general.entries import TRANSPOSE

SEMIRINGS = {"plus_times": 0, "min_plus": 1, "max_plus": 2, "min_times": 3, "max_times": 4}


class NativeOptions(NamedTuple):
    """spmul_general_options, as the extension takes them."""

    alpha: complex = 1
    beta: complex = 0
    c: Any = None
    scratch_bytes: int = 0
    sum_type: int = 0
    semiring: int = 0
    mask: _native.Sparse | None = None
    one_off: bool = False


def multiply_batches(a: Any, b: Any, options: NativeOptions, library: Library, gpu: Gpu) -> Array:
    """a @ b in the type of the sums, in any order in memory. A batch becomes more rows of a dense left factor."""
    if len(b.shape) > 2:
        return multiply_batches(b.swapaxes(-1, -2), a.view(TRANSPOSE), options, library, gpu).swapaxes(-1, -2)
    *leading, depth = a.shape
    if len(leading) > 1:
        a = a.reshape(math.prod(leading), depth)
    product = library.empty((*a.shape[:-1], *b.shape[1:]), Type(options.sum_type), gpu)
    _native.multiply_into(a, b, options, product)
    return product.reshape((*leading, *b.shape[1:]))
