"""A layer to and from its tensors in a model folder, under their bare names: `weight`, `bitmask`, `weight_scale`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from spmul._io.model_folder import Form
from spmul.torch import _state
from spmul.torch._layer import SparseLinear
from spmul.torch._options import Options
from spmul.torch._stacked_layer import class_for
from spmul.torch._storage import storage_for


def empty_layer(
    form: Form,
    out_features: int,
    *,
    dtype: torch.dtype,
    bias: bool = False,
    transposed: bool = False,
    trainable: bool = False,
    experts: int | None = None,
) -> SparseLinear:
    """On the meta device. A `transposed` one stands for a Conv1D. With `experts` it is a stack."""
    shape = (*([] if experts is None else [experts]), out_features, form.in_features)
    weight = torch.empty(shape, dtype=dtype, device="meta")
    options = Options.checked(trainable, form.quantize, form.bits, form.group_size)
    storage, offsets = storage_for(options, weight.shape, dtype), weight.new_empty(out_features, requires_grad=True)
    layer = object.__new__(class_for(shape))
    return layer._start(storage, storage.from_dense(weight), offsets if bias else None, transposed)


def fill(layer: SparseLinear, tensors: Mapping[str, Tensor], name: str = "") -> None:
    """Checks the tensors and packs them where they are, in the layer's type. Errors call the layer `name`."""
    prefix = f"{name or 'layer'}."
    named = {prefix + part: tensor for part, tensor in tensors.items()}
    form_of(layer).check(prefix[:-1], {key: t.flatten(0, 1) if t.ndim == 3 else t for key, t in named.items()})
    layer._adopt(layer._storage.load(_state.read(layer, named, prefix, tensors["weight"].device)))


def form_of(layer: SparseLinear) -> Form:
    quantize = None if layer.quantized is None else str(layer.quantized).removeprefix("torch.")
    return Form(layer.in_features, quantize, layer.bits, layer.group_size)
