"""Finds the library that owns an array, and moves arrays between libraries and devices."""

import importlib
import re
from typing import Any

from spmul._core.arrays.library import Array, Gpu, Library
from spmul._core.arrays.numpy_library import LIBRARY as NUMPY
from spmul._core.errors import ArgumentError, DeviceError, DTypeError, choose
from spmul._core.extras import require
from spmul._core.machine import gpu_info
from spmul._core.modules import imported, load
from spmul._core.tracing import is_tensor

_ARRAY_CLASSES = {"numpy": "ndarray", "torch": "Tensor", "cupy": "ndarray"}

_loaded: dict[str, Library] = {"numpy": NUMPY}


def _load(framework: str) -> Library:
    if framework not in _loaded:
        require(framework, f"framework={framework!r}")
        _loaded[framework] = require(f"spmul._core.arrays.{framework}_library", framework).LIBRARY
    return _loaded[framework]


def library_named(framework: str) -> Library:
    choose("framework", framework, _ARRAY_CLASSES)
    return _load(framework)


def find_library(array: object) -> Library | None:
    if is_tensor(array):
        load("spmul._core.arrays.torch_library")
        from spmul._core.arrays.torch_library import LIBRARY

        return LIBRARY
    for framework, class_name in _ARRAY_CLASSES.items():
        if isinstance(array, getattr(imported(framework), class_name, ())):
            return _load(framework)
    return None


def library_of(array: object, name: str = "the array") -> Library:
    library = find_library(array)
    if library is None:
        raise DTypeError(f"{name} is a {type(array).__name__}; expected a NumPy, PyTorch or CuPy array")
    return library


def _parse_device(device: Any) -> Gpu:
    """-1 stands for the current GPU."""
    index = getattr(device, "id", device)  # CuPy's devices have an id.
    spelling = f"cuda:{index}" if type(index) is int else str(device)
    match = re.fullmatch(r"(cpu|cuda)(?::(\d{1,9}))?", spelling)
    if match is None:
        raise ArgumentError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    return None if match[1] == "cpu" else int(match[2] or -1)


def destination(source: Library, device: Any, framework: str | None = None) -> tuple[Library, Gpu]:
    """Where `to(device, framework=framework)` takes an object of `source`, or an error that says what is missing."""
    gpu = _parse_device(device)
    if gpu is not None:
        gpu_info(gpu)
    if framework is not None:
        target = library_named(framework)
    else:
        target = _load("numpy") if gpu is None and source.name == "cupy" else source
    if gpu is not None and target.name == "numpy":
        raise DeviceError("NumPy has no GPU memory; pass framework='torch' or framework='cupy'")
    if gpu is None and target.name == "cupy":
        raise DeviceError("CuPy has no CPU arrays; pass framework='numpy' or framework='torch'")
    if gpu is None:
        return target, None
    current = target.current_gpu()
    return target, current if gpu < 0 else gpu


def move(array: Array, target: Library, gpu: Gpu) -> Array:
    """`array` as one of `target` on a device. Its memory is shared where that is possible."""
    source = library_of(array)
    if source is target:
        return array if source.gpu(array) == gpu else source.copy(array, gpu)
    if gpu is not None and source.gpu(array) is not None:
        return move(importlib.import_module(target.name).from_dlpack(source.detached(array)), target, gpu)
    return target.from_numpy(source.to_numpy(array), gpu)
