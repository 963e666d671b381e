"""Finds a transformer's blocks, and runs one of them without the rest of the model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from spmul._core.errors import ArgumentError

Batch = Mapping[str, Tensor]


def linear_layers(module: nn.Module) -> dict[str, nn.Module]:
    """The dense linear layers inside `module`, by name."""
    return {n: m for n, m in module.named_modules() if isinstance(m, (nn.Linear, Conv1D))}


def as_out_in(layer: nn.Module, weight: Tensor) -> Tensor:
    """Views a tensor shaped like the layer's weight as `[out, in]`, or the other way round."""
    return weight.T if isinstance(layer, Conv1D) else weight


def weight_of(layer: nn.Module) -> Tensor:
    """The layer's weight as an `[out, in]` view."""
    return as_out_in(layer, layer.get_parameter("weight").detach())


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The members of the module list that holds the most linear weights, by name."""

    def size(module: nn.Module) -> int:
        return sum(weight_of(layer).numel() for layer in linear_layers(module).values())

    lists = {n: m for n, m in model.named_modules() if isinstance(m, nn.ModuleList) and size(m)}
    if not lists:
        raise ArgumentError(f"{type(model).__name__} has no list of blocks with linear layers")
    name = max(lists, key=lambda n: size(lists[n]))
    return {f"{name}.{index}": block for index, block in enumerate(lists[name])}


@dataclass(frozen=True)
class Call:
    """What the model passes to a block after the hidden states: masks, positions and the like."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, block: nn.Module, hidden: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
        """The block's fp32 output, with `weights` standing in for its parameters of those names."""
        device = next(block.parameters()).device
        args, kwargs = tree_map_only(Tensor, lambda t: _for_block(t, device), ((hidden, *self.args), self.kwargs))
        with torch.autocast(device.type, torch.bfloat16, enabled=fast_product_type(device) == torch.bfloat16):
            output = torch.func.functional_call(block, weights or {}, args, kwargs)
        return _hidden_states(output).float()


def _for_block(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)


def fast_product_type(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it several times faster than fp32, and fp32 elsewhere."""
    if device.type == "cuda":
        is_fast = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_fast else torch.float32


def _hidden_states(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


class _ReachedLastBlock(Exception):
    """Ends a traced forward pass before the model's head."""


class _Tracer:
    """Stands in for every block's `forward`, and notes the arguments."""

    def __init__(self, blocks: Mapping[str, nn.Module]) -> None:
        self.names = list(blocks)
        self.hidden: list[Tensor] = []
        self.calls: dict[str, list[Call]] = {name: [] for name in blocks}
        self._first_forward = blocks[self.names[0]].forward
        self._sample_output: Any = None

    def stand_in(self, name: str) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs.pop("hidden_states")
            if name == self.names[0]:
                self.hidden.append(hidden)
            elif not torch.equal(hidden, self.hidden[-1]):
                raise ArgumentError(f"{name} does not take the output of the block before it as it is")
            self.calls[name].append(Call(args[1:], kwargs))
            if name == self.names[-1]:
                raise _ReachedLastBlock
            # One real call shows whether this model expects a tensor or a tuple back.
            if self._sample_output is None:
                self._sample_output = self._first_forward(hidden, *args[1:], **kwargs)
            sample = self._sample_output
            return hidden if isinstance(sample, Tensor) else (hidden, *sample[1:])

        return forward


@torch.no_grad()
def trace(
    model: nn.Module, blocks: Mapping[str, nn.Module], batches: Iterable[Batch]
) -> tuple[list[Tensor], dict[str, list[Call]]]:
    """For each batch, the first block's input and every block's other arguments."""
    tracer = _Tracer(blocks)
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    try:
        for name, block in blocks.items():
            block.forward = tracer.stand_in(name)
        for batch in batches:
            with contextlib.suppress(_ReachedLastBlock):
                model(**batch, **options)
    finally:
        for block in blocks.values():
            del block.forward
    return tracer.hidden, tracer.calls


@contextlib.contextmanager
def on_device(block: nn.Module, device: torch.device) -> Iterator[dict[str, torch.dtype]]:
    """Holds a block on `device` in fp32, then returns it to the host in its own types, which this yields."""
    dtypes = {name: parameter.dtype for name, parameter in block.named_parameters()}
    block.to(device)
    for parameter in block.parameters():
        # A copy, because a loaded parameter may be a view of the checkpoint's mapped file.
        parameter.data = parameter.data.to(torch.float32, copy=True)
    try:
        yield dtypes
    finally:
        for name, parameter in block.named_parameters():
            parameter.data = parameter.data.to(dtypes[name])
        block.cpu()
