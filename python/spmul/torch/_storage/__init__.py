"""A class for each way in which a layer holds its weight."""

from collections.abc import Sequence

import torch

from spmul.torch._options import Options, float_type
from spmul.torch._storage.base import Held, Storage, Stored
from spmul.torch._storage.frozen import EightBit, Frozen, LowBits
from spmul.torch._storage.trainable import Trainable

__all__ = ["Held", "Storage", "Stored", "storage_for"]


def storage_for(
    options: Options, shape: Sequence[int], dtype: torch.dtype, scales: torch.dtype | None = None
) -> Storage:
    """`scales` is the type of those that a float32 layer with `bits` is given. bfloat16 has float32's range."""
    dtype, sizes = float_type(dtype), tuple(shape)
    if options.format.bits:
        return LowBits(options, sizes, dtype, dtype if dtype.itemsize == 2 else scales or torch.bfloat16)
    if options.quantize:
        return EightBit(options, sizes, dtype, options.quantize)
    return (Trainable if options.trainable else Frozen)(options, sizes, dtype, dtype)
