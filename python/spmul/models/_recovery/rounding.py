"""The rounding that a stored layer applies, in plain PyTorch, so that training can see it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from spmul.torch._stacked_layer import dense_product


@dataclass(frozen=True)
class Form:
    """How a parameter will be stored. The options are those of `sparsify`."""

    dtype: torch.dtype
    is_pruned: bool = False
    quantize: torch.dtype | None = None
    bits: int | None = None
    group_size: int | None = None
    is_table: bool = False
    """Whether it is an embedding, whose rows are looked up and not multiplied."""

    def rounded(self, weight: Tensor) -> Tensor:
        """The values that a layer of this form would hold."""
        if self.quantize is not None:
            weight = eight_bit_rows(weight.to(self.dtype), self.quantize)
        elif self.bits is not None:
            weight = self._levelled(weight, self.bits)
        return weight.to(self.dtype)

    def _levelled(self, weight: Tensor, bits: int) -> Tensor:
        scale_type = self.dtype if self.dtype.itemsize == 2 else torch.bfloat16
        width, top = weight.shape[-1], 2 ** (bits - 1) - 1
        size = self.group_size or width
        groups = nn.functional.pad(weight.to(scale_type).float(), (0, -width % size)).unflatten(-1, (-1, size))
        scale = (groups.abs().amax(-1, keepdim=True) / top).to(scale_type).float()
        levels = (groups / scale.clamp(min=torch.finfo(torch.float32).tiny)).round_().clamp_(-top, top)
        values: Tensor = (levels * scale).flatten(-2)
        return values[..., :width].to(scale_type)


def eight_bit_rows(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to an 8-bit type with a scale for each row, and gives fp32."""
    values, top = values.float(), (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
    scale = (values.abs().amax(-1, keepdim=True) / top).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = (values / scale).clamp(-top, top)
    if not dtype.is_floating_point:
        return scaled.round() * scale
    # Not a cast: the compiler drops a cast there and back, and has no fp8 for Ampere.
    kind = torch.finfo(dtype)
    spacing = scaled.abs().clamp(min=kind.smallest_normal).log2().floor().exp2() * kind.eps
    return (scaled / spacing).round() * spacing * scale


def _rounded_tokens(tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """As an int8 or fp8 layer rounds its input. The gradient passes straight through."""
    plain = tokens.detach()
    return eight_bit_rows(plain, dtype).to(tokens.dtype) + (tokens - plain)


class EightBitLinear(nn.Linear):
    quantize: torch.dtype

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_rounded_tokens(input, self.quantize))


class TrainedStack(nn.Module):
    """One projection of a mixture's experts, as [experts, out, in]."""

    def __init__(self, weight: Tensor, quantize: torch.dtype | None) -> None:
        super().__init__()
        self.weight, self.quantize = nn.Parameter(weight), quantize

    def forward(self, rows: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
        rows = rows if self.quantize is None else _rounded_tokens(rows, self.quantize)
        return dense_product(rows, self.weight, ends, bias)
