"""spmul's C interface on bare addresses, which the extension does not take."""

import ctypes
import functools
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from spmul import _native
from spmul._core import errors

LIBRARY_FOLDER = Path(_native.__file__).parent / "lib"
UNKNOWN_BYTES = 2**64 - 1

_PATTERN_STATUS = 3
_ERRORS = {1: errors.ArgumentError, 2: errors.DTypeError, 4: errors.DeviceError, 5: errors.OutOfMemoryError}

# From the CUDA driver's interface.
_MEMORY_TYPE, _DEVICE_ORDINAL, _DEVICE_MEMORY = 2, 9, 2


class Device(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("index", c_int32))


_BUFFER = (("data", c_void_p), ("bytes", c_size_t), ("type", c_int32), ("device", Device))


class Dense(ctypes.Structure):
    _fields_ = (
        *_BUFFER,
        *((name, c_int64) for name in ("rows", "cols", "row_stride", "col_stride", "batches", "batch_stride")),
    )


class Packed(ctypes.Structure):
    _fields_ = (
        *_BUFFER,
        ("pattern", c_int32),
        *((name, c_int64) for name in ("rows", "cols", "batches", "batch_bytes")),
        *((name, c_int32) for name in ("bits", "group_size")),
    )


class _PruneOptions(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("stream", c_void_p), ("pattern", c_int32), ("method", c_int32))


class _MultiplyOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("stream", c_void_p),
        ("alpha", c_float),
        ("beta", c_float),
        *((name, ctypes.POINTER(Dense)) for name in ("c", "bias", "row_scale", "col_scale", "beta_scale")),
        ("activation", c_int32),
        *((name, c_float) for name in ("threshold", "upper_bound", "slope", "scale")),
        ("fast", c_int32),
        ("kernel", c_int32),
        ("plan", c_void_p),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIBRARY_FOLDER / "libspmul.so.0"))
    library.spmul_last_error.restype = ctypes.c_char_p
    return library


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def device_of(address: int) -> Device:
    """The GPU that owns an address. Whatever the driver does not know as a GPU's memory is the CPU's."""
    driver, kind, index = _driver(), c_int32(), c_int32()
    if driver is not None:
        attributes = (c_int32 * 2)(_MEMORY_TYPE, _DEVICE_ORDINAL)
        answers = (c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(index))
        driver.cuPointerGetAttributes(2, attributes, answers, c_uint64(address))
    return Device(1, index) if kind.value == _DEVICE_MEMORY else Device(0, 0)


def _call(function: str, *arguments: Any, bad_group: Any = None) -> None:
    if status := getattr(_library(), function)(*arguments):
        message = _library().spmul_last_error().decode()
        if status == _PATTERN_STATUS:
            batch, row, column = bad_group
            raise errors.PatternError(message, row, column, batch)
        raise _ERRORS.get(status, errors.InternalError)(message)


def prune(weight: Dense, pruned: Dense, method: int, stream: int) -> None:
    options = _PruneOptions(ctypes.sizeof(_PruneOptions), stream, method=method)
    _call("spmul_prune", byref(weight), byref(pruned), byref(options))


def compress(weight: Dense, packed: Packed, stream: int) -> None:
    position = (c_int64 * 3)()
    _call("spmul_compress", byref(weight), byref(packed), position, c_void_p(stream), bad_group=position)


def matmul(weight: Packed, b: Dense, c: Dense | None, d: Dense, alpha: float, beta: float, stream: int) -> None:
    options = _MultiplyOptions(ctypes.sizeof(_MultiplyOptions), stream, alpha, beta, scale=1)
    if c is not None:
        options.c = ctypes.pointer(c)
    _call("spmul_matmul", byref(weight), byref(b), byref(d), byref(options))
