"""The gradient of x for a layer whose weight is held packed.

It sums along the weight's outputs. If the transpose is 2:4 that is a sparse product, and else the weight is expanded.
Neither form is kept from one pass to the next, since that would double the layer's memory.
"""

import torch
from torch import Tensor

from spmul import _native
from spmul._core.tracing import is_legacy_batch
from spmul._structured.operators import expand
from spmul._structured.settings import settings
from spmul.torch import _transposable
from spmul.torch._packing import as_weight, empty_packed
from spmul.torch._tracing import is_transformed, needs_operator

_SETTINGS = {
    dtype: settings(None, dtype, None, False, None) for dtype in (torch.float16, torch.bfloat16, torch.float32)
}


def times_transposed(dy: Tensor, transposed: Tensor, rows: int, cols: int) -> Tensor:
    """dy @ weight, from the packed transpose of a weight of [rows, cols]."""
    weight = as_weight(transposed, (cols, rows), dy.dtype)
    dx: Tensor = _native.linear(dy.contiguous(), weight, _SETTINGS[dy.dtype], None, None, None, None)
    return dx


def is_final(dy: Tensor) -> bool:
    """Whether nothing will differentiate the gradients that come of `dy`, or map over them."""
    return not (torch.is_grad_enabled() or is_transformed() or is_legacy_batch(dy))


def expect_input_gradient(packed: Tensor, rows: int, cols: int, dtype: torch.dtype, bits: int) -> None:
    """Is called in an eager forward pass, without which `input_gradient` expands the weight."""
    if dtype in _SETTINGS and not bits and _transposable.can_ask(packed) and not _transposable.was_refused(packed):
        _transposable.record(packed, _native.transpose(as_weight(packed, (rows, cols), dtype), None))


def input_gradient(
    dy: Tensor,
    packed: Tensor,
    rows: int,
    cols: int,
    dtype: torch.dtype,
    scale: Tensor | None,
    bits: int,
    group_size: int,
) -> Tensor:
    """dy @ weight, in the type of `dy`. `scale` has a factor for each row of the weight."""
    is_plain = scale is None and not bits and dy.dtype == dtype
    if is_plain and not needs_operator(dy) and is_final(dy) and _transposable.is_transposable(packed):
        transposed = empty_packed(dy, (cols, rows), dtype)
        _native.transpose(as_weight(packed, (rows, cols), dtype), as_weight(transposed, (cols, rows), dtype))
        return times_transposed(dy, transposed, rows, cols)
    weight = expand(packed, rows, cols, dtype, bits, group_size)
    return dy @ (weight if scale is None else weight.float() * scale.reshape(-1, 1)).to(dy.dtype)
