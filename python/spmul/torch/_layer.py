"""The layer."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import spmul
from spmul._errors import ArgumentError, DTypeError, Error
from spmul._levels import PLAIN, Quantization
from spmul.torch import _low_bits, _ops, _sources, _state
from spmul.torch._weight_view import WeightView

QUANTIZED_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def quantization_of(bits: int | None, group_size: int | None) -> Quantization:
    return PLAIN if bits is None else Quantization.checked(bits, group_size)


def check_options(trainable: bool, quantize: torch.dtype | None, levels: Quantization) -> None:
    if quantize is not None and levels.bits:
        raise ArgumentError(f"quantize is {quantize} and bits is {levels.bits}; expected at most one of them")
    if quantize is not None and quantize not in QUANTIZED_TYPES:
        raise DTypeError(f"quantize is {quantize!r}; expected None or one of {', '.join(map(str, QUANTIZED_TYPES))}")
    if trainable and (quantize is not None or levels.bits):
        raise ArgumentError("a layer cannot be both trainable and quantized; train it first, and then quantize it")


def _check_float(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _sources.FLOAT_TYPES:
        raise DTypeError(f"a SparseLinear cannot have type {dtype}; expected float16, bfloat16 or float32")
    return dtype


def _moved(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies what `Module.to` and its relatives do to a tensor, all but a change of type."""
    moved = convert(tensor.view(torch.uint8))
    return moved.view(tensor.dtype) if moved.dtype == torch.uint8 else tensor.to(moved.device)


