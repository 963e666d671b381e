"""Element types, and their spellings in each library."""

import enum
import functools
from typing import Any

import ml_dtypes
import numpy as np

from spmul._core.errors import DTypeError


class Type(enum.IntEnum):
    """The values are spmul_type's, and the names are the ones that NumPy and PyTorch share."""

    bool = 1
    int8 = 2
    int16 = 3
    int32 = 4
    int64 = 5
    uint8 = 6
    uint16 = 7
    uint32 = 8
    uint64 = 9
    float8_e4m3fn = 10
    float8_e5m2 = 11
    float16 = 12
    bfloat16 = 13
    float32 = 14
    float64 = 15
    complex64 = 16
    complex128 = 17

    def __str__(self) -> str:
        return self.name

    def __format__(self, specification: str) -> str:
        return format(self.name, specification)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize


SHORT_NAMES = {
    "fp8_e4m3": Type.float8_e4m3fn,
    "fp8_e5m2": Type.float8_e5m2,
    "fp16": Type.float16,
    "bf16": Type.bfloat16,
    "fp32": Type.float32,
    "fp64": Type.float64,
}
_BY_NAME = {**Type.__members__, **SHORT_NAMES}
_BY_NUMPY = {member.numpy: member for member in Type}


def type_of(dtype: Any, name: str = "dtype") -> Type:
    """The type that `dtype` spells, in the manner of NumPy, PyTorch or CuPy or as a string such as "bf16"."""
    if isinstance(dtype, Type):
        return dtype
    if isinstance(dtype, np.dtype):
        found = _BY_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder())
    else:
        found = _BY_NAME.get(str(dtype).removeprefix("torch."))
        if found is None and isinstance(dtype, str | type):
            try:
                found = _BY_NUMPY.get(np.dtype(dtype))
            except (TypeError, ValueError):
                found = None
    if found is None:
        raise DTypeError(f"{name} is {dtype}; expected one of {', '.join(Type.__members__)}")
    return found
