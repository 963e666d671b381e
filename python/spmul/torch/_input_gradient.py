"""The gradient of x for a layer whose weight is held packed.

It sums along the weight's outputs. If the transpose is 2:4 that is a sparse product, and else the weight is expanded.
Neither form is kept from one pass to the next, since that would double the layer's memory.
"""

import torch
from torch import Tensor

from spmul import _native
from spmul._core.tracing import is_legacy_batch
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


def ask_about_transpose(packed: Tensor, rows: int, cols: int, dtype: torch.dtype) -> bool:
    """For a forward pass. Only if this is true may its backward pass call `sparse_input_gradient`."""
    if dtype not in _SETTINGS or not _transposable.can_ask(packed) or _transposable.was_refused(packed):
        return False
    _transposable.record(packed, _native.transpose(as_weight(packed, (rows, cols), dtype), None))
    return True


def sparse_input_gradient(dy: Tensor, packed: Tensor, rows: int, cols: int) -> Tensor | None:
    """dy @ weight, for a weight of dy's type, if a sparse product can give it."""
    if needs_operator(dy) or not is_final(dy) or not _transposable.is_transposable(packed):
        return None
    transposed = empty_packed(dy, (cols, rows), dy.dtype)
    _native.transpose(as_weight(packed, (rows, cols), dy.dtype), as_weight(transposed, (cols, rows), dy.dtype))
    return times_transposed(dy, transposed, rows, cols)
