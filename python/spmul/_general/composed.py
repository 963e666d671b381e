"""What the general kernels do not do themselves: batches, a bias, an activation and derivatives.

Each is a plain product, followed by operations of the result's own array library on its own device.
"""

from types import ModuleType
from typing import Any

import numpy as np

from spmul import _native
from spmul._core.activation import activate
from spmul._core.arrays import Array, Gpu, Library, Type, device_name, find_library, library_named, library_of, move
from spmul._core.arrays.overlap import is_same_view, overlap
from spmul._core.errors import ArgumentError, DeviceError, GradientError
from spmul._core.modules import load
from spmul._general.algebra import pattern_of
from spmul._general.batches import multiply_batches
from spmul._general.matrix import SparseMatrix
from spmul._general.promotion import Kind, at_least_as_wide, kind_of, promote, widened
from spmul._general.request import Request, is_sparse, native

# PyTorch cannot add most unsigned types. Sums and products that wrap have the same bits in the signed ones.
_SIGNED = {Type.uint8: Type.int8, Type.uint16: Type.int16, Type.uint32: Type.int32, Type.uint64: Type.int64}
_BITS = {element: 8 * element.itemsize for element in _SIGNED.values()}


def tensor_products() -> ModuleType:
    load("spmul._general.tensors")
    from spmul._general import tensors

    return tensors


def check_memory(request: Request, out: Array | None) -> None:
    """Refuses what the kernels refuse in a plain product, since here they see only part of the call."""
    if out is not None:
        _native.check_output(out)
    for name, operand in request.arrays.items():
        library = library_of(operand)
        array = library.readable(library.detached(operand), name)
        if out is not None and overlap(out, array) and not (name == "c" and is_same_view(out, array)):
            raise ArgumentError(f"out overlaps {name}; expected separate memory")


def _number_in(number: complex, element: Type) -> complex:
    """An integer wraps, as it does in the kernels."""
    if not isinstance(number, int):
        return number
    if kind_of(element) == Kind.integer:
        half = 1 << _BITS[element] - 1
        return (number + half) % (2 * half) - half
    return bool(number) if element is Type.bool else float(number)


def tracked_sparse_product(request: Request, element: Type) -> SparseMatrix:
    """a @ b for two sparse factors, whose values PyTorch follows. The patterns alone give the result's."""
    if request.semiring:
        raise GradientError("a minimum or maximum of two sparse factors has no derivative or trace; detach them")
    a, b, library = pattern_of(request.a), pattern_of(request.b), library_named("torch")
    patterns = promote(a._type, b._type)
    options = request.product_options(patterns)
    product = library.constant(lambda: _native.multiply_into_sparse(a._sparse, b._sparse, options, patterns))
    result = SparseMatrix._wrap(product, request.sparse_layout)
    return result._with(tensor_products().sample(result, request.a, request.b, library.dtype(element)))


def _product(request: Request, element: Type, library: Library, gpu: Gpu) -> Array:
    a, b = request.a, request.b
    if is_sparse(a) and is_sparse(b):
        if a._is_tracked or b._is_tracked:
            return tracked_sparse_product(request, element).to_dense()
        left, right, options = a._sparse, b._sparse, request.product_options(element)
        return library.constant(lambda: multiply_batches(left, right, options, library, gpu))
    if not request.is_tracked:
        return multiply_batches(native(a), native(b), request.product_options(element), library, gpu)
    matrix, dense = (a, b) if is_sparse(a) else (b, a)
    if not request.semiring:
        return tensor_products().multiply(matrix, library.cast(dense, element), is_left=is_sparse(a))
    dense = library.cast(dense, widened(element))
    return tensor_products().reduce(matrix, dense, request.semiring, is_left=is_sparse(a))


def evaluate(request: Request, result_type: Type, library: Library, gpu: Gpu) -> Array:
    """The result, not yet converted to `result_type`, and in any order in memory."""
    element = at_least_as_wide(request.type, result_type)
    has_more_steps = request.alpha != 1 or request.c is not None or request.has_epilogue or element is not result_type
    if has_more_steps or request.factors is Type.float32:
        element = widened(element)  # So that it is rounded only once.
    arithmetic = _SIGNED.get(element, element)

    def viewed(array: Array, wanted: Type) -> Array:
        return array if arithmetic is element else array.view(library.dtype(wanted))

    def beside(operand: Any, name: str) -> Array:
        array = operand.to_dense() if is_sparse(operand) else operand
        if (found := library_of(array).gpu(array)) != gpu:
            raise DeviceError(f"{name} is on {device_name(found)}; expected {device_name(gpu)}, as the product is")
        return viewed(library.cast(move(array, library, gpu), element), arithmetic)

    def scaled(array: Array, factor: complex) -> Array:
        return array if factor == 1 else array * _number_in(factor, arithmetic)

    is_logical = request.sum_type(result_type) is Type.bool
    z = library.cast(_product(request, Type.bool if is_logical else element, library, gpu), element)
    if request.semiring and kind_of(result_type) == Kind.integer and element is not result_type:
        bounds = np.iinfo(result_type.numpy)
        z = z.clip(max(bounds.min, np.iinfo(element.numpy).min), min(bounds.max, np.iinfo(element.numpy).max))
    z = scaled(viewed(z, arithmetic), request.alpha)
    if request.c is not None:
        z = z + scaled(beside(request.c, "c"), request.beta)
    if find_library(request.bias) is not None:
        z = z + beside(request.bias, "bias")
    elif request.bias:
        z = z + _number_in(request.bias, arithmetic)
    if arithmetic is not element:
        return viewed(z, element)  # Only a plain ReLU keeps an unsigned type, and it changes no such value.
    return z if request.activation is None else activate(z, request.activation, library)
