"""What PyTorch is doing around a layer's call: tracing, transforming or casting."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from spmul._core.tracing import is_observed


def is_tracing() -> bool:
    """Whether a compiler, a tracer or a mode such as fake tensors needs to see operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def is_recording() -> bool:
    """`is_tracing`, but for modes that only watch real tensors, such as a counter of FLOPs."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())
    )


def needs_operator(x: Tensor) -> bool:
    return is_observed() or type(x) is not Tensor or x.is_meta


def is_plain_call(x: Tensor, bias: Tensor | None) -> bool:
    """Whether `multiply` is all that a layer's call comes to."""
    return not (
        needs_operator(x)
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        or torch._C._is_any_autocast_enabled()
        or x.is_nested
    )


def is_plain_operand(tensor: Tensor | None) -> bool:
    return tensor is None or (type(tensor) is Tensor and not (tensor.requires_grad and torch.is_grad_enabled()))


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def autocast_type(x: Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = x.device.type
    is_cast = kind != "meta" and x.is_floating_point() and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else None
