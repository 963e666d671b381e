"""A linear layer of vLLM's whose weight is 2:4, wholly or in part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import LinearMethodBase

from spmul._core.errors import FormatError
from spmul._io.model_folder import BITMASK, SCALE, WEIGHT, Form
from spmul._structured.formats import two_four
from spmul._vllm import fusion
from spmul._vllm.shard import Span, Window, spans_of
from spmul._vllm.staging import Staging
from spmul.torch import SparseLinear, _folder


def _named(tensor: str, span: int) -> str:
    """vLLM looks for a layer's `weight` to offload it, or to place a LoRA adapter beside it."""
    return f"{tensor}_{span}" if span else tensor


def _parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.as_subclass(Tensor), requires_grad=False)


class SparseLinearMethod(LinearMethodBase):
    """Each layer has its own. The packed weights are the layer's parameters, so that vLLM can move and reload them."""

    def __init__(self, name: str, forms: Sequence[Form | None]) -> None:
        self.name, self.forms = name, forms

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        forms = [form for form in self.forms if form]
        if wrong := [form.in_features for form in forms if form.in_features != input_size]:
            raise FormatError(f"quantization_config gives '{self.name}' {wrong[0]} inputs, but it has {input_size}")
        first = 0 if input_size_per_partition == input_size else layer.tp_rank * input_size_per_partition
        self.window = Window.around(first, input_size_per_partition, forms[0])
        self.spans = spans_of(self.forms, output_partition_sizes)
        self.dtype = params_dtype
        engine = get_current_vllm_config_or_none()
        self.is_dummy = engine is not None and engine.load_config.load_format == "dummy"
        load_rows = extra_weight_attrs["weight_loader"]
        self.staging = Staging(self.name, self.spans, self.window, input_size, params_dtype, load_rows)
        for name, parameter in self.staging.parameters().items():
            layer.register_parameter(name, parameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        device = layer.weight.device
        if self.is_dummy and self.staging.is_empty:
            made = [self._random(span, device) for span in self.spans]
        else:
            stored = zip(self.spans, self.staging.finish(layer), strict=True)
            made = [self._loaded(layer, span, tensors) for span, tensors in stored]
        self.storages = [each._storage if isinstance(each, SparseLinear) else None for each in made]
        for name in (WEIGHT, BITMASK, SCALE):
            layer._parameters.pop(name, None)
        for index, each in enumerate(made):
            weight, scale = (each._packed, each.weight_scale) if isinstance(each, SparseLinear) else (each, None)
            layer.register_parameter(_named(WEIGHT, index), _parameter(weight))
            layer.register_parameter(_named(SCALE, index), None if scale is None else _parameter(scale))

    def _loaded(self, layer: Any, span: Span, tensors: dict[str, Tensor]) -> SparseLinear | Tensor:
        if span.form is None:
            return tensors[WEIGHT].clone()  # A view would keep the other spans' rows.
        if (words := getattr(layer, "num_org_embeddings_per_partition", None)) is not None:
            # vLLM pads a head's vocabulary with rows of zeros, and no bitmask has such a row.
            tensors[BITMASK][words:] = two_four.encode(layer.weight.new_zeros(1, self.window.width).char())[1]
        sparse = _folder.empty_layer(self.window.form_of(span.form), len(tensors[WEIGHT]), dtype=self.dtype)
        _folder.fill(sparse, tensors, self.name)
        return sparse

    def _random(self, span: Span, device: torch.device) -> SparseLinear | Tensor:
        """For `--load-format dummy`, which is meant for timing. A card multiplies zeros faster than real values."""
        dense = nn.Linear(self.window.width, span.rows.stop - span.rows.start, False, device, self.dtype)
        if (form := span.form) is None:
            return dense.weight.detach()
        quantize = getattr(torch, form.quantize) if form.quantize else None
        return SparseLinear.from_dense(dense, prune=True, quantize=quantize, bits=form.bits, group_size=form.group_size)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if any(self.window.padding):
            x = nn.functional.pad(x, self.window.padding)
        if len(self.spans) == 1:
            return self._multiply(layer, 0, x, bias)
        biases = [None if bias is None else bias[span.rows] for span in self.spans]
        return torch.cat([self._multiply(layer, index, x, own) for index, own in enumerate(biases)], dim=-1)

    def _multiply(self, layer: Any, index: int, x: Tensor, bias: Tensor | None) -> Tensor:
        storage = self.storages[index]
        weight, scale = getattr(layer, _named(WEIGHT, index)), getattr(layer, _named(SCALE, index))
        if storage is None:
            return nn.functional.linear(x, weight, bias)
        if torch.compiler.is_compiling():
            fusion.install()
        return storage.linear({"_packed": weight, "weight_scale": scale}, x, bias, False)
