"""Tensor-parallel layers: each process of a `torch.distributed` group keeps one slice of a packed weight."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributed, nn

from spmul._core.errors import ArgumentError
from spmul.torch._layer import SparseLinear
from spmul.torch._storage import storage_for

Group: TypeAlias = "distributed.ProcessGroup | None"

_GROUP_SIZE = 4


class _Exchange(torch.autograd.Function):
    """Applies one function to a tensor, and another to its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def _unchanged(x: Tensor) -> Tensor:
    return x


def _slice(layer: SparseLinear, rows: slice, cols: slice, *, with_bias: bool) -> SparseLinear:
    old, empty = layer._storage, torch.empty(layer._storage.shape, device="meta")[rows, cols]
    storage = storage_for(old.options, empty.shape, old.dtype, old.values)
    is_meta = layer._anchor().is_meta
    held = storage.from_dense(empty.to(old.dtype)) if is_meta else storage.load(old.sliced(layer._held(), rows, cols))
    bias = (
        None
        if layer.bias is None or not with_bias
        else layer.bias.detach()[rows].requires_grad_(layer.bias.requires_grad)
    )
    return SparseLinear.__new__(SparseLinear)._start(storage, held, bias)._trained_as(layer)


class _ParallelLinear(nn.Module):
    """Shares "in_features" or "out_features" among the processes, as evenly as whole groups of four allow."""

    def __init__(self, layer: SparseLinear, shared: str, group: Group) -> None:
        super().__init__()
        if not isinstance(layer, SparseLinear):
            raise ArgumentError(f"layer is a {type(layer).__name__}; expected a SparseLinear")
        self.in_features, self.out_features, self.group = layer.in_features, layer.out_features, group
        rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
        if rank < 0:
            raise ArgumentError("this process is not a member of group")
        features = getattr(layer, shared)
        groups = -(-features // _GROUP_SIZE)
        bounds = [min(features, _GROUP_SIZE * (groups * i // ranks)) for i in range(ranks + 1)]
        self._widths = [bounds[i + 1] - bounds[i] for i in range(ranks)]
        self.features = slice(bounds[rank], bounds[rank + 1])

    def _own_part(self, x: Tensor) -> Tensor:
        return x[..., self.features].contiguous()

    def _gather(self, part: Tensor) -> Tensor:
        padded = nn.functional.pad(part, (0, max(self._widths) - part.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in self._widths]
        distributed.all_gather(parts, padded, group=self.group)
        return torch.cat([part[..., :width] for part, width in zip(parts, self._widths, strict=True)], dim=-1)

    def _sum(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=self.group)
        return total


class ColumnParallelLinear(_ParallelLinear):
    """Keeps this process's share of a layer's outputs, which is the slice `features`.

    Every process passes the same layer and the same input. With `gather_output=False` the result is the share alone,
    ready for a `RowParallelLinear` with `input_is_parallel=True`.
    """

    __module__ = "spmul.torch"

    def __init__(self, layer: SparseLinear, *, group: Group = None, gather_output: bool = True) -> None:
        # Outputs are split on group boundaries too, so that they line up with the inputs of the next layer.
        super().__init__(layer, "out_features", group)
        self.gather_output = gather_output
        self.shard = _slice(layer, self.features, slice(None), with_bias=True)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.shard(_Exchange.apply(x, _unchanged, self._sum))
        return _Exchange.apply(y, self._gather, self._own_part) if self.gather_output else y


class RowParallelLinear(_ParallelLinear):
    """Keeps this process's share of a layer's inputs, which is the slice `features`, and sums over the group.

    With `input_is_parallel=True` each process passes its share of the input alone.
    """

    __module__ = "spmul.torch"

    def __init__(self, layer: SparseLinear, *, group: Group = None, input_is_parallel: bool = False) -> None:
        super().__init__(layer, "in_features", group)
        self.input_is_parallel = input_is_parallel
        self.shard = _slice(layer, slice(None), self.features, with_bias=False)
        bias = layer.bias
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)

    def forward(self, x: Tensor) -> Tensor:
        if not self.input_is_parallel:
            if x.shape[-1:] != (self.in_features,):
                raise ArgumentError(f"x has shape {tuple(x.shape)}; expected a last dimension of {self.in_features}")
            x = _Exchange.apply(x, self._own_part, self._gather)
        y: Tensor = _Exchange.apply(self.shard(x), self._sum, _unchanged)
        return y if self.bias is None else y + self.bias.to(y.dtype)
