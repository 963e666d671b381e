"""What a layer gives to code that reads its `.weight`, unless that is simply its parameter."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from spmul._core.errors import ArgumentError, PatternError
from spmul.torch import _tracing
from spmul.torch._linked import LinkedTensor, WeightCopy
from spmul.torch._state_parts import parts_left_behind

_NO_MERGE = (
    "; an adapter's update is dense, so it cannot go into a 2:4 weight. Keep the adapter, merge it into a dense model, "
    "or call the layer's merge_lora, which drops what lies outside the mask"
)


@dataclass(eq=False)
class _Memory:
    """What views of a weight share. As in nn.Linear, they keep the old values when the layer is given new data."""

    old: Tensor | None = None


_memories: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()  # By the layer's id.


def unlink(layer: Any, write: Callable[[], object] = lambda: None) -> None:
    """Views and state dicts keep the present weight from now on, unless `write` raises."""
    old = layer.to_dense() if id(layer) in _memories else None
    with parts_left_behind(layer):
        write()
    if (memory := _memories.pop(id(layer), None)) is not None:
        memory.old = old


class WeightLink(NamedTuple):
    layer: Any
    dtype: torch.dtype  # The layer may be cast or moved while a view lives.
    device: torch.device
    memory: _Memory | None = None  # `.weight` itself has none, since it follows the layer.

    def is_live(self) -> bool:
        return self.memory is None or self.memory.old is None

    def read(self) -> Tensor:
        old = None if self.memory is None else self.memory.old
        dense: Tensor = self.layer.to_dense() if old is None else old
        return dense.to(self.device, self.dtype)

    def write(self, whole: Tensor, operator: str) -> None:
        if self.memory is not None and self.memory.old is not None:
            self.memory.old = whole
            return
        try:
            if whole.is_meta or not torch.equal(whole, self.read()):  # Quantizing the same values might change them.
                self.layer._write(whole)
        except PatternError as error:
            advice = "" if self.layer._is_transposed_for_adapter is None else _NO_MERGE
            raise PatternError(f"{error}{advice}", error.row, error.column) from None


class WeightView(LinkedTensor):
    """The dense weight, with no memory. Its shape, type and device cost nothing to read."""

    HAS_MEMORY = False
    _link: WeightLink

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype, device: torch.device, *, transposed: bool) -> Tensor:
        like = torch.empty(layer._storage.shape, dtype=dtype, device="meta")
        return cls(WeightLink(layer, dtype, device), like.mT if transposed else like, device)

    def _link_of_views(self) -> WeightLink:
        link = self._link
        return link if link.memory else link._replace(memory=_memories.setdefault(id(link.layer), _Memory()))

    def _set_data(self, data: Tensor) -> None:
        link = self._link
        if isinstance(data, WeightView) and data._link.layer is link.layer and data._link.is_live():
            self.copy_(data)
        elif link.memory is None:
            unlink(link.layer, lambda: self.copy_(data))
        else:  # New data for a view is no change to the layer.
            self._link = link._replace(memory=_Memory(link.read().clone()))
            self.copy_(data)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False), **(kwargs or {}))
            if isinstance(weight := named["weight"], cls) and not isinstance(named["input"], cls):
                layer = weight._link.layer
                whole = layer._storage.shape, (layer.in_features, 1), layer._storage.dtype
                if (weight.shape, weight.stride(), weight.dtype) == whole and weight._link.is_live():
                    return layer._linear(named["input"], named.get("bias"))
        return super().__torch_function__(func, types, args, kwargs)


class AdaptedWeight(Tensor):
    """A trainable layer's parameter under an adapter. PEFT merges through `.data`, which the mask would cut short."""

    _parameter: Tensor
    _data: Tensor

    def __new__(cls, parameter: Tensor, data: Tensor) -> "AdaptedWeight":
        self: AdaptedWeight = Tensor._make_subclass(cls, parameter)
        self._parameter, self._data = parameter, data
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_data = getattr(func, "__self__", None) is Tensor.data
        args, kwargs = tree_map_only(cls, lambda each: each._data if is_data else each._parameter, (args, kwargs or {}))
        return func(*args, **kwargs)


def get(layer: Any) -> Tensor:
    parameter: Tensor | None = layer._parameters.get("weight")
    for_adapter = layer._is_transposed_for_adapter
    transposed = layer._is_transposed if for_adapter is None else for_adapter
    if parameter is None:
        if _tracing.is_recording() or _tracing.is_transformed():
            dense: Tensor = layer.to_dense().mT if transposed else layer.to_dense()
            takes_subclass = torch.compiler.is_dynamo_compiling() or not _tracing.is_recording()
            return dense.as_subclass(WeightCopy) if takes_subclass else dense
        return WeightView.of(layer, layer._storage.dtype, layer._packed.device, transposed=transposed)
    shown = parameter if transposed == layer._is_transposed else parameter.mT
    if for_adapter is None or type(parameter) is not nn.Parameter or _tracing.is_tracing():
        return shown
    return AdaptedWeight(shown, WeightView.of(layer, shown.dtype, shown.device, transposed=transposed))


def require_own(layer: Any, value: Tensor) -> None:
    """`layer.weight *= 2` assigns a layer its own weight, and so does PEFT when it takes an adapter off."""
    is_own = isinstance(value, WeightView) and value._link.layer is layer
    if not is_own or (value.shape, value.stride()) != (layer.weight.shape, layer.weight.stride()):
        raise ArgumentError("a packed layer cannot swap in another weight; use load_state_dict or weight.copy_")
