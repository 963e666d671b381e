"""Checks of the arguments that the layers' constructors and `sparsify` share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import spmul
from spmul._core.arrays import library_named, library_of, move, type_of
from spmul._core.errors import ArgumentError, DTypeError
from spmul._structured.formats import PLAIN, Format, format_of

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
QUANTIZED_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def _torch_type(dtype: Any, name: str) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, type_of(dtype, name).name)


def float_type(dtype: Any) -> torch.dtype:
    if (named := _torch_type(dtype, "dtype")) not in FLOAT_TYPES:
        raise DTypeError(f"a SparseLinear cannot have type {dtype}; expected float16, bfloat16 or float32")
    return named


class Options(NamedTuple):
    """How a layer is asked to hold its weight."""

    trainable: bool = False
    quantize: torch.dtype | None = None
    format: Format = PLAIN

    @classmethod
    def checked(cls, trainable: bool, quantize: Any, bits: int | None, group_size: int | None) -> "Options":
        named, format = None if quantize is None else _torch_type(quantize, "quantize"), format_of(bits, group_size)
        if named not in (None, *QUANTIZED_TYPES):
            raise DTypeError(
                f"quantize is {quantize!r}; expected None or one of {', '.join(map(str, QUANTIZED_TYPES))}"
            )
        if named and bits:
            raise ArgumentError(f"quantize is {named} and bits is {bits}; expected at most one of them")
        if trainable and (named or bits):
            raise ArgumentError("a layer cannot be both trainable and quantized; train it first, and then quantize it")
        return cls(bool(trainable), named, format)

    @classmethod
    def of(cls, weight: spmul.Sparse24) -> "Options":
        """Those of a frozen layer that holds this weight as it is."""
        return cls(False, weight.dtype if weight.dtype in QUANTIZED_TYPES else None, weight._format)

    def __str__(self) -> str:
        """As further arguments of a call."""
        if self.trainable:
            return ", trainable=True"
        return f", quantize={self.quantize}" if self.quantize else f", {self.format}" if self.format.bits else ""


def require_pruned(weight: Tensor) -> None:
    if not weight.is_meta and not spmul.is_pruned(weight):
        spmul.compress(weight)  # Raises the error that names the first bad group.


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
