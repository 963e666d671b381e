"""Checks of the arguments that the layers' constructors and `sparsify` share."""

from typing import Any

import torch
from torch import Tensor, nn

from spmul._core.arrays import library_named, library_of, move, type_of
from spmul._core.errors import ArgumentError, DTypeError
from spmul._structured.formats.quantized import PLAIN, Quantization

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
QUANTIZED_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def _torch_type(dtype: Any, name: str) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, type_of(dtype, name).name)


def float_type(dtype: Any) -> torch.dtype:
    if (named := _torch_type(dtype, "dtype")) not in FLOAT_TYPES:
        raise DTypeError(f"a SparseLinear cannot have type {dtype}; expected float16, bfloat16 or float32")
    return named


def eight_bit_type(quantize: Any) -> torch.dtype | None:
    if quantize is None:
        return None
    if (named := _torch_type(quantize, "quantize")) not in QUANTIZED_TYPES:
        raise DTypeError(f"quantize is {quantize!r}; expected None or one of {', '.join(map(str, QUANTIZED_TYPES))}")
    return named


def quantization_of(bits: int | None, group_size: int | None) -> Quantization:
    return PLAIN if bits is None else Quantization.checked(bits, group_size)


def check_compatible(trainable: bool, quantize: torch.dtype | None, levels: Quantization) -> None:
    if quantize is not None and levels.bits:
        raise ArgumentError(f"quantize is {quantize} and bits is {levels.bits}; expected at most one of them")
    if trainable and (quantize is not None or levels.bits):
        raise ArgumentError("a layer cannot be both trainable and quantized; train it first, and then quantize it")


def prune_method(prune: str | bool | None) -> str | None:
    if isinstance(prune, bool):
        return "strip" if prune else None
    if prune not in (None, "strip", "tile"):
        raise ArgumentError(f"prune is {prune!r}; expected None, 'strip' or 'tile'")
    return prune


def as_tensor(array: Any, name: str) -> Tensor:
    """On the device where it is. `spmul.load` gives NumPy's arrays by default."""
    if isinstance(array, Tensor):
        return array
    tensor: Tensor = move(array, library_named("torch"), library_of(array, name).gpu(array))
    return tensor


def require_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
