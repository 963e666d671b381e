"""What spmul asks of an array library. The extension calls these methods too."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from spmul._core.arrays.types import Type, type_of

Result = TypeVar("Result")

Array: TypeAlias = Any
"""An array of NumPy, PyTorch or CuPy."""

Gpu: TypeAlias = int | None
"""A device: the index of a GPU, or None for the CPU."""


def device_name(gpu: Gpu) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


class Description(NamedTuple):
    address: int
    type: Type
    gpu: Gpu
    shape: Sequence[int]
    strides: Sequence[int]  # in elements


class Library(abc.ABC):
    name: str

    @abc.abstractmethod
    def dtype(self, element: Type) -> Any:
        """This library's spelling of a type."""

    @abc.abstractmethod
    def gpu(self, array: Array) -> Gpu: ...

    @abc.abstractmethod
    def device(self, gpu: Gpu) -> Any:
        """This library's spelling of a device."""

    @abc.abstractmethod
    def describe(self, array: Array, name: str = "the array") -> Description:
        """Where the elements of a `readable` array lie."""

    @abc.abstractmethod
    def readable(self, array: Array, name: str = "the array") -> Array:
        """`array`, or a copy if its memory does not hold its values as C would. Refuses one that needs a gradient."""

    @abc.abstractmethod
    def prepare_to_write(self, array: Array, name: str = "out") -> None:
        """Raises an error unless C may write to the array's memory."""

    @abc.abstractmethod
    def empty(self, shape: Sequence[int], element: Type, gpu: Gpu) -> Array:
        """A contiguous array from this library's allocator."""

    @abc.abstractmethod
    def contiguous(self, array: Array) -> Array: ...

    @abc.abstractmethod
    def copy(self, array: Array, gpu: Gpu) -> Array:
        """A new array on a device that this library has."""

    @abc.abstractmethod
    def to_numpy(self, array: Array) -> Array:
        """Shares memory with an array on the CPU."""

    @abc.abstractmethod
    def from_numpy(self, array: Array, gpu: Gpu) -> Array:
        """Shares memory where it can."""

    @abc.abstractmethod
    def special_functions(self, purpose: str) -> Any:
        """The module that has `ndtr` and `expit`."""

    def empty_beside(self, array: Array, shape: Sequence[int], element: int) -> Array:
        """`empty` on the device of `array`."""
        return self.empty(shape, Type(element), self.gpu(array))

    def scalar_beside(self, array: Array, value: float, element: int) -> Array:
        scalar = self.empty_beside(array, (), element)
        scalar[...] = value
        return scalar

    def cast(self, array: Array, element: Type) -> Array:
        """`array` itself, or a copy of another type."""
        if type_of(array.dtype) is element and array.dtype.isnative:
            return array
        converted = self.empty(array.shape, element, self.gpu(array))
        converted[...] = array
        return converted

    def require_untraced(self, array: Array) -> None:  # noqa: B027
        """Refuses a call that is no operator while a tracer runs, since its graph would leave the call out."""

    def detached(self, array: Array) -> Array:
        """The same memory, for a call that reads only its values. It does `require_untraced`."""
        return array

    def constant(self, compute: Callable[[], Result]) -> Result:
        """compute(), which reads only spmul's own objects, so that a tracer may take its result for a constant."""
        return compute()

    def exchange_api(self, array_class: type) -> object:
        """The capsule of DLPack's C exchange API, if the extension may read arrays of this class through it."""
        return None

    def current_gpu(self) -> int:
        raise NotImplementedError

    def stream(self, gpu: int) -> int:
        """The current stream, as a cudaStream_t."""
        raise NotImplementedError

    def wait_for(self, stream: int, gpu: int) -> None:
        """Orders the current stream after the work that another has now."""
        raise NotImplementedError

    def record_stream(self, array: Array) -> None:
        """Keeps the array's memory from reuse, once it is dropped, until the current stream has finished with it."""
        raise NotImplementedError
