"""`matmul` for general sparse matrices: where the result goes, and which path computes it."""

from typing import Any

from spmul import _native
from spmul._core.arrays import Array, Type, device_name, library_of
from spmul._core.errors import ArgumentError, DeviceError, DTypeError, GradientError
from spmul._core.modules import load
from spmul._core.tracing import is_observed, is_tensor
from spmul._general import composed
from spmul._general.foreign import is_foreign
from spmul._general.matrix import SparseMatrix
from spmul._general.promotion import general_type, require_same_kind_cast
from spmul._general.request import Request, element_type, is_sparse


def _multiply_plainly(a: Any, b: Any, out: Any) -> Array | None:
    """A SparseMatrix and a plain vector or matrix, with no checks in Python. Anything else gives None."""
    matrix = a if type(a) is SparseMatrix else b
    if type(matrix) is not SparseMatrix or is_observed() or (entries := matrix._shared[0]).requires_grad:
        return None
    sparse = entries.views[matrix._operation]
    try:
        return _native.multiply_plainly(sparse, b, out) if matrix is a else _native.multiply_plainly(a, sparse, out)
    except (ArgumentError, DTypeError, GradientError):  # Nothing was written. The long way does it, or says why not.
        return None


def result_type(request: Request, out_dtype: Any, out: Any) -> Type:
    named = None if out_dtype is None else general_type(out_dtype, "out_dtype")
    if out is None:
        require_same_kind_cast(request.type, named or request.type, "out_dtype")
        return named or request.type
    if is_foreign(out):
        raise DTypeError(f"out is a {type(out).__name__}; expected an array, or a SparseMatrix from as_sparse")
    gpu = out._entries.gpu if is_sparse(out) else library_of(out, "out").gpu(out)
    expected = (request.a if is_sparse(request.a) else request.b)._entries.gpu
    if gpu != expected:
        raise DeviceError(f"out is on {device_name(gpu)}; expected {device_name(expected)}, as the sparse factor is")
    if tuple(out.shape) != request.shape:
        raise ArgumentError(f"out is {list(out.shape)}; expected {list(request.shape)}")
    element = element_type(out, "out")
    if named not in (None, element):
        raise DTypeError(f"out has type {element}, but out_dtype is {named}")
    require_same_kind_cast(request.type, element, "the type of out")
    return element


def _sparse_result(request: Request, element: Type, out: SparseMatrix | None) -> SparseMatrix:
    if request.has_epilogue:
        raise ArgumentError("bias and activation need a dense result, but this one is sparse; pass a dense out")
    if request.is_tracked:
        raise GradientError("PyTorch is differentiating or tracing an operand, which a sparse out cannot follow")
    library = (request.a if is_sparse(request.a) else request.b)._library
    product = library.constant(lambda: _native.multiply_into_sparse(*request.native_arguments, element))
    if out is None:
        return SparseMatrix._wrap(product, "csc" if request.a.layout == "csc" else "csr")
    result = SparseMatrix._wrap(product, out.layout)
    # On a GPU its memory must stay its own library's.
    out._replace(result if product.gpu is None else result.to(product.gpu, framework=out._library.name))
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
        _native.multiply_into(*request.native_arguments, result)
    return result


def multiply(
    a: Any, b: Any, alpha: Any, beta: Any, c: Any, bias: Any, activation: Any, out_dtype: Any, out: Any, scratch: Any
) -> Any:
    is_unscaled = type(alpha) is type(beta) is int and alpha == 1 and beta == 0
    if is_unscaled and bias is activation is out_dtype is scratch is None:
        result = _multiply_plainly(a, b, out)
        if result is not None:
            return result
    request = Request(
        a,
        b,
        alpha,
        beta,
        out if c is None else c,
        bias,
        activation,
        scratch,
        names_type=out is not None or out_dtype is not None,
    )
    element = result_type(request, out_dtype, out)
    if is_sparse(out) or (out is None and not request.arrays):
        return _sparse_result(request, element, out)
    return _dense_result(request, element, out)
