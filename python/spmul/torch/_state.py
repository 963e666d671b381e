"""A layer's weight in state dicts. A frozen one is there in the parts that a file has."""

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from spmul import Sparse24
from spmul._core.arrays import library_named
from spmul._core.errors import ArgumentError, DTypeError, Error
from spmul._structured import formats
from spmul._structured.formats import two_four
from spmul._structured.weight import from_parts
from spmul.torch._state_parts import linked_parts
from spmul.torch._storage import Held, Storage, Stored, storage_for
from spmul.torch._weight_view import unlink

KEYS = {"weight", "mask", "weight_scale", *(part for kind in formats.FORMATS for part in kind.PARTS)}


class PackedState(OrderedDict[str, Any]):
    """As the destination of `state_dict`, this gets each sparse weight as a `Sparse24`, with no copy."""


def read(layer: Any, state: Mapping[str, Any], prefix: str, device: torch.device | None) -> Stored:
    """The weight from whichever form the state has: dense, a `Sparse24`, a file's parts or a model folder's."""
    weight, scale, mask = (state.get(prefix + name) for name in ("weight", "weight_scale", "mask"))
    format, shape = layer._storage.options.format, layer._storage.shape
    if isinstance(weight, Sparse24):
        return Stored(weight.to(device or weight.device, framework="torch"), scale)
    if weight is None:
        format, shape = formats.check(prefix, state)
        parts = {part: state[prefix + part] for part in format.FOLDER_NAMES}
    elif not isinstance(weight, Tensor) or weight.dim() != len(shape):
        raise DTypeError(f"'{prefix}weight' is not a matrix; expected a tensor of {len(shape)} dimensions")
    elif prefix + "bitmask" in state and layer._oriented(weight).shape != shape:
        two_four.require_parts(prefix, state, list(format.FOLDER_NAMES.values()))
        format.check_sizes(prefix, state, shape, f" for a layer of {list(shape)} with {format}", in_folder=True)
        two_four.check_bits(prefix, state[prefix + "bitmask"], shape[-1])
        parts = {part: state[prefix + name] for part, name in format.FOLDER_NAMES.items()}
        scale = None if "weight_scale" in format.FOLDER_NAMES.values() else scale
    elif mask is None or (isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, weight.shape)):
        weight = layer._oriented(weight.detach().to(device))
        return Stored(weight, scale, None if mask is None else layer._oriented(mask.to(weight.device)))
    else:
        raise ArgumentError(f"'{prefix}mask' is not a bool tensor of the weight's shape, {tuple(weight.shape)}")
    library = library_named("torch")
    gpu = library.gpu(torch.empty(0, device=device or parts["bitmask"].device))
    return Stored(from_parts(format, parts, shape, library, gpu), scale)


def save(layer: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    wants_packed = isinstance(destination, PackedState)
    if not layer.trainable and not wants_packed:
        destination.update({prefix + part: tensor for part, tensor in linked_parts(layer).items()})
    nn.Module._save_to_state_dict(layer, destination, prefix, keep_vars)
    if wants_packed:
        destination.pop(prefix + "mask", None)
        is_meta = layer._anchor().is_meta
        destination[prefix + "weight"] = layer._oriented(layer.to_dense()) if is_meta else layer._as_sparse24()


@torch.no_grad()
def prepare(layer: Any, state: Mapping[str, Any], prefix: str, *, assign: bool) -> tuple[Storage, Held]:
    """What loading would put in the layer. It changes nothing."""
    storage, device = layer._storage, layer._anchor().device
    stored = read(layer, state, prefix, None if assign or device.type == "meta" else device)
    if assign and (given := stored.weight.dtype).itemsize > 1:  # The layer takes the type of the values or the scales.
        dtype, scales = (storage.dtype, given) if getattr(stored.weight, "bits", None) else (given, None)
        storage = storage_for(storage.options, storage.shape, dtype, scales)
    return storage, storage.load(stored)


def _load_some(layer: nn.Module, names: Container[str], *arguments: Any) -> None:
    """PyTorch's own loading, which knows of meta tensors and of swapping, for some of a layer's tensors."""
    holder = nn.Module()
    holder._parameters = {name: value for name, value in layer._parameters.items() if name in names}
    holder._buffers = {name: value for name, value in layer._buffers.items() if name in names}
    holder._non_persistent_buffers_set, holder._modules = layer._non_persistent_buffers_set, layer._modules
    holder._load_from_state_dict(*arguments)
    layer._parameters.update(holder._parameters)
    layer._buffers.update(holder._buffers)


def load(
    layer: Any,
    state: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """`Module._load_from_state_dict`. If the weight or the bias is refused, neither changes."""
    notes = local_metadata, strict, missing_keys, unexpected_keys, error_msgs
    for hook in layer._load_state_dict_pre_hooks.values():
        hook(state, prefix, *notes)
    assign, errors = local_metadata.get("assign_to_params_buffers", False), len(error_msgs)
    rest = {key: value for key, value in state.items() if key.removeprefix(prefix) not in KEYS}
    try:
        storage, held = prepare(layer, state, prefix, assign=assign) if len(rest) < len(state) else (None, {})
    except Error as error:
        error_msgs.append(f"while loading the weight of '{prefix.rstrip('.') or 'the layer'}': {error}")
        return
    _load_some(layer, {*layer._parameters, *layer._buffers} - KEYS, rest, prefix, *notes)
    if storage is None:
        missing_keys.append(prefix + ("weight" if layer.trainable else layer._storage.options.format.PARTS[0]))
    elif len(error_msgs) == errors:
        if assign:
            unlink(layer)
        layer._storage = storage
        if layer.trainable:
            _load_some(
                layer, held, {prefix + k: layer._oriented(v).contiguous() for k, v in held.items()}, prefix, *notes
            )
        elif assign:
            layer._adopt(held)
        else:
            layer._overwrite(held)
