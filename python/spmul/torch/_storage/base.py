"""What a layer asks of its storage."""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from spmul import Sparse24
from spmul._core.errors import ArgumentError, DTypeError
from spmul.torch._options import Options

Held: TypeAlias = dict[str, Any]
"""The tensors that hold a weight, under their names in the layer. A dense one is [out, in]."""


class Stored(NamedTuple):
    """An [out, in] weight as it comes from a state dict, a file or another layer."""

    weight: Tensor | Sparse24
    scale: Tensor | None = None
    mask: Tensor | None = None


@dataclass(eq=False)
class Storage(abc.ABC):
    """It is handed the tensors at each call and keeps none, since PyTorch may swap or overwrite a layer's."""

    options: Options
    shape: tuple[int, ...]  # [out, in], after a stack's number of experts
    dtype: torch.dtype  # of the layer's inputs and outputs
    values: torch.dtype  # of the weight that the kernels read

    def __post_init__(self) -> None:
        # A call reads these copies. Layers share their options, and compiled code would check that they still do, in
        # Python, for each layer at each call.
        self.trainable = self.options.trainable
        self.bits, self.group_size = self.options.format.bits, self.options.format.group_size

    @abc.abstractmethod
    def from_dense(self, weight: Tensor) -> Held:
        """Checks the pattern of a floating-point weight, and rounds it."""

    @abc.abstractmethod
    def to_dense(self, held: Held) -> Tensor: ...

    @abc.abstractmethod
    def to_sparse24(self, held: Held) -> Sparse24: ...

    @abc.abstractmethod
    def sliced(self, held: Held, rows: slice, cols: slice) -> Stored: ...

    @abc.abstractmethod
    def linear(self, held: Held, x: Tensor, bias: Tensor | None, is_autocast: bool) -> Tensor: ...

    @abc.abstractmethod
    def _load(self, stored: Stored) -> Held: ...

    def load(self, stored: Stored) -> Held:
        """A weight that is quantized already must be so in this storage's way, and is never rounded again."""
        weight, options = stored.weight, self.options
        if isinstance(weight, Sparse24) and weight.bits and weight._format != options.format:
            raise DTypeError(f"it has {weight._format}, but the layer was made with {options.format}")
        if weight.shape != self.shape:
            raise ArgumentError(f"it is {tuple(weight.shape)}; expected {self.shape}")
        if (weight.dtype if weight.dtype.itemsize == 1 else None) != options.quantize:
            raise DTypeError(f"it has type {weight.dtype}, but the layer was made with quantize={options.quantize}")
        if (stored.scale is None) != (options.quantize is None):
            needs = "needs a" if options.quantize else "takes no"
            raise ArgumentError(f"a weight of type {weight.dtype} {needs} weight_scale")
        return self._load(stored)

    def rewritten(self, held: Held, weight: Tensor) -> Held:
        """What to copy into `held` when the weight is written to."""
        return self.from_dense(weight)
