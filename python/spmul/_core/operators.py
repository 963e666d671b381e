"""Defines operators in `torch.ops.spmul`, with rules for reverse mode, forward mode and `vmap`.

An operator is a named tuple of its arguments, whose methods are its kernel and its rules. The rules are written in
operators that have rules themselves, so derivatives of any order follow. `torch.library.register_autograd` would not
do: it drops tangents, and `torch.func` refuses it.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from spmul._core.errors import ArgumentError, DeviceError, DTypeError, GradientError
from spmul._core.tracing import is_observed, needs_gradient

_library = torch.library.Library("spmul", "DEF")
_DEVICE_KEYS = (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)

_any_requires_grad = torch._C._any_requires_grad

Same = TypeVar("Same")


class Call(Protocol):
    @property
    def _fields(self) -> tuple[str, ...]: ...

    def __iter__(self) -> Iterator[Any]: ...

    def run(self) -> Tensor:
        """The result, as a new contiguous tensor."""

    def describe(self) -> Tensor:
        """An empty tensor like the result, for arguments that have no values."""


class Product(Call, Protocol):
    """Its first argument is the dense factor.

    It may also have `unfused()`, which gives the result in other operators, or None, when a derivative is wanted.
    """

    def saved(self, wanted: Container[str]) -> Container[str]:
        """The names of the tensors that `gradients` reads."""

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        """By name. Autograd sums each over the axes along which its argument was broadcast, and converts its type."""

    def tangents(self, given: Mapping[str, Tensor]) -> Iterable[Tensor]:
        """Terms whose sum broadcasts to the result's tangent."""

    def stacked(self: Same) -> Same | None:
        """For a dense factor with one more leading axis, a call whose result has that axis too, if there is one."""


class _Differentiated(torch.autograd.function._SingleLevelFunction):
    """Applies a product's rules at one level of `torch.func`, or outside it, as PyTorch's own operators do."""

    apply: Callable[..., Tensor]

    @staticmethod
    def forward(ctx: Any, call: Product, compute: Callable[[], Tensor], *arguments: Any) -> Tensor:
        y = compute()
        ctx.kind, ctx.shape, ctx.dtype = type(call), y.shape, y.dtype
        ctx.constants = [None if isinstance(each, Tensor) else each for each in arguments]
        ctx.wanted = [name for name, is_wanted in zip(call._fields, ctx.needs_input_grad[2:], strict=True) if is_wanted]
        tensors, saved = [each if isinstance(each, Tensor) else None for each in arguments], call.saved(ctx.wanted)
        ctx.save_for_backward(
            *(each if name in saved else None for name, each in zip(call._fields, tensors, strict=True))
        )
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        found = {} if dy is None else _restored(ctx, ctx.saved_tensors).gradients(dy, ctx.wanted)
        return None, None, *(found.get(name) for name in ctx.kind._fields)

    @staticmethod
    def jvp(ctx: Any, _call: None, _compute: None, *tangents: Tensor | None) -> Tensor | None:
        if not (ctx.dtype.is_floating_point or ctx.dtype.is_complex):
            return None
        given = {name: each for name, each in zip(ctx.kind._fields, tangents, strict=True) if each is not None}
        # PyTorch switches forward mode off here, which would hide these steps from an enclosing `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [None if each is None else torch._unpack_dual(each, 0).primal for each in ctx.saved_tensors]
            total: Any = sum(_restored(ctx, primals).tangents(given))
            return total.to(ctx.dtype).expand(ctx.shape)  # type: ignore[no-any-return]


def _restored(ctx: Any, tensors: Iterable[Tensor | None]) -> Product:
    pairs = zip(tensors, ctx.constants, strict=True)
    call: Product = ctx.kind(*(constant if tensor is None else tensor for tensor, constant in pairs))
    return call


def run_with_derivatives(call: Product) -> Tensor:
    """What the operator gives for plain tensors when nothing observes it, at less cost than the dispatcher's."""
    return _Differentiated.apply(call, call.run, *call)


def wants_derivative(*arguments: Any) -> bool:
    return forward_ad._current_level >= 0 or (torch.is_grad_enabled() and _any_requires_grad(*arguments))


