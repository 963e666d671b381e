"""The gradient of x for a layer whose weight is held packed."""

import torch
from torch import Tensor

from spmul._structured.operators import expand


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
    weight = expand(packed, rows, cols, dtype, bits, group_size)
    return dy @ (weight if scale is None else weight.float() * scale.reshape(-1, 1)).to(dy.dtype)
