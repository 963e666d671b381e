"""The layer. Its storage computes, and the layer keeps the tensors where PyTorch looks for them."""

import copy
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from spmul import Sparse24, is_pruned
from spmul._core.activation import Activation, as_activation
from spmul._core.arrays import Array
from spmul._core.errors import ArgumentError, DTypeError
from spmul._core.tracing import is_observed
from spmul._structured.epilogue import finish
from spmul.torch import _fusion, _ops, _pickles, _sources, _state, _tracing, _weight_view
from spmul.torch._linked import PackedBytes, admit_subclasses
from spmul.torch._options import Options, as_tensor, float_type, prune_method
from spmul.torch._state_parts import PartAttribute, refresh_parts
from spmul.torch._storage import Held, Storage, Stored, storage_for


def _moved(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies what `Module.to` and its relatives do to a tensor, all but a change of type."""
    moved = convert(tensor.view(torch.uint8))
    return moved.view(tensor.dtype) if moved.dtype == torch.uint8 else tensor.to(moved.device)


class SparseLinear(nn.Linear):
    """`nn.Linear` with a 2:4 weight.

    A frozen layer holds the packed weight alone. A trainable one holds a dense `weight` parameter and a `mask`, and
    packs them at each call. A quantized one holds 8-bit values with a `weight_scale` for each output, and converts each
    token of its input to that type. One with `bits` holds what `spmul.quantize` makes, and keeps its input in 16 bits.

    The constructor initialises as `nn.Linear` does, and prunes. `from_dense` converts an existing layer.
    """

    __module__ = "spmul.torch"  # What pickles record must last.
    _AXES: tuple[str, ...] = ("out", "in")  # of the weight

    in_features: int
    out_features: int
    bias: Any
    weight_scale: Tensor | None
    mask: Tensor
    _packed: Tensor
    _storage: Storage
    _is_transposed: bool  # Whether `.weight` is [in, out], as it was in the Conv1D that this replaces.
    _is_transposed_for_adapter: bool | None = None  # The same, while one of PEFT's adapters wraps the layer.
    compressed, levels, scales, bitmask, shape, quantization = (PartAttribute() for _ in range(6))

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
        options = Options.checked(trainable, quantize, bits, group_size)
        dense = nn.Linear(in_features, out_features, bias, device, float_type(dtype or torch.get_default_dtype()))
        storage = storage_for(options, dense.weight.shape, dense.weight.dtype)
        self._start(storage, storage.from_dense(_sources.pruned(dense.weight.detach(), "strip")), dense.bias)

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
        options, weight = Options.checked(trainable, quantize, bits, group_size), _sources.weight_of(linear)
        float_type(weight.dtype)
        return cls._like(linear, _sources.pruned(weight, prune_method(prune)), options)

    @classmethod
    def from_packed(
        cls,
        weight: Sparse24,
        bias: Array | None = None,
        *,
        weight_scale: Array | float | None = None,
        dtype: torch.dtype | None = None,
    ) -> "SparseLinear":
        """Makes a frozen layer from a compressed [out, in] weight, such as `spmul.load` gives.

        An 8-bit weight needs `weight_scale`, with one value for each output or one for all. `dtype` is the layer's
        floating-point type: by default the weight's, or else the bias's, or else bfloat16.
        """
        if not isinstance(weight, Sparse24) or len(weight.shape) != len(cls._AXES):
            raise ArgumentError(f"weight is {weight!r}; expected a Sparse24 of shape [{', '.join(cls._AXES)}]")
        weight = weight.to(weight.device, framework="torch")
        bias = None if bias is None else as_tensor(bias, "bias")
        if weight_scale is not None:
            is_number = isinstance(weight_scale, Real)
            weight_scale = torch.tensor(float(weight_scale)) if is_number else as_tensor(weight_scale, "weight_scale")
        options = Options.of(weight)
        natural = weight.dtype if options.quantize is None else torch.bfloat16 if bias is None else bias.dtype
        storage = storage_for(options, weight.shape, dtype or natural, weight.dtype)
        return cls.__new__(cls)._start(storage, storage.load(Stored(weight, weight_scale)), bias)

    @classmethod
    def _like(cls, layer: Any, weight: Tensor, options: Options) -> "SparseLinear":
        """A layer to stand where `layer` stood, with this [out, in] weight."""
        storage = storage_for(options, weight.shape, weight.dtype)
        new = cls.__new__(cls)._start(storage, storage.from_dense(weight), layer.bias, _sources.is_transposed(layer))
        return new._trained_as(layer)

    def _trained_as(self, other: nn.Module) -> "SparseLinear":
        if self.trainable and (weight := other._parameters.get("weight")) is not None:
            self.weight.requires_grad_(weight.requires_grad)
        return self.train(other.training)

    def _start(self, storage: Storage, held: Held, bias: Tensor | None, transposed: bool = False) -> "SparseLinear":
        if len(storage.shape) != len(self._AXES):
            raise ArgumentError(f"the weight is {list(storage.shape)}; expected [{', '.join(self._AXES)}]")
        nn.Module.__init__(self)
        self.out_features, self.in_features = storage.shape[-2:]
        self._storage, self._is_transposed = storage, transposed
        if bias is not None and bias.shape != (self.out_features,):
            raise ArgumentError(f"bias has shape {tuple(bias.shape)}; expected ({self.out_features},)")
        self.register_parameter(
            "bias", None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        )
        self._adopt(held)
        self._buffers.setdefault("weight_scale", None)  # It comes second, so a refused copy of the buffers leaves it.
        return self

    def _adopt(self, held: Held) -> None:
        """Replaces the weight's tensors."""
        if self.trainable:
            weight, mask = (
                self._oriented(held[name]).clone(memory_format=torch.contiguous_format) for name in ("weight", "mask")
            )
            self._parameters["weight"] = nn.Parameter(weight)
            self.register_buffer("mask", mask)
        else:
            self._buffers.update({**held, "_packed": held["_packed"].as_subclass(PackedBytes)})
            self._non_persistent_buffers_set.add("_packed")

    @torch.no_grad()
    def _overwrite(self, held: Held) -> None:
        """Writes in place, so that optimisers and captured CUDA graphs see it."""
        for name, tensor in held.items():
            Tensor.copy_(self._held()[name], tensor)  # The method of PackedBytes would refuse.
        refresh_parts(self)

    def _write(self, weight: Tensor) -> None:
        self._overwrite(self._storage.rewritten(self._held(), weight))

    def _held(self) -> Held:
        if not self._storage.trainable:
            if torch.compiler.is_compiling():
                admit_subclasses()
                _fusion.install()
            elif is_observed() and type(packed := self._buffers["_packed"]) is PackedBytes:
                return {**self._buffers, "_packed": packed.as_subclass(Tensor)}  # Tracers take no subclass.
            return self._buffers
        if "weight" not in self._parameters:
            raise ArgumentError("a SparseLinear's weight cannot be parametrized or removed; its mask says what is kept")
        return {"weight": self._oriented(self._parameters["weight"]), "mask": self._oriented(self.mask)}

    def _anchor(self) -> Tensor:
        """A tensor that is where the weight is."""
        return self.mask if self.trainable else self._packed

    def _oriented(self, weight: Any) -> Tensor:
        return weight.mT if self._is_transposed else weight  # type: ignore[no-any-return]

    def _as_sparse24(self) -> Sparse24:
        return self._storage.to_sparse24(self._held())

    @property
    def trainable(self) -> bool:
        return self._storage.trainable

    @property
    def quantized(self) -> torch.dtype | None:
        """The weight's 8-bit type, if it has one."""
        return self._storage.options.quantize

    @property
    def bits(self) -> int | None:
        return self._storage.options.format.bits or None

    @property
    def group_size(self) -> int | None:
        return self._storage.options.format.group_size or None

    @property
    def weight(self) -> Tensor:
        """A trainable layer's parameter. A frozen layer gives a stand-in that holds no memory."""
        return _weight_view.get(self)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        _weight_view.require_own(self, value)

    def forward(
        self,
        input: Tensor,
        *,
        activation: str | Activation | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The options are those of `spmul.linear`. With no gradient wanted, a frozen layer's kernel applies them."""
        # Module.__getattr__ costs as much as the rest of a plain call, so the dictionary is read directly.
        # DataParallel and torch.nn.utils.prune keep the bias elsewhere.
        parameters = self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if activation is None and not gated and residual is None:
            return self._linear(input, bias)
        if self._is_transposed_for_adapter is not None:
            raise ArgumentError(
                "an adapter wraps this layer, and would add its update after the activation or the gate; "
                "apply activation, gated and residual to the adapter's result"
            )
        if residual is not None and not isinstance(residual, Tensor):
            raise DTypeError(f"residual is a {type(residual).__name__}; expected a tensor")
        if not self.trainable and _tracing.is_plain_call(input, bias) and _tracing.is_plain_operand(residual):
            return self._multiply(input, bias, activation, gated, residual)
        # Apart, the backward pass need not compute the sums again, and the compiler fuses what it can.
        chosen = None if activation is None else as_activation(activation)
        return finish(self._linear(input, bias), chosen, gated, residual)

    def _multiply(self, x: Tensor, bias: Tensor | None, *epilogue: Any) -> Tensor:
        storage = self._storage
        held: Held = self._buffers
        (rows, cols), packed, scale = storage.shape, held["_packed"], held["weight_scale"]
        return _ops.multiply(
            x, packed, rows, cols, storage.values, bias, scale, storage.bits, storage.group_size, *epilogue
        )

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        storage = self._storage
        if not storage.trainable and _tracing.is_plain_call(x, bias):
            return self._multiply(x, bias)
        if not isinstance(x, Tensor):
            raise DTypeError(f"input is a {type(x).__name__}; expected a tensor")
        if x.is_nested:  # nn.TransformerEncoder makes these from padded batches.
            return torch.nested.as_nested_tensor([self._linear(part, bias) for part in x.unbind()], layout=x.layout)
        autocast = _tracing.autocast_type(x)
        return storage.linear(self._held(), x if autocast is None else x.to(autocast), bias, autocast is not None)

    def to_dense(self) -> Tensor:
        """A dense [out, in] copy of the weight, in the layer's floating-point type."""
        return self._storage.to_dense(self._held())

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
        a, b = (factor.to(weight.device, torch.float32) for factor in (a, b))
        with torch.autocast(weight.device.type, enabled=False):
            merged = torch.add(weight.float(), b @ a, alpha=scale)
        self._write(torch.where(self._held().get("mask", weight != 0), merged, 0))

    def reset_parameters(self) -> None:
        storage = self._storage
        rows = math.prod(storage.shape[:-1])
        fresh = nn.Linear(self.in_features, rows, self.bias is not None, self._anchor().device, storage.dtype)
        self._overwrite(storage.from_dense(_sources.pruned(fresh.weight.detach().view(storage.shape), "strip")))
        if self.bias is not None:
            self.bias.data.copy_(fresh.bias.detach())

    def train(self, mode: bool = True) -> "SparseLinear":
        if self.training and not mode:
            self._clear_pruned()
        return super().train(mode)

    def _clear_pruned(self) -> None:
        """Some optimisers move the weights outside the mask. A sharded parameter is left to its wrapper.

        A weight that is still 2:4 is left too: it may be another layer's, whose mask is about to follow.
        """
        weight = self._parameters.get("weight")
        if type(weight) is not nn.Parameter or weight.shape != self.mask.shape or _tracing.is_tracing():
            return
        if not weight.is_meta and not is_pruned(self._oriented(weight.detach())):
            with torch.inference_mode(weight.is_inference()):
                weight.data.masked_fill_(~self.mask, 0)

    def extra_repr(self) -> str:
        return super().extra_repr() + str(self._storage.options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SparseLinear":
        old, anchor = self._storage, self._anchor()
        probe = fn(anchor.new_empty(0, dtype=old.dtype))
        storage = storage_for(old.options, old.shape, probe.dtype, old.values)
        if (probe.dtype, probe.device) != (old.dtype, anchor.device):
            _weight_view.unlink(self)
        own: Held = {
            name: self._buffers[name] for name in ("_packed", "weight_scale") if self._buffers.get(name) is not None
        }
        if own and storage.values != old.values:  # Packing before the move keeps the dense temporary where it fits.
            own = storage.load(Stored(self.to_dense() if anchor.is_meta else self._as_sparse24()))
        own = {name: _moved(tensor, fn) for name, tensor in own.items()}
        self._buffers.update(dict.fromkeys(own))
        try:
            super()._apply(fn, recurse)
        finally:
            self._storage = storage
            if own:
                self._adopt(own)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._clear_pruned()
        _state.save(self, destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        _state.load(self, state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return _pickles.to_pickle(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_pickles.from_pickle(state))

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseLinear":
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(super().__getstate__(), memo))
        return twin
