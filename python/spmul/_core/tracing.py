"""Whether PyTorch is watching a call. The extension reads and writes memory directly, which PyTorch cannot see."""

import sys
import types

from spmul._core.modules import imported, untraced

# What `is_observed` asks of PyTorch, looked up once.
_torch = types.SimpleNamespace(is_ready=False)


@untraced
def _has_torch() -> bool:
    if not _torch.is_ready and (torch := sys.modules.get("torch")) is not None:
        if getattr(torch.__spec__, "_initializing", False):  # Another thread is still importing it.
            return False
        vars(_torch).update(
            is_compiling=torch.compiler.is_dynamo_compiling,
            is_transformed=torch._C._are_functorch_transforms_active,
            is_jit_tracing=torch._C._is_tracing,
            count_modes=torch._C._len_torch_dispatch_stack,
            count_early_modes=torch._ops._len_torch_dispatch_stack_pre_dispatch,
            modes=torch.utils._python_dispatch,
            forward_ad=torch.autograd.forward_ad,
            is_ready=True,
        )
    return _torch.is_ready  # type: ignore[no-any-return]


def is_observed() -> bool:
    """Whether a compiler, a tracer, a dispatch mode, `torch.func` or forward-mode differentiation is at work.

    Each of them needs a product on tensors to go through an operator. Every eager call asks, so this is kept short.
    """
    torch = _torch
    return _has_torch() and (
        torch.is_compiling()
        or torch.count_modes() > 0
        or torch.is_transformed()
        or torch.is_jit_tracing()
        or torch.forward_ad._current_level >= 0
        or (torch.modes._is_in_torch_dispatch_mode and torch.count_early_modes() > 0)  # As in torch.export.
    )


def is_tensor(operand: object) -> bool:
    return isinstance(operand, getattr(imported("torch"), "Tensor", ()))


def is_parameter(operand: object) -> bool:
    return is_tensor(operand) and isinstance(operand, imported("torch").nn.Parameter)


def needs_gradient(operand: object) -> bool:
    return bool(getattr(operand, "requires_grad", False) and imported("torch").is_grad_enabled())


def is_legacy_batch(tensor: object) -> bool:
    """Whether it is a batch of derivatives from `torch.autograd`'s own vmap, which has no memory to read."""
    return bool(imported("torch")._C._functorch.is_legacy_batchedtensor(tensor))
