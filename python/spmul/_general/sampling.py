"""`sddmm`: a product at the entries of a pattern."""

from typing import Any

from spmul import _native
from spmul._core.arrays import library_of
from spmul._core.errors import ArgumentError, DTypeError, GradientError
from spmul._core.tracing import is_tensor
from spmul._general.composed import tensor_products
from spmul._general.matrix import SparseMatrix
from spmul._general.promotion import promote, working_type
from spmul._general.request import as_operand, element_type, is_sparse, native
from spmul._general.stored import is_tracked


def sddmm(pattern: Any, a: Any, b: Any) -> SparseMatrix:
    """A SparseMatrix with the entries of `pattern`, whose values are not read, that holds `(a @ b)[i, j]`.

    `a` and `b` are both dense matrices or both sparse, and gradients flow to them. The result shares the pattern and
    its analysis. Rows of `a` and columns of `b` that are contiguous, as in `x @ y.T`, are read in place.
    """
    pattern, a, b = as_operand(pattern, "pattern"), as_operand(a, "a"), as_operand(b, "b")
    if not is_sparse(pattern):
        raise DTypeError(f"pattern is a {type(pattern).__name__}; expected a sparse matrix, such as as_sparse gives")
    if is_sparse(a) != is_sparse(b):
        raise DTypeError("one of a and b is sparse; expected both or neither")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0] or pattern.shape != (a.shape[0], b.shape[1]):
        raise ArgumentError(
            f"pattern is {list(pattern.shape)}, a is {list(a.shape)} and b is {list(b.shape)}; "
            "expected [m, n], [m, k] and [k, n]"
        )
    model = b if is_tracked(b) else a
    library = model._library if is_sparse(model) else library_of(model)
    types = element_type(a, "a"), element_type(b, "b")
    element = working_type(*types, library)
    if is_tracked(a) or is_tracked(b):
        if not is_sparse(a) and not (is_tensor(a) and is_tensor(b)):
            raise GradientError("PyTorch is differentiating or tracing one of a and b, so both must be tensors")
        values = tensor_products().sample(pattern, a, b, library.dtype(element))
    else:
        values = library.empty((pattern.nnz,), element, pattern._gpu if library.name != "numpy" else None)
        if library.name == "torch" and not is_sparse(a):  # The extension would promote as NumPy does.
            a, b = (library_of(each).cast(each, element) for each in (a, b))
        _native.sample_into(pattern._entries.views[pattern._pattern], native(a), native(b), values)
    pattern._require_beside(values, "a")
    result: SparseMatrix = pattern._with(library.cast(values, promote(*types, library)))
    return result
