"""Whether PyTorch is watching a call. The extension reads and writes memory directly, which PyTorch cannot see."""

from spmul._core.modules import imported


def is_observed() -> bool:
    """Whether a compiler, a tracer, a dispatch mode, `torch.func` or forward-mode differentiation is at work.

    Each of them needs a product on tensors to go through an operator. Every eager call asks, so this is kept short.
    """
    torch = imported("torch")
    if torch is None:
        return False
    try:
        state = torch._C
        return (  # type: ignore[no-any-return]
            torch.compiler.is_dynamo_compiling()
            or state._len_torch_dispatch_stack() > 0
            or state._are_functorch_transforms_active()
            or state._is_tracing()
            or torch.autograd.forward_ad._current_level >= 0
            or state._dispatch_tls_is_dispatch_key_included(state.DispatchKey.PreDispatch)  # As in torch.export.
        )
    except AttributeError:
        if getattr(torch.__spec__, "_initializing", False):  # Another thread is still importing PyTorch.
            return False
        raise


def is_tensor(operand: object) -> bool:
    return isinstance(operand, getattr(imported("torch"), "Tensor", ()))


def needs_gradient(operand: object) -> bool:
    return bool(getattr(operand, "requires_grad", False) and imported("torch").is_grad_enabled())


def is_legacy_batch(tensor: object) -> bool:
    """Whether it is a batch of derivatives from `torch.autograd`'s own vmap, which has no memory to read."""
    return bool(imported("torch")._C._functorch.is_legacy_batchedtensor(tensor))
