"""CuPy's arrays."""

import weakref
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from spmul._core.arrays.library import Array, Description, Gpu, Library
from spmul._core.arrays.types import Type, type_of
from spmul._core.errors import ArgumentError, DTypeError, OutOfMemoryError
from spmul._core.extras import require

_awaited: set[int] = set()


class CupyOutOfMemoryError(OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):
    """Code that retries with a smaller batch catches CuPy's class."""

    def __init__(self, message: str) -> None:
        MemoryError.__init__(self, message)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args


def _wait_for_device(identity: int, device: Any) -> None:
    _awaited.discard(identity)
    if not cupy.cuda.get_current_stream(device.id).is_capturing():  # Waiting would end the capture.
        device.synchronize()


class CupyLibrary(Library):
    name = "cupy"

    def dtype(self, element: Type) -> Any:
        return element.numpy

    def gpu(self, array: Array) -> Gpu:
        index = int(array.device.id)
        return index if index >= 0 else self.current_gpu()  # An empty array may have no device.

    def device(self, gpu: Gpu) -> Any:
        return cupy.cuda.Device(gpu)

    def describe(self, array: Array, name: str = "the array") -> Description:
        element = type_of(array.dtype, f"the type of {name}")
        if any(stride % array.itemsize for stride in array.strides):
            raise ArgumentError(f"{name} has strides of {array.strides} bytes; expected whole elements")
        strides = [stride // array.itemsize for stride in array.strides]
        return Description(array.data.ptr, element, self.gpu(array), array.shape, strides)

    def readable(self, array: Array, name: str = "the array") -> Array:
        self.prepare_to_write(array, name)
        return array

    def prepare_to_write(self, array: Array, name: str = "out") -> None:
        if not array.dtype.isnative:
            raise ArgumentError(f"{name} is byte-swapped; expected elements in native order")

    def empty(self, shape: Sequence[int], element: Type, gpu: Gpu) -> Array:
        with self.device(gpu):
            try:
                return cupy.empty(shape, element.numpy)
            except MemoryError as error:
                raise CupyOutOfMemoryError(str(error)) from None
            except (TypeError, ValueError) as error:
                raise DTypeError(f"CuPy {cupy.__version__} has no arrays of {element}; ask for another type") from error

    def contiguous(self, array: Array) -> Array:
        with array.device:
            return cupy.asarray(array, order="C")

    def copy(self, array: Array, gpu: Gpu) -> Array:
        with self.device(gpu):
            return array.copy()

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def from_numpy(self, array: Array, gpu: Gpu) -> Array:
        element = type_of(array.dtype)
        copied = self.empty(array.shape, element, gpu)
        with self.device(gpu):
            copied.set(np.asarray(array, element.numpy, order="C"))
            cupy.cuda.get_current_stream().synchronize()
        return copied

    def current_gpu(self) -> int:
        return int(cupy.cuda.runtime.getDevice())

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)

    def wait_for(self, stream: int, gpu: int) -> None:
        with self.device(gpu):
            event = cupy.cuda.Event(disable_timing=True)
            cupy.cuda.runtime.eventRecord(event.ptr, stream)
            cupy.cuda.get_current_stream().wait_event(event)

    def record_stream(self, array: Array) -> None:
        # CuPy's pool has no such record. So dropping the array waits for the device, as cudaFree does.
        if id(array) not in _awaited:
            _awaited.add(id(array))
            weakref.finalize(array, _wait_for_device, id(array), array.device).atexit = False

    def special_functions(self, purpose: str) -> Any:
        return require("cupyx.scipy.special", purpose)


LIBRARY = CupyLibrary()
