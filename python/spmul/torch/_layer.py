"""The layer: how one is made, and what it computes."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

import spmul
from spmul._core.arrays import Array
from spmul._core.errors import ArgumentError, DTypeError
from spmul._structured.formats.quantized import PLAIN, Quantization
from spmul.torch import _low_bits, _ops, _sources, _tracing
from spmul.torch._options import QUANTIZED_TYPES, as_tensor, eight_bit_type, float_type, prune_method, quantization_of
from spmul.torch._state import SavedWeight
from spmul.torch._weight_view import WeightView


class SparseLinear(SavedWeight):
    """`nn.Linear` with a 2:4 weight.

    A frozen layer holds the packed weight alone. A trainable one holds a dense `weight` parameter and a fixed `mask`,
    and packs them at each call. A quantized one holds 8-bit values with a `weight_scale` for each output, and converts
    each token of its input to that type. One with `bits` holds what `spmul.quantize` makes, and keeps its input in
    16 bits.

    The constructor initialises as `nn.Linear` does, and prunes. `from_dense` converts an existing layer.
    """

    __module__ = "spmul.torch"  # What pickles record must last.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = False,
        quantize: torch.dtype | None = None,
        bits: int | None = None,
        group_size: int | None = 128,
    ) -> None:
        quantize, levels = eight_bit_type(quantize), quantization_of(bits, group_size)
        dense = nn.Linear(in_features, out_features, bias, device, float_type(dtype or torch.get_default_dtype()))
        weight = _sources.pruned(dense.weight.detach(), "strip")
        self._start(weight.shape, weight.dtype, dense.bias, trainable=trainable, quantize=quantize, levels=levels)
        self._adopt(weight)

    @classmethod
    def from_dense(
        cls,
        linear: nn.Module,
        *,
        prune: str | bool | None = None,
        trainable: bool = False,
        quantize: torch.dtype | None = None,
        bits: int | None = None,
        group_size: int | None = 128,
    ) -> "SparseLinear":
        """Converts an `nn.Linear`, a Hugging Face `Conv1D` or another `SparseLinear`, and shares no memory with it.

        The options are those of `sparsify`. Without `prune`, a weight that is not 2:4 raises `PatternError`.
        """
        if not isinstance(linear, SparseLinear) and not _sources.is_dense_layer(linear):
            raise ArgumentError(f"linear is a {type(linear).__name__}; expected nn.Linear, Conv1D or SparseLinear")
        weight = _sources.weight_of(linear)
        float_type(weight.dtype)
        weight = _sources.pruned(weight, prune_method(prune))
        quantize, levels = eight_bit_type(quantize), quantization_of(bits, group_size)
        return cls._like(linear, weight, trainable=trainable, quantize=quantize, levels=levels)

    @classmethod
    def from_packed(
        cls,
        weight: spmul.Sparse24,
        bias: Array | None = None,
        *,
        weight_scale: Array | float | None = None,
        dtype: torch.dtype | None = None,
    ) -> "SparseLinear":
        """Makes a frozen layer from a compressed [out, in] weight, such as `spmul.load` gives.

        An 8-bit weight needs `weight_scale`, with one value for each output or one for all. `dtype` is the layer's
        floating-point type: by default the weight's, or else the bias's, or else bfloat16.
        """
        if not isinstance(weight, spmul.Sparse24) or len(weight.shape) != 2:
            raise ArgumentError(f"weight is {weight!r}; expected a Sparse24 of shape [out, in]")
        weight = weight.to(weight.device, framework="torch")
        bias = None if bias is None else as_tensor(bias, "bias")
        if weight_scale is not None:
            is_number = isinstance(weight_scale, Real)
            weight_scale = torch.tensor(float(weight_scale)) if is_number else as_tensor(weight_scale, "weight_scale")
        layer = cls.__new__(cls)
        if weight.bits:
            layer._start(weight.shape, float_type(dtype or weight.dtype), bias, levels=weight._quantization)
            layer._checked_scale(weight_scale, weight)
            layer._take_levels(weight, assign=True)
            return layer
        values = weight.to_dense()
        quantize = values.dtype if values.dtype in QUANTIZED_TYPES else None
        natural = values.dtype if quantize is None else torch.bfloat16 if bias is None else bias.dtype
        layer._start(values.shape, float_type(dtype or natural), bias, quantize=quantize)
        layer._adopt(values, layer._checked_scale(weight_scale, values))
        return layer

    @classmethod
    def _like(
        cls, layer: Any, weight: Tensor, *, trainable: bool, quantize: torch.dtype | None, levels: Quantization = PLAIN
    ) -> "SparseLinear":
        """A layer to stand where `layer` stood, with this [out, in] weight."""
        new = cls.__new__(cls)
        new._start(weight.shape, weight.dtype, layer.bias, trainable=trainable, quantize=quantize, levels=levels)
        new._is_transposed = _sources.is_transposed(layer)
        new._adopt(weight)
        return new.train(layer.training)

    def _slice(self, rows: slice, cols: slice, *, with_bias: bool) -> "SparseLinear":
        """A layer for part of this one's weight. `cols` must start on a group boundary."""
        bias = None if self.bias is None or not with_bias else self.bias[rows].requires_grad_(self.bias.requires_grad)
        if self.bits:
            weight = _low_bits.sliced(self._as_sparse24(), rows, cols)
            return SparseLinear.from_packed(weight, bias, dtype=self._dtype).train(self.training)
        values = self._stored()[rows, cols]
        part = SparseLinear.__new__(SparseLinear)
        part._start(values.shape, self._dtype, bias, trainable=self.trainable, quantize=self.quantized)
        part._adopt(values, None if self.weight_scale is None else self.weight_scale[rows].clone())
        return part.train(self.training)

    @property
    def weight(self) -> Tensor:
        """A trainable layer's parameter. A frozen layer gives a stand-in that holds no memory."""
        if self.trainable:
            return self._parameter()
        if _tracing.is_tracing() or _tracing.is_transformed():
            return self._oriented(self.to_dense())
        shape = (self.out_features, self.in_features)
        return self._oriented(WeightView(self, shape, dtype=self._dtype, device=self._packed.device))

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ costs as much as the rest of this path, so the dictionaries are read directly.
        bias = self._parameters["bias"]
        if not self.trainable and _tracing.is_plain_call(input, bias):
            buffers: dict[str, Any] = self._buffers
            return _ops.multiply(
                input,
                buffers["_packed"],
                self.out_features,
                self.in_features,
                self._weight_type(),
                bias,
                buffers["weight_scale"],
                *self._levels,
            )
        return self._multiply(input, bias)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(x, Tensor):
            raise DTypeError(f"input is a {type(x).__name__}; expected a tensor")
        if x.is_nested:  # nn.TransformerEncoder makes these from padded batches.
            parts = [self._multiply(part, bias) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=x.layout)
        if _tracing.is_transformed():
            return nn.functional.linear(x, self._masked() if self.trainable else self.to_dense(), bias)
        autocast = _tracing.autocast_type(x)
        if autocast is not None:
            x = x.to(autocast)
        if self.trainable:
            weight = self._masked()
            return _ops.pruned_linear(x, weight if autocast is None else weight.to(autocast), bias, self._is_tiled)
        packed, dtype = self._packed, self._weight_type()
        if self.quantized is None and not self.bits and autocast not in (None, dtype):
            packed, dtype = _ops.pack(self._stored().to(x.dtype)), x.dtype
        return _ops.linear(
            x,
            packed,
            self.out_features,
            self.in_features,
            dtype,
            bias,
            self.weight_scale,
            self._is_tiled,
            *self._levels,
        )

    @torch.no_grad()
    def merge_lora(self, a: Tensor, b: Tensor, *, scale: float = 1.0) -> None:
        """Adds `scale * b @ a` to the kept weights, and drops the rest of it. `a` is [rank, in], `b` is [out, rank]."""
        a, b = as_tensor(a, "a"), as_tensor(b, "b")
        if a.dim() != 2 or a.shape[1] != self.in_features or b.shape != (self.out_features, a.shape[0]):
            raise ArgumentError(
                f"a is {tuple(a.shape)} and b is {tuple(b.shape)}; "
                f"expected (rank, {self.in_features}) and ({self.out_features}, rank)"
            )
        weight = self.to_dense()
        kept = self._oriented(self.mask) if self.trainable else weight != 0
        a, b = (factor.to(weight.device, torch.float32) for factor in (a, b))
        with torch.autocast(weight.device.type, enabled=False):
            merged = torch.where(kept, torch.addmm(weight.float(), b, a, alpha=scale), 0)
        if self.trainable:
            self.weight.copy_(self._oriented(merged))
        else:
            self._store(merged)

    def train(self, mode: bool = True) -> "SparseLinear":
        if self.training and not mode:
            self._clear_pruned()
        return super().train(mode)

    def extra_repr(self) -> str:
        text = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        if self.bits:
            return f"{text}, {self._levels}"
        return text + (", trainable=True" if self.trainable else f", quantize={self.quantized}" * bool(self.quantized))
