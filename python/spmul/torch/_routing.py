"""Takes tokens to their experts and back. Nothing here waits for a GPU or adds in a varying order."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Sorted(NamedTuple):
    rows: Tensor
    """A copy of each token for each of its choices, sorted by expert."""
    ends: Tensor
    places: Tensor
    """The row of each token's each choice."""


def sort_by_expert(tokens: Tensor, choices: Tensor, experts: int) -> Sorted:
    """`choices` is [tokens, k]. Those from `experts` up are another rank's, and come after the last end."""
    ids, order = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(
        ids, torch.arange(experts, device=ids.device, dtype=ids.dtype), right=True, out_int32=True
    )
    places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=order.device))
    # An embedding's gradient, unlike indexing's, is repeatable.
    return Sorted(functional.embedding(order // choices.shape[1], tokens), ends, places.view(choices.shape))


def weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    return (functional.embedding(places, rows) * weights.unsqueeze(-1)).sum(1)
