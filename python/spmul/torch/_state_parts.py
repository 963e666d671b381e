"""A frozen layer's parts, as its state dict shows them. They are copies, which pass a write on to the layer."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from spmul._core.arrays import library_named, type_of
from spmul._core.errors import ArgumentError
from spmul._structured import formats
from spmul._structured.weight import from_parts
from spmul.torch._linked import LinkedTensor
from spmul.torch._storage import Stored

_OVERWRITES = ("aten::copy_", "aten::_foreach_copy_", "c10d::broadcast_", "c10d::recv_")

# Packing forgets where a kept zero stood. That matters while parts are overwritten one at a time, so a layer that is
# half way has its parts here.
_half_written: weakref.WeakKeyDictionary[Any, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def _packed(layer: Any, parts: Mapping[str, Tensor]) -> Tensor:
    library, (format, shape) = library_named("torch"), formats.check("", parts)
    weight = from_parts(format, parts, shape, library, library.gpu(layer._packed))
    return layer._storage.load(Stored(weight, layer.weight_scale))["_packed"]  # type: ignore[no-any-return]


def parts_of(layer: Any) -> dict[str, Tensor]:
    """New tensors. Those of a layer with no memory have none either."""
    storage, held = layer._storage, layer._anchor()
    if held.is_meta or isinstance(held, FakeTensor):
        described = storage.options.format.describe(storage.shape, type_of(storage.values))
        return {
            part: held.new_empty(shape, dtype=getattr(torch, kind.name)) for part, (kind, shape) in described.items()
        }
    if (parts := _half_written.get(layer)) and torch.equal(_packed(layer, parts), held):
        return {part: tensor.clone() for part, tensor in parts.items()}
    return layer._as_sparse24()._to_parts()  # type: ignore[no-any-return]


@dataclass(eq=False)
class _PartLink:
    """nn.Linear's state dict shares its memory, and torch.distributed.checkpoint loads by writing there."""

    layer: weakref.ref[Any]
    part: str
    tensor: Tensor

    def read(self) -> Tensor:
        return self.tensor

    def write(self, whole: Tensor, operator: str) -> None:
        if (layer := self.layer()) is None:
            return
        if operator not in _OVERWRITES:  # Two layers' values stand for different columns unless their masks agree.
            raise ArgumentError(
                f"a packed layer's '{self.part}' can be overwritten with copy_, but not changed by {operator}; "
                "clone it first, or average trainable layers"
            )
        parts = {**parts_of(layer), self.part: whole.clone()}
        layer._packed.copy_(_packed(layer, parts))
        _half_written.pop(layer, None)
        if not torch.equal(parts_of(layer)["bitmask"], parts["bitmask"].to(layer._packed.device)):
            _half_written[layer] = parts


def linked_parts(layer: Any) -> dict[str, Tensor]:
    parts = parts_of(layer)
    if layer._packed.is_meta or isinstance(layer._packed, FakeTensor):
        return parts
    return {part: LinkedTensor(_PartLink(weakref.ref(layer), part, tensor), tensor) for part, tensor in parts.items()}


class PartAttribute:
    """PyTorch expects an attribute for each key of a state dict, and `functional_call` assigns to it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._part = name

    def __get__(self, layer: Any, owner: type) -> Tensor:
        if layer is None or layer.trainable or self._part not in layer._storage.options.format.PARTS:
            raise AttributeError(self._part)
        return linked_parts(layer)[self._part]

    def __set__(self, layer: Any, value: Tensor) -> None:
        own = getattr(layer, self._part, None)
        if own is None or value.requires_grad or value.dtype != own.dtype or not torch.equal(own, value.to(own.device)):
            raise ArgumentError(
                f"a SparseLinear cannot swap in another '{self._part}'; "
                "use load_state_dict, or call functional_call with named_parameters() and named_buffers()"
            )
