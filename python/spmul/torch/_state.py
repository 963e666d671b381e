"""A layer's weight in a state dict."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import spmul
from spmul import _bitmask, _levels
from spmul._errors import ArgumentError, DTypeError

WEIGHT_KEYS = (*_bitmask.PARTS, *_levels.PARTS, "weight", "mask", "weight_scale")


class PackedState(OrderedDict[str, Any]):
    """As the destination of `state_dict`, this gets each sparse weight as a `Sparse24`, with no copy."""


def bitmask_form(weight: Tensor, prefix: str) -> dict[str, Tensor]:
    sizes = torch.tensor(weight.shape, device="cpu").reshape(2, 1)
    return {
        prefix + part: tensor for part, tensor in zip(_bitmask.PARTS, (*_bitmask.encode(weight), sizes), strict=True)
    }


def read_weight(
    state: Mapping[str, Any], prefix: str, device: torch.device | None, is_transposed: bool
) -> tuple[Tensor, Tensor | None]:
    """The dense [out, in] weight from whichever form the state has, and its mask if that is given too."""
    if prefix + "weight" not in state:
        compressed, bitmask, cols = _bitmask.checked_parts(prefix, state)
        device = device or compressed.device
        return _bitmask.decode(compressed.to(device), bitmask.to(device), cols), None

    weight, mask = state[prefix + "weight"], state.get(prefix + "mask")
    if isinstance(weight, spmul.Sparse24):
        return weight.to(device or weight.device, framework="torch").to_dense(), None
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        raise DTypeError(f"'{prefix}weight' is not a matrix; expected a tensor of two dimensions")
    weight = weight.detach().to(device)
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != weight.shape:
            raise ArgumentError(f"'{prefix}mask' is not a bool tensor of the weight's shape, {tuple(weight.shape)}")
        mask = mask.to(weight.device)
        weight = torch.where(mask, weight, 0)
    if is_transposed:
        return weight.T, None if mask is None else mask.T
    return weight, mask
