"""`matmul` for general sparse matrices: where the result goes, and which path computes it."""

from typing import Any

from spmul import _native
from spmul._core.arrays import Array, Type, device_name, library_of
from spmul._core.errors import ArgumentError, DeviceError, DTypeError, GradientError
from spmul._core.modules import load
from spmul._core.tracing import is_observed, is_tensor
from spmul._general import composed
from spmul._general.batches import SEMIRINGS
from spmul._general.foreign import is_foreign
from spmul._general.matrix import SparseMatrix
from spmul._general.promotion import (
    at_least_as_wide,
    general_type,
    require_same_kind_cast,
    widened,
)
from spmul._general.request import Request, as_operand, element_type, is_sparse, result_shape
from spmul._general.shortcuts import multiply_plainly
from spmul._general.stored import is_followed


def result_type(request: Request, out_dtype: Any, out: Any) -> Type:
    named = None if out_dtype is None else general_type(out_dtype, "out_dtype")
    if out is None:
        require_same_kind_cast(request.type, named or request.type, "out_dtype")
        return named or request.type
    if is_sparse(out) and out.ndim != 2:
        raise ArgumentError("out is a sparse vector; expected a dense one, or a matrix")
    if is_foreign(out):
        raise DTypeError(f"out is a {type(out).__name__}; expected an array, or a SparseMatrix from as_sparse")
    gpu = out._gpu if is_sparse(out) else library_of(out, "out").gpu(out)
    expected = (request.a if is_sparse(request.a) else request.b)._gpu
    if gpu != expected:
        raise DeviceError(f"out is on {device_name(gpu)}; expected {device_name(expected)}, as the sparse factor is")
    if tuple(out.shape) != request.shape:
        raise ArgumentError(f"out is {list(out.shape)}; expected {list(request.shape)}")
    element = element_type(out, "out")
    if named not in (None, element):
        raise DTypeError(f"out has type {element}, but out_dtype is {named}")
    require_same_kind_cast(request.type, element, "the type of out")
    return element


def _tracked_sparse_result(request: Request, element: Type) -> SparseMatrix:
    result = composed.tracked_sparse_product(request, widened(at_least_as_wide(request.type, element)))
    result = result if request.alpha == 1 else result * request.alpha
    result = result if request.c is None else result + request.c.to(None, result.dtype) * request.beta
    return result.to(None, element.name)


def _sparse_result(request: Request, element: Type, out: SparseMatrix | None) -> SparseMatrix:
    if request.has_epilogue:
        raise ArgumentError("bias and activation need a dense result, but this one is sparse; pass a dense out")
    if out is not None and (request.is_tracked or is_followed(out._lent)):
        raise GradientError("PyTorch is differentiating or tracing an operand, which a sparse out cannot follow")
    if request.is_tracked:
        return _tracked_sparse_result(request, element)
    arguments = request.native_arguments(element)
    product = request.library.constant(lambda: _native.multiply_into_sparse(*arguments, element))
    if out is None:
        return SparseMatrix._wrap(product, request.sparse_layout)
    out._replace(SparseMatrix._wrap(product, out.layout)._moved(out._library, out._gpu))
    return out


def _tracked_result(request: Request, element: Type, out: Array | None) -> Array:
    """Made of operators alone, which PyTorch can differentiate and trace."""
    load("spmul._core.operators")
    from spmul._core.operators import not_tensors, write_result

    first = [*request.arrays.values(), out][0]
    if not is_tensor(first) or not (out is None or is_tensor(out)):
        raise not_tensors()
    library = library_of(first)
    y = library.cast(composed.evaluate(request, element, library, library.gpu(first)), element)
    return y.contiguous() if out is None else write_result(y, out)


def _dense_result(request: Request, element: Type, out: Array | None) -> Array:
    if request.is_tracked or (is_tensor(out) and is_observed()):
        return _tracked_result(request, element, out)
    model = next(iter(request.arrays.values())) if out is None else out
    library = library_of(model)
    gpu = library.gpu(model)
    result = library.empty(request.shape, element, gpu) if out is None else out
    if request.has_epilogue or len(request.shape) > 2:
        composed.check_memory(request, out)
        result[...] = composed.evaluate(request, element, library, gpu)
    else:
        _native.multiply_into(*request.native_arguments(element), result)
    return result


def _multiply_vectors(a: Any, b: Any, options: dict[str, Any]) -> Any:
    """Where a factor is a sparse vector. It becomes a row or a column, and the result loses that axis."""
    if any(options[name] is not None for name in ("c", "bias", "out")):
        raise ArgumentError("c, bias and out need factors that are matrices or dense; call to_dense() on the vector")
    result_shape(tuple(a.shape), tuple(b.shape))
    is_row, is_column = (is_sparse(each) and each.ndim == 1 for each in (a, b))
    if options["mask"] is not None and is_row != is_column:
        mask = as_operand(options["mask"], "mask")
        if is_sparse(mask) and mask.ndim == 1:
            options = options | {"mask": mask._with_ndim(2) if is_row else mask._with_ndim(2).T}
    y = multiply(a._with_ndim(2) if is_row else a, b._with_ndim(2).T if is_column else b, **options)
    if not is_sparse(y):
        return y[..., 0, :] if is_row and y.ndim > 1 else y[..., 0][()]
    if not (is_row and is_column):
        return (y if is_row else y.T)._with_ndim(1)
    if y.nnz == 0 and SEMIRINGS[options["semiring"]]:
        return multiply(a._with_ndim(2), b._with_ndim(2).T, **options | {"out": y.to_dense()})[0, 0]
    return y.to_dense()[0, 0]


def multiply(
    a: Any,
    b: Any,
    alpha: Any,
    beta: Any,
    c: Any,
    bias: Any,
    activation: Any,
    out_dtype: Any,
    out: Any,
    scratch_bytes: Any,
    semiring: Any,
    mask: Any,
    one_off: bool,
) -> Any:
    is_unscaled = type(alpha) is type(beta) is int and alpha == 1 and beta == 0
    if is_unscaled and bias is activation is out_dtype is scratch_bytes is mask is None and semiring == "plus_times":
        result = multiply_plainly(a, b, out)
        if result is not None:
            return result
    if any((is_sparse(each) or is_foreign(each)) and each.ndim == 1 for each in (a, b)):
        options = {"alpha": alpha, "beta": beta, "c": c, "bias": bias, "activation": activation, "out_dtype": out_dtype}
        options |= {"out": out, "scratch_bytes": scratch_bytes, "semiring": semiring, "mask": mask, "one_off": one_off}
        return _multiply_vectors(as_operand(a, "a"), as_operand(b, "b"), options)
    c, names_type = out if c is None else c, out is not None or out_dtype is not None
    request = Request(a, b, alpha, beta, c, bias, activation, scratch_bytes, semiring, mask, one_off, names_type)
    element = result_type(request, out_dtype, out)
    if is_sparse(out) or (out is None and not request.arrays):
        return _sparse_result(request, element, out)
    return _dense_result(request, element, out)
