"""The RMS norm before a packed layer, with the conversion of its result to 8 bits, for Hopper and later GPUs.

With few tokens, a kernel of Inductor's starts only after the product before it has drained, and the next product can
fetch no weight until it ends. This one overlaps with both, as the products do with one another.
"""

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton

from spmul.torch._fusion.tokens import largest_of

_WIDEST = 16384  # A block keeps a whole row in registers.


@triton.jit  # type: ignore[untyped-decorator]
def _norm_kernel(  # type: ignore[no-untyped-def]
    x, weight, tokens, scales, epsilon, width: tl.constexpr, block: tl.constexpr, largest: tl.constexpr
):
    tl.extra.cuda.gdc_launch_dependents()
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    tl.extra.cuda.gdc_wait()  # Until here, the kernel before may still read or write any of this memory.
    y = tl.load(x + row * width + cols, cols < width, 0.0).to(tl.float32)
    factors = tl.load(weight + cols, cols < width, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y) / width + epsilon) * factors
    if largest > 0:
        # As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
        peak = tl.max(y.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
        scale = tl.maximum(peak / largest, 1.1754943508222875e-38, tl.PropagateNan.ALL)
        tl.store(scales + row, scale)
        y *= 1 / scale
        if tokens.dtype.element_ty == tl.int8:
            y = tl.extra.cuda.libdevice.rint(y)
    tl.store(tokens + row * width + cols, y.to(tokens.dtype.element_ty), cols < width)


def _empty_results(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


@torch.library.custom_op("spmul::rms_norm", mutates_args=(), device_types="cuda")
def rms_norm(x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The normalised rows in `dtype`, and their scales, which are written only if that has 8 bits."""
    tokens, scales = _empty_results(x, weight, epsilon, dtype)
    width = x.shape[-1]
    block, largest = triton.next_power_of_2(width), largest_of(dtype) if dtype.itemsize == 1 else 0
    operands = x.contiguous(), weight.contiguous(), tokens, scales, epsilon
    _norm_kernel[(scales.numel(),)](*operands, width, block, largest, num_warps=max(4, block // 512), launch_pdl=True)
    return tokens, scales


rms_norm.register_fake(_empty_results)


def takes(x: Tensor, weight: Tensor) -> bool:
    width = x.shape[-1]
    fits = isinstance(width, int) and 0 < width <= _WIDEST and weight.shape == (width,)
    return fits and x.is_cuda and torch.cuda.get_device_capability(x.device) >= (9, 0)
