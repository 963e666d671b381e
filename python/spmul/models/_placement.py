"""Puts a model, or a part of it, where the work is fastest."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_SMALL_MODEL_BYTES = 2 << 30
# The rest of the card is for activations and the cache.
_GPU_MEMORY_SHARE = 2 / 3


def shallow_copy(model: Any) -> Any:
    """A frozen copy that shares the model's memory. Moving or casting it leaves the model as it is."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    shared |= {id(each): nn.Parameter(each.detach(), requires_grad=False) for each in model.parameters()}
    return copy.deepcopy(model, shared).eval()


def gpu_memory(device: torch.device) -> float:
    """What this process may use. Not what is free, which changes from run to run, and would change results with it."""
    total: int = torch.cuda.get_device_properties(device).total_memory
    return total * torch.cuda.get_per_process_memory_fraction(device)


def fits(model: Any, device: torch.device) -> bool:
    """Whether the whole model can run on the GPU `device`."""
    if device.type != "cuda":
        return False
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return bool(model.get_memory_footprint() < _GPU_MEMORY_SHARE * (torch.cuda.mem_get_info(device)[0] + cached))


def fastest_copy(model: Any, device: torch.device) -> Any:
    """On the GPU if it fits there. On the CPU a small model is widened, since most multiply fp32 fastest."""
    copied = shallow_copy(model)
    if fits(model, device):
        return copied.to(device)
    return (
        copied.float() if model.device.type == "cpu" and model.get_memory_footprint() < _SMALL_MODEL_BYTES else copied
    )


@contextlib.contextmanager
def on_device(block: nn.Module, device: torch.device) -> Iterator[dict[str, torch.dtype]]:
    """Holds a block on `device` in fp32, then returns it to the host in its own types, which this yields."""
    dtypes = {name: parameter.dtype for name, parameter in block.named_parameters()}
    block.to(device)
    for parameter in block.parameters():
        # A copy, because the parameter may share its memory with a mapped checkpoint or with another model.
        parameter.data = parameter.data.to(torch.float32, copy=True)
    try:
        yield dtypes
    finally:
        for name, parameter in block.named_parameters():
            parameter.data = parameter.data.to(dtypes[name])
        block.cpu()
