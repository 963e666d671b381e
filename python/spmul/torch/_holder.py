"""How a layer holds its 2:4 weight, and how that is written, read, moved and cast."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

import spmul
from spmul._core.errors import ArgumentError, DTypeError
from spmul._structured.formats.quantized import PLAIN, Quantization
from spmul.torch import _low_bits, _ops, _tracing
from spmul.torch._options import check_compatible, float_type

Holder = TypeVar("Holder", bound="WeightHolder")


def _moved(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies what `Module.to` and its relatives do to a tensor, all but a change of type."""
    moved = convert(tensor.view(torch.uint8))
    return moved.view(tensor.dtype) if moved.dtype == torch.uint8 else tensor.to(moved.device)


class WeightHolder(nn.Module):
    """A frozen weight is the buffer `_packed`. A trainable one is the parameter `weight`, with the buffer `mask`."""

    in_features: int
    out_features: int
    trainable: bool
    quantized: torch.dtype | None
    """The weight's 8-bit type, if it has one."""
    bias: nn.Parameter | None
    weight_scale: Tensor | None
    mask: Tensor
    _packed: Tensor
    _levels: Quantization = PLAIN
    _scale_type: torch.dtype | None = None  # The weight's type, if it has levels.

    def _start(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        bias: Tensor | None,
        *,
        trainable: bool = False,
        quantize: torch.dtype | None = None,
        levels: Quantization = PLAIN,
    ) -> None:
        """Sets up everything but the weight."""
        check_compatible(trainable, quantize, levels)
        super().__init__()
        self.out_features, self.in_features = shape
        self.trainable, self.quantized = trainable, quantize
        self._dtype = dtype
        self._levels, self._scale_type = levels, _low_bits.scale_type(dtype) if levels.bits else None
        self._is_transposed = False  # Whether `.weight` is [in, out], as it was in the Conv1D that this replaces.
        self._is_tiled = False  # Whether the weight's transpose is 2:4 too.
        if bias is not None and bias.shape != (self.out_features,):
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}; expected ({self.out_features},)")
        self.register_parameter(
            "bias", None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        )
        self.register_buffer("weight_scale", None)

    def _checked_scale(self, scale: Tensor | None, values: Tensor | spmul.Sparse24) -> Tensor | None:
        if (scale is None) != (self.quantized is None):
            needs = "takes no" if self.quantized is None else "needs a"
            raise ArgumentError(f"a weight of type {values.dtype} {needs} weight_scale")
        if scale is None:
            return None
        if scale.numel() != 1 and scale.shape not in ((self.out_features,), (self.out_features, 1)):
            raise ArgumentError(
                f"weight_scale has shape {tuple(scale.shape)}; expected ({self.out_features}, 1) or a single value"
            )
        return scale.detach().to(values.device, torch.float32).reshape(-1, 1).expand(self.out_features, 1).clone()

    def _pack(self, weight: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Checks the pattern. An 8-bit weight comes with its scale; any other is converted to this layer's type."""
        if self.quantized is None:
            return _ops.checked_pack(weight.to(self._weight_type()), self._levels), None
        if scale is None:
            _ops.require_pruned(weight)  # Rounding might hide a small third value.
            weight, scale = _ops.quantize_rows(weight, self.quantized)
        return _ops.checked_pack(weight), scale

    def _adopt(self, weight: Tensor, scale: Tensor | None = None) -> None:
        """Makes new tensors for an [out, in] weight."""
        if self.trainable:
            _ops.require_pruned(weight)
            own = self._oriented(weight).clone(memory_format=torch.contiguous_format)
            self._parameters["weight"] = nn.Parameter(own)
            self.register_buffer("mask", own != 0)
        else:
            packed, self.weight_scale = self._pack(weight, scale)
            self.register_buffer("_packed", packed, persistent=False)
        self._is_tiled = _ops.is_tiled(weight)

    def _store(self, weight: Tensor, scale: Tensor | None = None) -> None:
        """Writes a frozen layer's weight in place, so that captured CUDA graphs see it."""
        packed, scale = self._pack(weight, scale)
        self._packed.copy_(packed)
        if self.weight_scale is not None and scale is not None:
            self.weight_scale.copy_(scale)
        self._is_tiled = _ops.is_tiled(weight)

    def _take_levels(self, weight: spmul.Sparse24, *, assign: bool) -> None:
        """As `_adopt` or `_store`, for a weight that is quantized already."""
        if weight._quantization != self._levels:
            raise DTypeError(f"it has {weight._quantization}, but the layer was made with {self._levels}")
        if weight._is_transposed:
            raise ArgumentError("the weight is a transposed view, so its scales do not run along the layer's inputs")
        if weight.shape != (self.out_features, self.in_features):
            raise ArgumentError(f"it is {weight.shape}; expected ({self.out_features}, {self.in_features})")
        if assign:
            self._scale_type = _low_bits.scale_type(self._dtype, weight.dtype)
        weight = _low_bits.converted(weight, self._weight_type())
        if assign:
            self.register_buffer("_packed", weight._buffer.clone(), persistent=False)
        else:
            self._packed.copy_(weight._buffer)
        self._is_tiled = _ops.is_tiled(weight.to_dense())

    def _weight_type(self) -> torch.dtype:
        return self.quantized or self._scale_type or self._dtype

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.T if self._is_transposed else weight

    def _parameter(self) -> Tensor:
        return self._parameters["weight"]  # type: ignore[return-value]

    def _masked(self) -> Tensor:
        # Masking here, and not the gradient, also holds under optimisers that move entries whose gradient is zero.
        return self._oriented(torch.where(self.mask, self._parameter(), 0))

    def _clear_pruned(self) -> None:
        """Undoes such moves for code that reads the parameter itself. A sharded parameter is left to its wrapper."""
        weight = self._parameters.get("weight")
        if type(weight) is nn.Parameter and weight.shape == self.mask.shape and not _tracing.is_tracing():
            with torch.inference_mode(weight.is_inference()):
                weight.data.masked_fill_(~self.mask, 0)

    def _stored(self) -> Tensor:
        """The dense [out, in] weight, still in 8 bits if the layer is quantized."""
        if self.trainable:
            return self._masked().detach()
        return _ops.expand(self._packed, self.out_features, self.in_features, self._weight_type(), *self._levels)

    def _device(self) -> torch.device:
        return (self.mask if self.trainable else self._packed).device

    def _as_sparse24(self) -> spmul.Sparse24:
        if self.trainable:
            return spmul.compress(self._stored())
        shape = (self.out_features, self.in_features)
        return spmul.Sparse24._wrap(self._packed, shape, self._weight_type(), quantization=self._levels)

    def to_dense(self) -> Tensor:
        """A dense [out, in] copy of the weight, in the layer's floating-point type."""
        return _ops.dequantize(self._stored(), self.weight_scale, self._dtype).contiguous()

    @property
    def bits(self) -> int | None:
        return self._levels.bits or None

    @property
    def group_size(self) -> int | None:
        return self._levels.group_size or None

    def _apply(self: Holder, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Holder:
        held = self._parameter() if self.trainable else self._packed
        dtype = float_type(fn(held.new_empty(0, dtype=held.dtype if self.trainable else self._dtype)).dtype)
        own: dict[str, Tensor] = {}
        scale_type = _low_bits.scale_type(dtype, self._scale_type) if self.bits else None
        if scale_type is not None:
            own["_packed"] = _moved(
                held if held.is_meta else _low_bits.converted(self._as_sparse24(), scale_type)._buffer, fn
            )
        elif not self.trainable:
            # Packing before the move keeps the dense temporary where the weight already fitted.
            needs_cast = self.quantized is None and dtype != self._dtype
            own["_packed"] = _moved(_ops.pack(self._stored().to(dtype)) if needs_cast else held, fn)
        if self.weight_scale is not None:
            own["weight_scale"] = _moved(self.weight_scale, fn)
        self._buffers.update(dict.fromkeys(own))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(own)
            self._dtype, self._scale_type = dtype, scale_type
        return self