class SparseLinear(nn.Module):
    """`nn.Linear` with a 2:4 weight.

    A frozen layer holds the packed weight alone. A trainable one holds a dense `weight` parameter and a fixed `mask`,
    and packs them at each call. A quantized one holds 8-bit values with a `weight_scale` for each output, and converts
    each token of its input to that type. One with `bits` holds what `spmul.quantize` makes, and keeps its input in
    16 bits.

    The constructor initialises as `nn.Linear` does, and prunes. `from_dense` converts an existing layer.
    """

    __module__ = "spmul.torch"  # What pickles record must last.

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
        levels = quantization_of(bits, group_size)
        dense = nn.Linear(in_features, out_features, bias, device, _check_float(dtype or torch.get_default_dtype()))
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
        _check_float(weight.dtype)
        weight = _sources.pruned(weight, _sources.prune_method(prune))
        return cls._like(
            linear, weight, trainable=trainable, quantize=quantize, levels=quantization_of(bits, group_size)
        )

    @classmethod
    def from_packed(
        cls,
        weight: spmul.Sparse24,
        bias: Tensor | None = None,
        *,
        weight_scale: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> "SparseLinear":
        """Makes a frozen layer from a compressed [out, in] weight, such as `spmul.load` gives.

        An 8-bit weight needs `weight_scale`, with one value for each output or one for all. `dtype` is the layer's
        floating-point type: by default the weight's, or else the bias's, or else bfloat16.
        """
        if not isinstance(weight, spmul.Sparse24) or len(weight.shape) != 2:
            raise ArgumentError(f"weight is {weight!r}; expected a Sparse24 of shape [out, in]")
        weight = weight.to(weight.device, framework="torch")
        layer = cls.__new__(cls)
        if weight.bits:
            layer._start(weight.shape, _check_float(dtype or weight.dtype), bias, levels=weight._quantization)
            layer._checked_scale(weight_scale, weight)
            layer._take_levels(weight, assign=True)
            return layer
        values = weight.to_dense()
        quantize = values.dtype if values.dtype in QUANTIZED_TYPES else None
        natural = values.dtype if quantize is None else torch.bfloat16 if bias is None else bias.dtype
        layer._start(values.shape, _check_float(dtype or natural), bias, quantize=quantize)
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
        check_options(trainable, quantize, levels)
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

    def _masked(self) -> Tensor:
        # Masking here, and not the gradient, also holds under optimisers that move entries whose gradient is zero.
        return self._oriented(torch.where(self.mask, self.weight, 0))

    def _clear_pruned(self) -> None:
        """Undoes such moves for code that reads the parameter itself. A sharded parameter is left to its wrapper."""
        weight = self._parameters.get("weight")
        if type(weight) is nn.Parameter and weight.shape == self.mask.shape and not _ops.is_tracing():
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

    @property
    def weight(self) -> Tensor:
        """A trainable layer's parameter. A frozen layer gives a stand-in that holds no memory."""
        if self.trainable:
            return self._parameters["weight"]  # type: ignore[return-value]
        if _ops.is_tracing() or _ops.is_transformed():
            return self._oriented(self.to_dense())
        shape = (self.out_features, self.in_features)
        return self._oriented(WeightView(self, shape, dtype=self._dtype, device=self._packed.device))

    def forward(self, input: Tensor) -> Tensor:
        # Module.__getattr__ costs as much as the rest of this path, so the dictionaries are read directly.
        bias = self._parameters["bias"]
        if not self.trainable and _ops.is_plain_call(input, bias):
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
        if x.is_nested:  # nn.TransformerEncoder makes these from padded batches.
            parts = [self._multiply(part, bias) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=x.layout)
        if _ops.is_transformed():
            return nn.functional.linear(x, self._masked() if self.trainable else self.to_dense(), bias)
        autocast = _ops.autocast_type(x)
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SparseLinear":
        held = self.weight if self.trainable else self._packed
        dtype = _check_float(fn(held.new_empty(0, dtype=held.dtype if self.trainable else self._dtype)).dtype)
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

    def _weight_state(self, prefix: str) -> dict[str, Tensor]:
        if not self.bits:
            return _state.bitmask_form(self._stored(), prefix)
        if self._packed.is_meta:
            shape = (self.out_features, self.in_features)
            return _low_bits.meta_state(shape, self._weight_type(), self._levels, prefix)
        return _low_bits.state_of(self._as_sparse24(), prefix)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._clear_pruned()
        wants_packed = isinstance(destination, _state.PackedState)
        if not self.trainable and not wants_packed:
            destination.update(self._weight_state(prefix))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if wants_packed:
            destination.pop(prefix + "mask", None)
            is_meta = self._device().type == "meta"
            destination[prefix + "weight"] = self._oriented(self._stored()) if is_meta else self._as_sparse24()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes the weight in either form, whichever this layer would save. PyTorch loads the bias and runs hooks."""
        missing: list[str] = []
        unexpected: list[str] = []
        weight_keys = {prefix + name for name in _state.WEIGHT_KEYS}
        given = {key: state_dict[key] for key in weight_keys if key in state_dict}
        rest = {key: value for key, value in state_dict.items() if key not in weight_keys}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected, error_msgs)
        missing_keys.extend(key for key in missing if key not in weight_keys)
        unexpected_keys.extend(unexpected)
        if not given:
            missing_keys.append(prefix + ("weight" if self.trainable else "levels" if self.bits else "compressed"))
            return
        try:
            with torch.no_grad():
                self._load_weight(given, prefix, assign=local_metadata.get("assign_to_params_buffers", False))
        except Error as error:
            error_msgs.append(f"while loading the weight of '{prefix.rstrip('.') or 'the layer'}': {error}")

    def _load_weight(self, state: Mapping[str, Any], prefix: str, *, assign: bool) -> None:
        if (quantized := _low_bits.find_weight(state, prefix)) is not None:
            self._take_levels(quantized.to(quantized.device, framework="torch"), assign=assign)
            return
        weight, kept = _state.read_weight(state, prefix, None if assign else self._device(), self._is_transposed)
        if weight.shape != (self.out_features, self.in_features):
            raise ArgumentError(f"it is {tuple(weight.shape)}; expected ({self.out_features}, {self.in_features})")
        if (weight.dtype if weight.element_size() == 1 else None) != self.quantized:
            raise DTypeError(f"it has type {weight.dtype}, but the layer was made with quantize={self.quantized}")
        scale = self._checked_scale(state.get(prefix + "weight_scale"), weight)
        if self.trainable:
            kept = weight != 0 if kept is None else kept
            _ops.require_pruned(kept.view(torch.int8))
        if assign and self.quantized is None:
            _ops.require_pruned(weight)
            self._dtype = _check_float(weight.dtype)
            self._scale_type = _low_bits.scale_type(weight.dtype) if self.bits else None
        if assign:
            self._adopt(weight, scale)
        elif self.trainable:
            self.weight.copy_(self._oriented(weight))
        else:
            self._store(weight, scale)
        if self.trainable and kept is not None:
            self.mask.copy_(self._oriented(kept))
            self._is_tiled = _ops.is_tiled(kept.view(torch.int8))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the bitmask form, since the packed bytes may change between releases."""
        state: dict[str, Any] = super().__getstate__()
        state["_levels"] = tuple(self._levels)  # Its class is private.
        if not self.trainable and not self._packed.is_meta:
            state["_buffers"] = {**self._buffers, "_packed": self._as_sparse24()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._levels = Quantization(*self._levels)
        if isinstance(weight := state["_buffers"].get("_packed"), spmul.Sparse24):
            self._buffers["_packed"] = weight._buffer

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseLinear":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return twin