class _AutogradKernel:
    # A compiled graph can enter a dual level without telling Python, but its trace has passed here in one before.
    has_seen_dual_level = False

    def __init__(self, operator: Any, kind: Callable[..., Product]) -> None:
        self._operator, self._kind = operator, kind

    def dispatch(self, keys: Any, *arguments: Any) -> Tensor:
        call, below = self._kind(*arguments), keys & torch._C._after_autograd_keyset
        if forward_ad._current_level >= 0:
            _AutogradKernel.has_seen_dual_level = True
        if hasattr(call, "unfused") and wants_derivative(*arguments) and (y := call.unfused()) is not None:
            return y  # type: ignore[no-any-return]
        if below.highestPriorityTypeId() in _DEVICE_KEYS:  # Going on by the dispatcher would double the host's time.
            is_differentiated = self.has_seen_dual_level or (torch.is_grad_enabled() and _any_requires_grad(*arguments))
            return run_with_derivatives(call) if is_differentiated else call.run()

        is_transformed = torch._C._are_functorch_transforms_active()
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def compute() -> Tensor:
            with contextlib.ExitStack() as stack:
                if is_transformed:  # A Function switches both modes off, but the levels below need them as they were.
                    stack.enter_context(torch.set_grad_enabled(modes[0]))
                    stack.enter_context(forward_ad._set_fwd_grad_enabled(modes[1]))
                stack.enter_context(torch._C._AutoDispatchBelowAutograd())
                return self._operator.redispatch(below, *arguments)  # type: ignore[no-any-return]

        with enable_single_level_autograd_function():
            return _Differentiated.apply(call, compute, *call)


def _vmap(operator: Any, kind: Any, info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    is_mapped = [isinstance(axis, int) for axis in axes]
    moved = [
        each.movedim(axis, 0) if isinstance(axis, int) else each for each, axis in zip(arguments, axes, strict=True)
    ]
    mapped = {name: each for name, each, varies in zip(kind._fields, moved, is_mapped, strict=False) if varies}
    if "residual" in mapped and mapped["residual"].ndim == moved[0].ndim:  # Its new axis lines up with the result's.
        del mapped["residual"]
    can_stack = hasattr(kind, "stacked") and list(mapped) == [kind._fields[0]] and moved[0].ndim > 1
    if can_stack and (stacked := kind(*moved).stacked()) is not None:
        return operator(*stacked), 0
    pairs = list(zip(moved, is_mapped, strict=True))
    calls = ([each[index] if varies else each for each, varies in pairs] for index in range(info.batch_size))
    return torch.stack([operator(*call) for call in calls]), 0


def _describe(kind: Callable[..., Call], *given: Any, **named: Any) -> Tensor:
    call = kind(*given, **named)
    y = call.describe()
    for name, each in zip(call._fields, call, strict=True):
        if isinstance(each, Tensor) and each.device.type == "meta" != y.device.type:  # The result would hold garbage.
            raise DeviceError(f"{name} is on the meta device, and has no values; expected {y.device}")
    return y


def define(schema: str, kind: Callable[..., Call], *tags: torch.Tag) -> Callable[..., Tensor]:
    """An operator with no derivative. `kind` has the schema's arguments and defaults."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator: Any = getattr(torch.ops.spmul, name).default
    _library.impl(name, lambda *arguments: kind(*arguments).run(), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, functools.partial(_describe, kind), lib=_library)
    torch.library.register_vmap(operator, functools.partial(_vmap, operator, kind), lib=_library)
    return operator  # type: ignore[no-any-return]


def define_product(schema: str, kind: Callable[..., Product], *tags: torch.Tag) -> Callable[..., Tensor]:
    operator: Any = define(schema, kind, *tags)
    _library.impl(operator, _AutogradKernel(operator, kind).dispatch, "Autograd", with_keyset=True)
    return operator  # type: ignore[no-any-return]


def skip_dispatcher(operator: Any, kind: Callable[..., Product]) -> None:
    """Has a call from Python, as in Inductor's code, go straight to the kernel if no derivative is wanted.

    The dispatcher would convert each argument to C++ and back, only for the autograd kernel to find nothing to do.
    """
    dispatch = vars(operator)["_op"]

    def call_directly(*arguments: Any, **named: Any) -> Tensor:
        given = (*arguments, *named.values()) if named else arguments
        is_plain = arguments and type(x := arguments[0]) is Tensor and not (x.is_meta or has_torch_function(given))
        if not is_plain or is_observed() or _AutogradKernel.has_seen_dual_level or wants_derivative(*given):
            return dispatch(*arguments, **named)  # type: ignore[no-any-return]
        return kind(*arguments, **named).run()

    vars(operator)["_op"] = call_directly


def not_tensors() -> GradientError:
    return GradientError("PyTorch is differentiating or tracing an operand, so the factor and out must be tensors")


def write_result(y: Tensor, out: Tensor) -> Tensor:
    """A call with `out`, where an operator has made the result."""
    if y.requires_grad or needs_gradient(out):
        raise GradientError("an operand requires a gradient, which a call with out cannot give; use torch.no_grad()")
    if out.shape != y.shape:
        raise ArgumentError(f"out is {list(out.shape)}; expected {list(y.shape)}")
    if out.dtype != y.dtype:
        raise DTypeError(f"out has type {out.dtype}, but out_dtype is {y.dtype}")
    if out.device != y.device:
        raise DeviceError(f"out is on {out.device}; expected {y.device}, as the product is")
    return out.copy_(y)
