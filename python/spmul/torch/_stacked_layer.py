"""One projection of all a mixture's experts, with 2:4 weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spmul._core.activation import Activation
from spmul._structured import grouped_operator
from spmul._structured.epilogue import finish
from spmul._structured.grouped_dense import dense_grouped_linear, is_grouped
from spmul._structured.grouped_operator import Grouped, for_each_row
from spmul.torch._layer import SparseLinear
from spmul.torch._options import Options
from spmul.torch._storage import Held, Storage
from spmul.torch._storage.trainable import Trainable


def dense_product(x: Tensor, weight: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    """`grouped_linear` with a dense [experts, out, in] weight, in x's type."""
    y = dense_grouped_linear(x, weight.to(x.dtype), ends)
    return y if bias is None else y + for_each_row(bias.to(x.dtype), x.shape[0], ends) * is_grouped(x.shape[0], ends)


def packed_product(
    storage: Storage, held: Held, x: Tensor, ends: Tensor, bias: Tensor | None, activation: str | None, gated: bool
) -> Tensor:
    """`grouped_linear` with a frozen storage's weight. x is converted to the weight's type, and the result to x's."""
    wide = x.dtype if storage.values.itemsize == 1 else None
    out_dtype = x.dtype if wide or x.dtype == storage.values else torch.float32
    call = Grouped(
        x if wide else x.to(storage.values),
        held["_packed"],
        storage.shape,
        storage.values,
        out_dtype,
        ends,
        bias,
        held["weight_scale"],
        gated=gated,
        activation=activation,
        bits=storage.bits,
        group_size=storage.group_size,
        wide=wide,
    )
    return grouped_operator.multiply(call).to(x.dtype)


class StackedLinear(SparseLinear):
    """A `SparseLinear` whose weight is [experts, out, in]. `sparsify` makes these, inside a `SparseExperts`."""

    __module__ = "spmul.torch"  # What pickles record must last.
    _AXES = ("experts", "out", "in")

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        ends: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        gated: bool = False,
    ) -> Tensor:
        """`spmul.grouped_linear`."""
        storage, held = self._storage, self._held()
        if not isinstance(storage, Trainable):
            return packed_product(storage, held, input, ends, bias, activation, gated)
        sums = dense_product(input, storage.masked(held), ends, bias)
        return finish(sums, None if activation is None else Activation(activation), gated, None)

    def extra_repr(self) -> str:
        experts, outputs, inputs = self._storage.shape
        return f"experts={experts}, in_features={inputs}, out_features={outputs}{self._storage.options}"


def class_for(shape: Sequence[int]) -> type[SparseLinear]:
    return StackedLinear if len(shape) == len(StackedLinear._AXES) else SparseLinear


def sparse_like(layer: nn.Module, weight: Tensor, options: Options) -> SparseLinear:
    """A layer to stand where `layer` stood, with this [..., out, in] weight."""
    return class_for(weight.shape)._like(layer, weight, options)
