"""A frozen layer's parts, as its state dict shows them. They are copies that are kept in step with the layer."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from spmul._core.arrays import library_named, type_of
from spmul._core.errors import ArgumentError
from spmul._structured import formats
from spmul._structured.weight import from_parts
from spmul.torch._linked import LinkedTensor
from spmul.torch._storage import Stored

_OVERWRITES = ("aten::copy_", "aten::_foreach_copy_", "c10d::broadcast_", "c10d::recv_")
_AVERAGES = {"add", "sub", "mul", "div", "lerp", "stack", "float", "double"}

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

    layer: weakref.ref[Any] | None
    part: str
    tensor: Tensor
    integer_parts: list[Tensor]  # The bitmask above all. Values mean nothing without them.

    def read(self) -> Tensor:
        return self.tensor

    def write(self, whole: Tensor, operator: str) -> None:
        if self.layer is None or (layer := self.layer()) is None:
            return
        if operator not in _OVERWRITES:  # Two layers' values stand for different columns unless their masks agree.
            refresh_parts(layer)
            raise ArgumentError(
                f"a packed layer's '{self.part}' can be overwritten with copy_, but not changed by {operator}; "
                "clone it first, or average trainable layers"
            )
        parts = {**parts_of(layer), self.part: whole.clone()}
        Tensor.copy_(layer._packed, _packed(layer, parts))
        _half_written.pop(layer, None)
        if not torch.equal(parts_of(layer)["bitmask"], parts["bitmask"].to(layer._packed.device)):
            _half_written[layer] = parts
        refresh_parts(layer)


def _term_of(name: str, operands: object, compute: Callable[[], Any]) -> Any:
    """Refuses to mix values that stand for different columns, and marks the result for the next step."""
    first, *others = (leaf._integer_parts for leaf in tree_leaves(operands) if isinstance(leaf, (_Part, _Term)))
    if not all(torch.equal(a, b.to(a.device)) for other in others for a, b in zip(first, other, strict=False)):
        raise ArgumentError(
            f"{name} cannot mix the parts of packed weights with different masks or levels; "
            "average trainable layers, or the results of to_dense()"
        )
    result = compute()
    if type(result) is Tensor and not name.endswith("_") and not result.requires_grad:
        result = result.as_subclass(_Term)
        result._integer_parts = first
    return result


class _Part(LinkedTensor):
    _link: _PartLink

    @property
    def _integer_parts(self) -> list[Tensor]:
        return self._link.integer_parts

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, run = getattr(func, "__name__", ""), super().__torch_function__
        if name == "copy_" and len(args) > 1 and isinstance(args[1], _Term) and not args[0].is_floating_point():
            args = (args[0], args[1].round(), *args[2:])  # An average of equal integers may fall just short of them.
        if name.removesuffix("_") in _AVERAGES:
            return _term_of(name, (args, kwargs), lambda: run(func, types, args, kwargs))
        return run(func, types, args, kwargs)


class _Term(Tensor):
    """A step of an average of parts. It is a plain tensor to every other operation."""

    _integer_parts: list[Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__reduce_ex__", "__deepcopy__"):
                return func(args[0].as_subclass(Tensor), *args[1:])
            if name == "detach" or name.removesuffix("_") in _AVERAGES:  # nn.Parameter needs detach to keep the class.
                return _term_of(name, (args, kwargs), lambda: func(*args, **kwargs))
            return func(*args, **kwargs)


_links: weakref.WeakKeyDictionary[Any, weakref.WeakSet[_PartLink]] = weakref.WeakKeyDictionary()


def linked_parts(layer: Any) -> dict[str, Tensor]:
    parts = parts_of(layer)
    if layer._packed.is_meta or isinstance(layer._packed, FakeTensor):
        return parts
    integers = [tensor for tensor in parts.values() if not tensor.is_floating_point()]
    links = [_PartLink(weakref.ref(layer), part, tensor, integers) for part, tensor in parts.items()]
    _links.setdefault(layer, weakref.WeakSet()).update(links)
    return {link.part: _Part(link, link.tensor) for link in links}


def refresh_parts(layer: Any) -> None:
    """Shows a new weight in the state dicts that are still in use."""
    if links := list(_links.get(layer, ())):
        parts = parts_of(layer)
        for link in links:
            with torch.inference_mode(link.tensor.is_inference()):
                link.tensor.copy_(parts[link.part])


@contextlib.contextmanager
def parts_left_behind(layer: Any) -> Iterator[None]:
    """If the block succeeds, state dicts from before it keep the old weight."""
    links = _links.pop(layer, weakref.WeakSet())
    try:
        yield
    except BaseException:
        _links[layer] = links
        raise
    for link in links:
        link.layer = None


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
