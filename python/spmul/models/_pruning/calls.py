"""Records how a model calls its blocks, and repeats such a call without the model."""

from __future__ import annotations

import contextlib
import copy
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from spmul._core.errors import ArgumentError, Error
from spmul.models._pruning import blocks
from spmul.models._pruning.blocks import Batch
from spmul.models._source import quietly
from spmul.models._writing import ANY_LENGTH_ATTENTION

# Its memory grows with the square of the length.
_LONGEST_PLAIN_ATTENTION = 2048


class Stop(Exception):
    """Ends a forward pass that has gone as far as is needed."""


@dataclass(frozen=True)
class Call:
    """What the model passes to a block: the hidden states, and then masks, positions and the like."""

    hidden: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if args:
            return cls(args[0], args[1:], kwargs)
        rest = dict(kwargs)
        _, first, *_ = inspect.signature(type(block).forward).parameters
        return cls(rest.pop(first), (), rest)

    def map(self, convert: Callable[[Tensor], Tensor]) -> Call:
        """A copy with each tensor converted."""
        parts = (self.hidden, self.args, self.kwargs)
        return Call(*_mapped(parts, lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf))

    def to(self, device: torch.device) -> Call:
        """On the device, and in fp32."""
        return self.map(lambda tensor: widened(tensor, device))

    def has_arguments_of(self, other: Call) -> bool:
        """Whether all but the hidden states are equal."""
        ours, theirs = (_leaves((call.args, call.kwargs)) for call in (self, other))
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))

    def run(self, block: nn.Module, weights: dict[str, Tensor] | None = None) -> Tensor:
        """The block's fp32 output, with `weights` standing in for its parameters of those names."""
        device = next(block.parameters(), self.hidden).device
        call = self.to(device)
        args = (call.hidden.clone(), *call.args)  # Some blocks add to their input in place.
        is_narrow = blocks.fast_product_type(device) == torch.bfloat16
        with torch.autocast(device.type, torch.bfloat16, enabled=is_narrow), sdpa_kernel(_attention(call.hidden)):
            if weights:
                return hidden_states(torch.func.functional_call(block, weights, args, call.kwargs)).float()
            return hidden_states(block(*args, **call.kwargs)).float()


def _attention(hidden: Tensor) -> list[SDPBackend]:
    """On a GPU the fused kernels sum gradients in any order, so no two runs would give the same model."""
    is_short = hidden.ndim > 1 and hidden.shape[-2] <= _LONGEST_PLAIN_ATTENTION
    return [SDPBackend.MATH] if hidden.is_cuda and torch.is_grad_enabled() and is_short else ANY_LENGTH_ATTENTION


def widened(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)


def hidden_states(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b)
    return type(a) is type(b) and (not isinstance(a, int | float | str) or a == b)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    _mapped(value, note)
    return found


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Copies every container on the way, since a block may write to one: a cache, or keys that later blocks share."""
    if isinstance(value, list | tuple):
        items = [_mapped(item, convert) for item in value]
        return getattr(value, "_make", type(value))(items)
    is_fixed = callable(value) or isinstance(value, Tensor | enum.Enum | transformers.PretrainedConfig)
    if is_fixed or not (isinstance(value, MutableMapping) or hasattr(value, "__dict__")):
        return convert(value)
    copied = copy.copy(value)
    members = copied if isinstance(copied, MutableMapping) else vars(copied)
    for key, item in list(members.items()):
        members[key] = _mapped(item, convert)
    return copied


@torch.no_grad()
def forward(model: Any, batch: Batch) -> None:
    """Runs the model with no cache, until it ends or a hook raises `Stop`."""
    has_cache = "use_cache" in inspect.signature(model.forward).parameters
    has_cache |= hasattr(model.config.get_text_config(), "use_cache")
    inputs = {name: tensor.to(model.device) for name, tensor in batch.items()}
    with contextlib.suppress(Stop), refusing(f"{type(model).__name__} cannot run on {' and '.join(batch)} alone"):
        model(**inputs, **({"use_cache": False} if has_cache else {}))


@contextlib.contextmanager
def refusing(trouble: str, remedy: str = "the method 'magnitude' needs no calibration") -> Iterator[None]:
    """A model's own code may raise anything."""
    try:
        with quietly():
            yield
    except (Stop, Error, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ArgumentError(f"{trouble} ({type(error).__name__}: {error}); {remedy}") from error


@dataclass
class Visit:
    """One call of a block in a real forward pass."""

    name: str
    call: Call
    output: Any = None


def record(model: Any, names: Mapping[str, nn.Module], batch: Batch) -> list[Visit]:
    """Each call of the named blocks, in order, as it was at the time."""
    visits: list[Visit] = []
    name_of = {block: name for name, block in names.items()}

    def before(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        visits.append(Visit(name_of[block], Call.of(block, args, kwargs).map(Tensor.clone)))

    def after(block: nn.Module, _: object, output: Any) -> None:
        visits[-1].output = _mapped(output, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)

    with contextlib.ExitStack() as hooks:
        for block in name_of:
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(after))
        forward(model, batch)
    return visits
