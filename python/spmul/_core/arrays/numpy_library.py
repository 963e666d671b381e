"""NumPy's arrays, with the narrow floats of ml_dtypes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from spmul._core.arrays.library import Array, Description, Gpu, Library
from spmul._core.arrays.types import Type, type_of
from spmul._core.errors import ArgumentError, DTypeError, OutOfMemoryError
from spmul._core.extras import require

_CACHE_LINE = 64


def _is_as_in_c(array: Array) -> bool:
    steps_by_elements = all(stride % max(array.itemsize, 1) == 0 for stride in array.strides)
    return bool(steps_by_elements and array.flags.aligned and array.dtype.isnative)


def _refuse_masked(array: Array, name: str) -> None:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise DTypeError(f"{name} is a masked array, whose mask would be ignored; pass its filled() values")


def _allocate(shape: Sequence[int], element: Type) -> Array:
    try:
        return np.empty(shape, element.numpy)
    except (MemoryError, ValueError) as error:  # A size that overflows is a ValueError.
        raise OutOfMemoryError(str(error)) from None


class NumpyLibrary(Library):
    name = "numpy"

    def dtype(self, element: Type) -> Any:
        return element.numpy

    def gpu(self, array: Array) -> Gpu:
        return None

    def device(self, gpu: Gpu) -> Any:
        return "cpu"

    def describe(self, array: Array, name: str = "the array") -> Description:
        element = type_of(array.dtype, f"the type of {name}")
        strides = [stride // array.itemsize for stride in array.strides]
        return Description(array.ctypes.data, element, None, array.shape, strides)

    def readable(self, array: Array, name: str = "the array") -> Array:
        _refuse_masked(array, name)
        return array if _is_as_in_c(array) else array.astype(type_of(array.dtype, f"the type of {name}").numpy)

    def prepare_to_write(self, array: Array, name: str = "out") -> None:
        _refuse_masked(array, name)
        if not array.flags.writeable:
            raise ArgumentError(f"{name} is read-only; expected an array that can be written")
        if not _is_as_in_c(array):
            raise ArgumentError(f"{name} is unaligned or byte-swapped; expected aligned elements in native order")

    def empty(self, shape: Sequence[int], element: Type, gpu: Gpu) -> Array:
        if element is not Type.uint8:
            return _allocate(shape, element)
        # Bytes hold packed weights, which the kernels stream by cache lines. NumPy itself promises 16 bytes at most.
        size = math.prod(shape)
        padded = _allocate((size + _CACHE_LINE,), element)
        start = -padded.ctypes.data % _CACHE_LINE
        return padded[start : start + size].reshape(shape)

    def contiguous(self, array: Array) -> Array:
        return np.asarray(array, order="C")

    def copy(self, array: Array, gpu: Gpu) -> Array:
        copied = self.empty(array.shape, type_of(array.dtype), None)
        copied[...] = array
        return copied

    def to_numpy(self, array: Array) -> Array:
        return array

    def from_numpy(self, array: Array, gpu: Gpu) -> Array:
        return array

    def special_functions(self, purpose: str) -> Any:
        return require("scipy.special", purpose)


LIBRARY = NumpyLibrary()
