"""Converts an 8-bit layer's input in operators that Inductor can fuse."""

import functools

import torch
from torch.fx import Node

from spmul.torch._fusion.nodes import CONVERT, aten, insert


def can_convert(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton converts to fp8 only from compute capability 8.9 on."""
    return device.type == "cuda" and (dtype == torch.int8 or torch.cuda.get_device_capability(device) >= (8, 9))


def largest_of(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max)


def quantize(x: Node, dtype: torch.dtype, before: Node) -> tuple[Node, Node]:
    """The arithmetic of `spmul_quantize_rows`.

    Compiled, it becomes part of the norm or the activation before it, whose 16-bit result then never reaches memory.
    """
    step, largest = functools.partial(insert, before), largest_of(dtype)
    wide = step(CONVERT, x, torch.float32)
    scale = step(aten.div.Tensor, step(aten.amax.default, step(aten.abs.default, wide), [-1], True), largest)
    scale = step(aten.clamp_min.default, scale, torch.finfo(torch.float32).tiny)
    scaled = step(aten.mul.Tensor, wide, step(aten.reciprocal.default, scale))
    # The compiler may compute x twice, rounded and not, so the scale alone does not keep a value in range.
    scaled = step(aten.clamp_max.default, step(aten.clamp_min.default, scaled, -largest), largest)
    return step(CONVERT, scaled if dtype.is_floating_point else step(aten.round.default, scaled), dtype), scale
