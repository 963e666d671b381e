"""Which kernel a general sparse weight's product takes."""

import math
from typing import Any

from spmul import _native
from spmul._core.arrays import Array, library_of
from spmul._core.errors import ArgumentError
from spmul._general.matrix import SparseMatrix
from spmul._general.product import result_type
from spmul._general.promotion import widened
from spmul._general.request import Request, native


def explain_product(x: Array, w: SparseMatrix, bias: Any, activation: Any, out_dtype: Any, out: Any) -> str:
    """For `matmul(x, w.T)` with these options. A batch runs as more rows of x."""
    library = library_of(x, "x")
    if w.ndim != 2:
        raise ArgumentError(f"w is {list(w.shape)}; expected a matrix")
    request = Request(x, w.T, bias=bias, activation=activation, names_type=out is not None or out_dtype is not None)
    element = request.sum_type(result_type(request, out_dtype, out))
    tokens = math.prod(x.shape[:-1])
    rows = library.detached(x).reshape(tokens, x.shape[-1])
    if request.has_epilogue:
        element = widened(element)
    if request.is_tracked:  # The operator takes a dense factor of the sums' type.
        rows = library.cast(rows, element)
    result = library.empty((tokens, w.shape[0]), element, library.gpu(x))
    return _native.explain_into(rows, native(request.b), request.product_options(element), result)
