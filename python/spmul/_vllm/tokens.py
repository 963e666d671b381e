"""Converts a layer's input to 8 bits in operations that vLLM's compiler can fuse."""

import torch
from torch import Tensor


def can_fuse(device: torch.device) -> bool:
    """Triton converts to fp8 only from compute capability 8.9 on."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The arithmetic of `spmul_quantize_rows`.

    Compiled, it becomes part of the norm or the activation before it, whose 16-bit result then never reaches memory.
    """
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    wide = x.float()
    scale = (wide.abs().amax(-1, keepdim=True) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    # The compiler may compute x twice, rounded and not, so the scale alone does not keep a value in range.
    scaled = (wide * scale.reciprocal()).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale
