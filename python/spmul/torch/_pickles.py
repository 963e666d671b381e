"""A layer in pickles, version 1. They name no private class, and hold no packed bytes, whose layout may change."""

from typing import Any

from spmul import Sparse24
from spmul._structured.formats import format_of
from spmul.torch._linked import PackedBytes
from spmul.torch._options import Options
from spmul.torch._storage import storage_for


def to_pickle(attributes: dict[str, Any]) -> dict[str, Any]:
    state = dict(attributes)
    storage, buffers = state.pop("_storage"), state["_buffers"]
    trainable, quantize, format = storage.options
    if not trainable and not buffers["_packed"].is_meta:
        state["_buffers"] = {**buffers, "_packed": storage.to_sparse24(buffers)}
    state |= {"trainable": trainable, "quantized": quantize, "_levels": (format.bits, format.group_size)}
    if len(storage.shape) > 2:
        state["_experts"] = storage.shape[:-2]
    return state | {"_dtype": storage.dtype, "_scale_type": storage.values if format.bits else None}


def from_pickle(state: dict[str, Any]) -> dict[str, Any]:
    state = {key: value for key, value in state.items() if key != "_is_tiled"}
    bits, group_size = state.pop("_levels", (0, 0))
    options = Options(state.pop("trainable"), state.pop("quantized"), format_of(bits or None, group_size or None))
    shape = *state.pop("_experts", ()), state["out_features"], state["in_features"]
    state["_storage"] = storage_for(options, shape, state.pop("_dtype"), state.pop("_scale_type", None))
    if (packed := state["_buffers"].get("_packed")) is not None:
        buffer = packed._buffer if isinstance(packed, Sparse24) else packed
        state["_buffers"]["_packed"] = buffer.as_subclass(PackedBytes)
    return state
