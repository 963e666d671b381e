"""PyTorch's tensors."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.dlpack import from_dlpack

from spmul._core.arrays.library import Array, Description, Gpu, Library, Result
from spmul._core.arrays.types import Type, type_of
from spmul._core.errors import ArgumentError, DeviceError, DTypeError, GradientError, OutOfMemoryError
from spmul._core.modules import imported
from spmul._core.tracing import is_legacy_batch, is_observed, needs_gradient

_DTYPES: dict[int, torch.dtype] = {element: getattr(torch, element.name) for element in Type}
TYPES = {dtype: Type(element) for element, dtype in _DTYPES.items()}

# NumPy and PyTorch cannot hand these to each other, so they cross as integers of their size.
_CARRIERS = {Type.bfloat16: Type.int16, Type.float8_e4m3fn: Type.int8, Type.float8_e5m2: Type.int8}


class TorchOutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Code that retries with a smaller batch catches PyTorch's class."""


def _reraise(error: RuntimeError) -> NoReturn:
    # On the CPU, PyTorch has no class for this.
    if isinstance(error, torch.OutOfMemoryError) or re.search(
        "can't allocate memory|size calculation over", str(error)
    ):
        raise TorchOutOfMemoryError(str(error)) from None
    raise error


def _require_plain(tensor: torch.Tensor, name: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise DTypeError(f"{name} is a {'nested' if tensor.is_nested else tensor.layout} tensor; expected a dense one")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise GradientError(
            f"{name} requires a gradient, which this call cannot give it; detach it or use torch.no_grad()"
        )
    if is_legacy_batch(tensor):
        raise GradientError(f"{name} is a batch of derivatives, which this call cannot take")


def _is_recording() -> bool:
    """Whether `jit.trace` or `make_fx` is at work. The latter is behind `torch.export` and `linearize`."""
    tracer = imported("torch.fx.experimental.proxy_tensor")
    return bool(torch._C._is_tracing() or (tracer is not None and tracer.get_proxy_mode() is not None))


def _is_differentiated(tensor: torch.Tensor) -> bool:
    """Whether `torch.func.grad` or the forward mode follows the tensor. They take a missing derivative for zero."""
    if torch._C._functorch.is_gradtrackingtensor(tensor) and needs_gradient(tensor):
        return True
    return tensor.layout == torch.strided and forward_ad.unpack_dual(tensor).tangent is not None


def as_tensor(array: Array) -> torch.Tensor:
    """The same memory, in a way that every tracer takes."""
    if isinstance(array, torch.Tensor):
        return array
    if not isinstance(array, np.ndarray):
        return from_dlpack(array)
    if torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(array)
    with _outside_jit_trace():  # It would warn that the tensor is a constant.
        return LIBRARY.from_numpy(array, None)  # type: ignore[no-any-return]


@contextlib.contextmanager
def _outside_jit_trace() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _address(tensor: torch.Tensor) -> int:
    try:
        return tensor.data_ptr()
    except RuntimeError:
        return 0


class TorchLibrary(Library):
    name = "torch"

    def dtype(self, element: Type) -> Any:
        return _DTYPES[element]

    def gpu(self, array: Array) -> Gpu:
        if not (array.is_cuda or array.is_cpu):
            raise DeviceError(f"a tensor is on {array.device}; expected the CPU or a CUDA device")
        return int(array.get_device()) if array.is_cuda else None

    def device(self, gpu: Gpu) -> Any:
        return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)

    def describe(self, array: Array, name: str = "the array") -> Description:
        element, gpu = type_of(array.dtype, f"the type of {name}"), self.gpu(array)
        address = _address(array)
        if address == 0 and array.numel() > 0:
            raise DTypeError(f"{name} is a {type(array).__name__} with no memory of its own; expected a plain tensor")
        return Description(address, element, gpu, array.shape, array.stride())

    def readable(self, array: Array, name: str = "the array") -> Array:
        _require_plain(array, name)
        if _address(array) % array.itemsize:  # transformers maps checkpoints, and older ones have no padding.
            array = array.clone()
        return array.resolve_conj().resolve_neg()

    def prepare_to_write(self, array: Array, name: str = "out") -> None:
        _require_plain(array, name)
        if array.is_neg() or array.is_conj():
            raise ArgumentError(f"{name} is a lazily negated or conjugated view; expected a plain tensor")
        # So that a backward pass that saved the old values fails, as it does after any other write in place.
        torch.autograd.graph.increment_version(array)

    def empty(self, shape: Sequence[int], element: Type, gpu: Gpu) -> Array:
        try:
            return torch.empty(size=shape, dtype=_DTYPES[element], device=self.device(gpu))
        except RuntimeError as error:
            _reraise(error)

    def empty_beside(self, array: Array, shape: Sequence[int], element: int) -> Array:
        try:
            return array.new_empty(size=shape, dtype=_DTYPES[element])  # By keyword, it is parsed 1 us sooner.
        except RuntimeError as error:
            _reraise(error)

    def scalar_beside(self, array: Array, value: float, element: int) -> Array:
        return array.new_full((), value, dtype=_DTYPES[element])

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def copy(self, array: Array, gpu: Gpu) -> Array:
        return array.to(self.device(gpu), copy=True)

    def to_numpy(self, array: Array) -> Array:
        element = type_of(array.dtype)
        tensor = self.readable(array.detach()).cpu()
        return tensor.view(_DTYPES[_CARRIERS.get(element, element)]).numpy().view(element.numpy)

    def from_numpy(self, array: Array, gpu: Gpu) -> Array:
        element = type_of(array.dtype)
        is_shareable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
        source = array if is_shareable else np.array(array, element.numpy, order="C")
        carried = torch.from_numpy(source.view(_CARRIERS.get(element, element).numpy))
        return carried.view(_DTYPES[element]).to(self.device(gpu))

    def special_functions(self, purpose: str) -> Any:
        return torch.special

    def cast(self, array: Array, element: Type) -> Array:
        return array.to(_DTYPES[element])

    def require_untraced(self, array: Array) -> None:
        if not is_observed():
            return
        if _is_recording():
            raise GradientError(
                "PyTorch is tracing, and cannot record how this call reads its tensor; "
                "call prune, compress, quantize and as_sparse before the trace"
            )
        if not torch.compiler.is_dynamo_compiling() and _is_differentiated(array):
            raise GradientError("a derivative is being taken by this tensor, which this call cannot give; detach it")

    def detached(self, array: Array) -> Array:
        self.require_untraced(array)
        return array.detach() if array.requires_grad else array

    def constant(self, compute: Callable[[], Result]) -> Result:
        if torch.compiler.is_dynamo_compiling() or not is_observed():
            return compute()
        with _outside_jit_trace(), _disable_current_modes(), torch._C._DisableFuncTorch():
            made: Any = compute()
        kept: Result = made.clone() if isinstance(made, torch.Tensor) else made  # type: ignore[assignment]
        return kept  # A tensor is cloned since the graph may write to it.

    def exchange_api(self, array_class: Any) -> object:
        # A subclass may hold no memory, or give it another meaning.
        is_plain = array_class is torch.Tensor or (
            array_class.__torch_function__ is torch._C._disabled_torch_function_impl
            and array_class.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        )
        return getattr(array_class, "__dlpack_c_exchange_api__", None) if is_plain else None

    def current_gpu(self) -> int:
        if not torch.cuda.is_available():
            raise DeviceError(f"PyTorch {torch.__version__} finds no GPU; install a build of it with CUDA")
        return torch.cuda.current_device()

    def stream(self, gpu: int) -> int:
        return int(torch.cuda.current_stream(gpu).cuda_stream)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def wait_for(self, stream: int, gpu: int) -> None:
        other = torch.cuda.ExternalStream(stream, gpu) if stream else torch.cuda.default_stream(gpu)
        torch.cuda.current_stream(gpu).wait_stream(other)

    def record_stream(self, array: Array) -> None:
        array.record_stream(torch.cuda.current_stream(array.device))


LIBRARY = TorchLibrary()
