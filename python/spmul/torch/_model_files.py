"""A whole model in one checkpoint."""

import os
from typing import Any

import torch
from torch import Tensor, nn

import spmul
from spmul import Sparse24
from spmul._core.errors import ArgumentError, Error
from spmul.torch import _sources, _stacks, _state
from spmul.torch._layer import SparseLinear
from spmul.torch._model_layers import Layers
from spmul.torch._options import Options, require_model
from spmul.torch._stacked_layer import StackedLinear, class_for
from spmul.torch._state import PackedState


def _state_of(model: nn.Module) -> PackedState:
    return model.state_dict(destination=PackedState(), keep_vars=True)


def _names_by_tensor(state: PackedState) -> list[list[str]]:
    """Tied tensors, and those of a layer that is used twice, have several names."""
    names: dict[int, list[str]] = {}
    for name, value in state.items():
        names.setdefault(id(value._buffer if isinstance(value, Sparse24) else value), []).append(name)
    return list(names.values())


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the model's state with `spmul.save`. Trainable layers are stored packed too, and tied tensors once."""
    require_model(model)
    state = _state_of(model)
    tensors = {name: state[name] for name, *_ in _names_by_tensor(state)}
    spmul.save(path, {k.removesuffix(".weight") if isinstance(v, Sparse24) else k: v for k, v in tensors.items()})


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:4])) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _dense_shape(model: nn.Module, name: str, value: Tensor | Sparse24) -> tuple[int, ...]:
    """A Sparse24 is [out, in] even for a layer whose dense weight is [in, out]."""
    is_flipped = isinstance(value, Sparse24) and _sources.is_transposed(_stacks.layer_named(model, _owner(name)))
    return tuple((value.T if is_flipped else value).shape)


def _check_fit(model: nn.Module, state: PackedState, saved: dict[str, Any], path: object) -> None:
    def is_scale(name: str, tensors: dict[str, Any]) -> bool:
        return name.endswith("weight_scale") and isinstance(tensors.get(name.removesuffix("_scale")), Sparse24)

    absent = (names[0] for names in _names_by_tensor(state) if saved.keys().isdisjoint(names))
    missing = [name for name in absent if not is_scale(name, state)]
    unexpected = [name for name in saved if name not in state and not is_scale(name, saved)]
    if missing or unexpected:
        faults = [f"{verb} {_listed(names)}" for verb, names in (("lacks", missing), ("adds", unexpected)) if names]
        raise ArgumentError(f"{path} does not fit the model: it {', and '.join(faults)}")
    for name, value in saved.items():
        if not is_scale(name, saved) and isinstance(state[name], Tensor | Sparse24):
            given, expected = _dense_shape(model, name, value), _dense_shape(model, name, state[name])
            if given != expected:
                raise ArgumentError(f"{path}: '{name}' has shape {given}, but the model's has {expected}")


def _check_buffers(model: nn.Module, state: PackedState) -> None:
    """Some buffers, such as a rotary embedding's frequencies, are computed by the constructor and never saved."""
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in state and not isinstance(model.get_submodule(_owner(name)), SparseLinear):
            raise ArgumentError(
                f"the buffer '{name}' is on the meta device, and no checkpoint holds it; "
                "make the model with only its parameters there, or use spmul.models.load"
            )


def _layer_from(saved: dict[str, Any], name: str, dtype: torch.dtype | None) -> SparseLinear:
    """Takes a weight and its scale out of `saved`."""
    try:
        weight, scale = saved.pop(name), saved.pop(f"{name}_scale", None)
        return class_for(weight.shape).from_packed(weight, weight_scale=scale, dtype=dtype)
    except ArgumentError as error:
        raise ArgumentError(f"'{name}': {error}") from None


def _check_weight(layer: nn.Module, saved: dict[str, Any], prefix: str, path: object, *, assign: bool) -> None:
    try:
        _state.prepare(layer, saved, prefix, assign=assign)
    except Error as error:
        raise ArgumentError(f"{path}: '{prefix}weight' does not fit the model's SparseLinear: {error}") from None


def load_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Loads a checkpoint into a model of the same architecture, swapping in a `SparseLinear` for each 2:4 weight.

    `path` is as for `spmul.load`. A file that does not fit raises before the model is changed. The model keeps its
    devices and types, unless it was made on the meta device: then it takes the file's tensors, and is never dense.
    """
    layers, state = Layers(model), _state_of(model)
    _check_buffers(model, state)
    # A dense stack of experts has its layer's own name in the state. Here it is that layer's `weight`, as others are.
    kinds = _stacks.DenseStack, StackedLinear
    stacks = {alias for name, names in layers.aliases.items() if isinstance(layers[name], kinds) for alias in names}
    state = PackedState((f"{name}.weight" if name in stacks else name, value) for name, value in state.items())
    saved = {
        f"{name}.weight" if name in stacks or (isinstance(value, Sparse24) and name not in state) else name: value
        for name, value in spmul.load(path, framework="torch").items()
    }
    _check_fit(model, state, saved, path)
    is_empty = any(isinstance(value, Tensor) and value.is_meta for value in state.values())
    first_name = {f"{alias}.weight": name for name, aliases in layers.aliases.items() for alias in aliases}

    swaps: dict[str, SparseLinear] = {}
    for name in [name for name, value in saved.items() if isinstance(value, Sparse24)]:
        layer_name = first_name.get(name)
        if layer_name is None or layers.obstacle(layer_name) is not None:
            is_layer = saved[name].ndim == 2 or _owner(name) in stacks
            dense = _layer_from(saved, name, None).to_dense() if is_layer else saved[name].to_dense()
            is_flipped = _sources.is_transposed(_stacks.layer_named(model, _owner(name)))
            saved[name] = dense.mT.contiguous() if is_flipped else dense
            continue
        old: Any = layers[layer_name]
        options = Options.of(saved[name])
        if not isinstance(old, SparseLinear) or old._storage.options._replace(trainable=False) != options:
            has_own_type = is_empty and options == Options()
            swaps[layer_name] = _layer_from(saved, name, None if has_own_type else old.weight.dtype)

    for names in _names_by_tensor(state):
        own, value = state[names[0]], next((saved[name] for name in names if name in saved), None)
        if is_empty and isinstance(own, nn.Parameter) and isinstance(value, Tensor):
            value = nn.Parameter(value, own.requires_grad)  # One object for all its names keeps them tied.
        if value is not None:
            saved.update(dict.fromkeys(names, value))
    del state
    for name in layers.aliases.keys() - swaps.keys():
        if isinstance(layers[name], SparseLinear):
            _check_weight(layers[name], saved, f"{name}.".lstrip("."), path, assign=is_empty)
    while swaps:
        name, new = swaps.popitem()
        old = layers[name]
        new._is_transposed = _sources.is_transposed(old)
        layers.replace(name, (new if is_empty else new.to(old.weight.device)).train(old.training))
    saved = {_owner(k) if k.endswith(".weight") and _owner(k) in stacks else k: v for k, v in saved.items()}
    model.load_state_dict(saved, strict=False, assign=is_empty)
