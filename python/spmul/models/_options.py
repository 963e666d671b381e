"""Checks of the options that several calls share."""

from __future__ import annotations

import numbers

import torch

from spmul._core.arrays import destination, library_named
from spmul._core.arrays.types import SHORT_NAMES
from spmul._core.errors import ArgumentError, choose

FLOAT_TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
EIGHT_BIT_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "float8_e4m3fn": torch.float8_e4m3fn}

Device = torch.device | str | None
DType = torch.dtype | str | None


def device_named(device: Device) -> torch.device:
    """None means the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    _, gpu = destination(library_named("torch"), device, "torch")
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def type_named(dtype: DType, choices: dict[str, torch.dtype] = FLOAT_TYPES) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return None if dtype is None else choose("dtype", str(SHORT_NAMES.get(name, name)), choices)


def check_count(name: str, value: int | None, *, least: int) -> None:
    if value is not None and (not isinstance(value, numbers.Integral) or value < least):
        raise ArgumentError(f"{name} is {value!r}; expected a whole number, at least {least}")


def is_packed_format(format: str) -> bool:
    return choose("format", format, {"packed": True, "dense": False})
