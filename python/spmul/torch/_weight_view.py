"""What a packed layer gives to code that reads its `.weight`."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only


class Owner(Protocol):
    in_features: int
    out_features: int

    def to_dense(self) -> Tensor: ...
    def _store(self, weight: Tensor) -> None: ...
    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor: ...


class WeightView(Tensor):
    """A tensor with no memory that acts as the dense weight, or as a view of it.

    Its shape, type and device cost nothing to read, and `functional.linear` runs on the sparse kernels. Any other
    operation works on a temporary dense copy, which is packed again if the operation wrote to it.
    """

    _owner: Owner

    def __new__(cls, owner: Owner, shape: Any, **description: Any) -> "WeightView":
        view: WeightView = Tensor._make_wrapper_subclass(cls, shape, **description)
        view._owner = owner
        return view

    def _within(self, dense: Tensor) -> Tensor:
        return dense.as_strided(self.shape, self.stride(), self.storage_offset())

    def _expand(self) -> Tensor:
        return self._within(self._owner.to_dense())

    def _is_whole(self) -> bool:
        rows, cols = self._owner.out_features, self._owner.in_features
        return self.shape == (rows, cols) and self.stride() == (cols, 1)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear:
                named = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
                x, weight = named["input"], named["weight"]
                if isinstance(weight, cls) and weight._is_whole() and not isinstance(x, cls):
                    return weight._owner._multiply(x, named.get("bias"))
            if func in _NEED_MEMORY:
                return func(args[0]._expand(), *args[1:], **kwargs)
            if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
                return args[0].copy_(args[1].detach())
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: torch._ops.OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        owners = {leaf._owner for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        dense = {owner: owner.to_dense() for owner in owners}
        plain_args, plain_kwargs = tree_map_only(cls, lambda view: view._within(dense[view._owner]), (args, kwargs))
        result = func(*plain_args, **plain_kwargs)

        parameters = func._schema.arguments
        named = dict(zip((parameter.name for parameter in parameters), args, strict=False), **kwargs)
        written = [named.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
        for view in tree_leaves(written):
            if isinstance(view, cls):
                view._owner._store(dense[view._owner])
        if func.is_view and isinstance(source := args[0], cls):
            return tree_map_only(Tensor, lambda tensor: source._keep_as_view(tensor, dense[source._owner]), result)
        return result

    def _keep_as_view(self, tensor: Tensor, dense: Tensor) -> Tensor:
        """A slice stays tied to the layer, or else a write to it would be lost."""
        if tensor.dtype != dense.dtype or not torch._C._is_alias_of(tensor, dense):  # type: ignore[attr-defined]
            return tensor
        with torch.inference_mode(self.is_inference()):
            return WeightView(
                self._owner,
                tensor.shape,
                strides=tensor.stride(),
                storage_offset=tensor.storage_offset(),
                dtype=tensor.dtype,
                device=tensor.device,
            )


# These read a tensor's memory without going through an operator.
_NEED_MEMORY = frozenset(
    getattr(Tensor, name)
    for name in ("numpy", "tolist", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__")
)
