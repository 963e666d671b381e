"""Tensors that stand for a packed layer's state, so that no write to it is lost or misread."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from spmul._core.errors import ArgumentError, GradientError
from spmul._core.modules import untraced

# These read a tensor's memory without going through an operator.
_NEED_MEMORY = {"numpy", "tolist", "__array__", "__reduce_ex__", "__repr__", "__format__"}
_WRITES = ("__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_VIEWS = ("__getitem__", "detach", "view", "t", "transpose", "narrow")


class Link(Protocol):
    """Something of a layer's that is not kept as a tensor. Links to the same thing are equal."""

    def read(self) -> Tensor: ...
    def write(self, whole: Tensor, operator: str) -> None: ...


def _within(whole: Tensor, view: Tensor) -> Tensor:
    geometry = view.storage_offset(), view.shape, view.stride()
    return whole.new_empty(0, dtype=view.dtype).set_(whole.untyped_storage(), *geometry)


class LinkedTensor(Tensor):
    """An operator runs on what the link reads, and the link is given what the operator wrote. Views stay linked."""

    HAS_MEMORY: ClassVar[bool] = True
    _link: Link
    _unswappable: object

    def __new__(cls, link: Link, like: Tensor, device: torch.device | None = None) -> "LinkedTensor":
        layout = {"strides": like.stride(), "storage_offset": like.storage_offset(), "device": device or like.device}
        self: LinkedTensor = (
            Tensor._make_subclass(cls, like)
            if cls.HAS_MEMORY
            else Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, **layout)  # type: ignore[arg-type]
        )
        self._link, self._unswappable = link, weakref.ref(self)  # swap_tensors refuses what has a weak reference.
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if not args or not isinstance(self := args[0], LinkedTensor):
                return func(*args, **kwargs)
            if name == "__deepcopy__":
                return _within(self._link.read(), self).clone()
            if name in _NEED_MEMORY or (name == "__dlpack__" and self.HAS_MEMORY):
                result = func(_within(self._link.read(), self), *args[1:], **kwargs)
                if name in ("numpy", "__array__"):
                    result.flags.writeable = False
                return result
            if name == "__dlpack__":
                raise BufferError("a packed weight has no dense memory to share; use to_dense() or clone()")
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                if args[1].shape != self.shape:
                    raise ArgumentError(f"the new data is {tuple(args[1].shape)}; expected {tuple(self.shape)}")
                return self._set_data(args[1].detach())
            sets_flag = name == "requires_grad_" or func == Tensor.requires_grad.__set__  # type: ignore[attr-defined]
            if sets_flag and all((*args[1:], *kwargs.values())):
                raise GradientError("a packed weight gets no gradient; use sparsify(model, trainable=True)")
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: torch._ops.OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], LinkedTensor):
            raise ArgumentError(f"{func.name()} cannot change the shape or the memory of a packed weight")
        given = args, kwargs or {}
        whole = {link: link.read() for link in _links_in(given)}
        plain_args, plain_kwargs = tree_map_only(LinkedTensor, lambda view: _within(whole[view._link], view), given)
        result = func(*plain_args, **plain_kwargs)

        parameters = func._schema.arguments
        named = dict(zip((parameter.name for parameter in parameters), args, strict=False), **given[1])
        written = [named.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
        if func.namespace == "c10d":  # A collective does not mark what it writes, and may write it later.
            torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
            written = [args[0]]
        for link in _links_in(written):
            link.write(whole[link], func.name())
        if func.is_view and isinstance(source := args[0], LinkedTensor):
            return tree_map_only(Tensor, lambda tensor: source._linked(tensor, whole[source._link]), result)
        return result

    def _set_data(self, data: Tensor) -> None:
        self.copy_(data)

    def _link_of_views(self) -> Link:
        return self._link

    def _linked(self, tensor: Tensor, whole: Tensor) -> Tensor:
        if not torch._C._is_alias_of(tensor, whole):  # type: ignore[attr-defined]
            return tensor
        with torch.inference_mode(self.is_inference()):
            return type(self)(self._link_of_views(), _within(whole, tensor))


def _links_in(values: object) -> set[Link]:
    return {leaf._link for leaf in tree_leaves(values) if isinstance(leaf, LinkedTensor)}


class PackedBytes(Tensor):
    """The buffer `_packed`. Code that averages a model's buffers would take these bytes for numbers.

    Operators see a plain tensor, as they do in a Parameter, so a layer's call costs no more.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        # The average of equal bytes is those bytes, but for float32's rounding. No other average is a weight.
        if not torch.allclose(self.float(), other.to(self.device).float(), rtol=0, atol=1e-4):
            self._refuse()
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(
            "packed weights that differ cannot be averaged or copied as buffers; "
            "average trainable layers, or copy with load_state_dict"
        )

    add_ = sub_ = __iadd__ = __isub__ = _refuse

    def detach(self) -> Tensor:
        return super().detach().as_subclass(PackedBytes)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        moved = super().to(*args, **kwargs)
        return moved.as_subclass(PackedBytes) if moved is not self and moved.dtype == torch.uint8 else moved

    data = property(detach, copy_)  # type: ignore[arg-type]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone().as_subclass(PackedBytes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class WeightCopy(Tensor):
    """The weight under `torch.compile` and `torch.func`, where a write could not reach the layer."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        is_own = len(args) > 0 and isinstance(args[0], cls)
        if is_own and (name in _WRITES or (name.endswith("_") and not name.endswith("__"))):
            raise ArgumentError("a packed weight cannot be changed under torch.compile or torch.func")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        is_data = func == Tensor.data.__get__  # type: ignore[attr-defined]
        if not torch.compiler.is_dynamo_compiling():
            return result.as_subclass(cls) if is_own and (is_data or name in _VIEWS) else result
        if is_data:  # Dynamo cannot make the subclass here, so a write through `.data` must run outside the graph.
            torch._dynamo.graph_break()
        return result


@untraced
def admit_subclasses() -> bool:
    """PyTorch 2.11 checks a compiled graph's first call in a mode that refuses every subclass but those in a list."""
    from torch._functorch._aot_autograd import runtime_wrappers

    if PackedBytes not in (known := vars(runtime_wrappers).get("HANDLED_TYPES", (PackedBytes,))):
        vars(runtime_wrappers)["HANDLED_TYPES"] = (*known, PackedBytes, WeightCopy)
    return True
