"""What the general kernels do not do themselves: batches, a bias, an activation and gradients.

Each is a plain product, followed by operations of the result's own array library on its own device.
"""

import math
import sys
from typing import Any

import numpy as np

from spmul import _native
from spmul._core.arrays import Array, Gpu, Library, Type, device_name, find_library, library_of, move
from spmul._core.arrays.overlap import is_same_view, overlap
from spmul._core.errors import ArgumentError, DeviceError, GradientError
from spmul._core.extras import require
from spmul._general.foreign import cast
from spmul._general.promotion import Kind, kind_of, widened
from spmul._general.request import Request, is_sparse, native
from spmul._structured.settings import Activation

_SPECIAL_FUNCTIONS = {"numpy": "scipy.special", "torch": "torch.special", "cupy": "cupyx.scipy.special"}

# PyTorch cannot add most unsigned types. Sums and products that wrap have the same bits in the signed ones.
_SIGNED = {Type.uint8: Type.int8, Type.uint16: Type.int16, Type.uint32: Type.int32, Type.uint64: Type.int64}


def needs_gradient(array: Array) -> bool:
    return bool(getattr(array, "requires_grad", False) and sys.modules["torch"].is_grad_enabled())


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
    if kind_of(element) is Kind.integer:
        return int(np.uint64(number % 2**64).astype(element.numpy))
    return bool(number) if element is Type.bool else float(number)


def _product(request: Request, element: Type, library: Library, gpu: Gpu) -> Array:
    """a @ b. A batch becomes more rows of one dense factor on the left."""
    a, b, shape = request.a, request.b, request.shape
    is_swapped = b.ndim > 2
    if is_swapped:
        a, b, shape = b.swapaxes(-1, -2), a.T, (*shape[:-2], shape[-1], shape[-2])
    flat_shape = shape
    if a.ndim > 2:
        flat_shape = (math.prod(shape[:-1]), shape[-1])
        a = a.reshape(flat_shape[0], a.shape[-1])
    product = library.empty(flat_shape, element, gpu)
    _native.multiply_into(native(a), native(b), 1, 0, None, request.scratch_bytes, product)
    return product.reshape(shape).swapaxes(-1, -2) if is_swapped else product.reshape(shape)


def _activate(z: Array, activation: Activation, library: Library) -> Array:
    if activation.name == "relu":
        clipped = z if activation.upper_bound == math.inf else z.clip(None, float(activation.upper_bound))
        arrays = sys.modules[library.name]
        y = arrays.where(z <= float(activation.threshold), arrays.zeros_like(z), clipped)
    else:
        special = require(_SPECIAL_FUNCTIONS[library.name], f"{activation.name!r} in a general product")
        if activation.name == "gelu":
            y = z * special.ndtr(z)
        elif activation.name == "gelu_tanh":
            y = z * special.expit(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3))
        else:
            y = z * special.expit(z)
    return y if activation.scale == 1 else y * float(activation.scale)


def evaluate(request: Request, library: Library, gpu: Gpu) -> Array:
    """The result, not yet rounded to 16 bits, and in any order in memory."""
    element = widened(request.type)
    arithmetic = _SIGNED.get(element, element)

    def viewed(array: Array, wanted: Type) -> Array:
        return array if arithmetic is element else array.view(library.dtype(wanted))

    def beside(operand: Any, name: str) -> Array:
        array = operand.to_dense() if is_sparse(operand) else operand
        if (found := library_of(array).gpu(array)) != gpu:
            raise DeviceError(f"{name} is on {device_name(found)}; expected {device_name(gpu)}, as the product is")
        return viewed(cast(move(array, library, gpu), element), arithmetic)

    def scaled(array: Array, factor: complex) -> Array:
        return array if factor == 1 else array * _number_in(factor, arithmetic)

    if library.name != "torch" and any(map(needs_gradient, request.arrays.values())):
        raise GradientError("an operand requires a gradient, which needs every dense operand to be a tensor")
    if needs_gradient(request.a) or needs_gradient(request.b):
        from spmul._general.gradient import Differentiable

        z = Differentiable.apply(lambda: _product(request, element, library, gpu), request.a, request.b)
    else:
        z = _product(request, element, library, gpu)
    z = scaled(viewed(z, arithmetic), request.alpha)
    if request.c is not None:
        z = z + scaled(beside(request.c, "c"), request.beta)
    if find_library(request.bias) is not None:
        z = z + beside(request.bias, "bias")
    elif request.bias:
        z = z + _number_in(request.bias, arithmetic)
    if arithmetic is not element:
        return viewed(z, element)  # Only a plain ReLU keeps an unsigned type, and it changes no such value.
    return z if request.activation is None else _activate(z, request.activation, library)
