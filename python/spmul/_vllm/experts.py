"""A mixture's experts in vLLM, with 2:4 weights in one projection or in both."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, activation, config, moe_permute_unpermute

import spmul
from spmul._core.errors import FormatError
from spmul._io.model_folder import BITMASK, SCALE, WEIGHT, Form
from spmul._vllm import gpt_oss
from spmul._vllm.expert_staging import ExpertStaging
from spmul._vllm.shard import Window
from spmul.torch import _folder, _routing
from spmul.torch._stacked_layer import dense_product, packed_product
from spmul.torch._storage import Storage

UP, DOWN = "w13", "w2"
_FUSED_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


class SparseExpertsMethod(FusedMoEMethodBase):
    """Each layer has its own. `forms` has that of each projection, or None for a dense one."""

    def __init__(self, moe: Any, name: str, forms: Mapping[str, Form | None]) -> None:
        super().__init__(moe)
        self.name, self.forms = name, forms
        self.storages: dict[str, Storage] = {}

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *args: Any, **kwargs: Any) -> None:
        """vLLM then exchanges tokens between data-parallel ranks itself."""

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        width = intermediate_size_per_partition
        first, whole = self.moe.tp_rank * width, self.moe.tp_size * width
        for form, inputs in (self.forms[UP], hidden_size), (self.forms[DOWN], whole):
            if form and form.in_features != inputs:
                raise FormatError(f"quantization_config gives '{self.name}' {form.in_features} inputs, not {inputs}")
        halves = {"w1": slice(width), "w3": slice(width, None)} if layer.activation.is_gated else {"w1": slice(None)}
        if layer.activation.value == "swigluoai":  # vLLM's kernel for it takes the gate's rows and the others in turn.
            halves = {"w1": slice(0, None, 2), "w3": slice(1, None, 2)}
        places = range(num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        common: dict[str, Any] = {"name": self.name, "dtype": params_dtype}
        common["places"] = {expert: place for expert, place in enumerate(places) if place >= 0}
        down = self.forms[DOWN]
        self.stagings = {
            UP: ExpertStaging(
                form=self.forms[UP],
                parts=halves,
                shape=(whole, hidden_size),
                rows=range(first, first + width),
                window=Window(0, hidden_size),
                **common,
            ),
            DOWN: ExpertStaging(
                form=down,
                parts={"w2": slice(None)},
                shape=(hidden_size, whole),
                rows=range(hidden_size),
                window=Window.around(first, width, down) if down else Window(first, width),
                **common,
            ),
        }
        engine = get_current_vllm_config_or_none()
        self.is_dummy = engine is not None and engine.load_config.load_format == "dummy"
        self.reader = gpt_oss.Reader(engine.model_config, self.stagings) if self.moe.has_bias else None
        for projection, staging in self.stagings.items():
            parameters = staging.parameters() if self.reader is None else gpt_oss.parameters(staging)
            for name, parameter in parameters.items():
                layer.register_parameter(f"{projection}_{name}", parameter)

    def process_weights_after_loading(self, layer: Any) -> None:
        for projection, staging in self.stagings.items():
            names = {name: f"{projection}_{name}" for name in (WEIGHT, BITMASK, SCALE)}
            tensors = {name: layer._parameters.pop(key).data for name, key in names.items() if key in layer._parameters}
            is_random = self.is_dummy and staging.is_empty
            if self.reader is not None and not is_random:
                tensors = self.reader.read(projection, tensors[WEIGHT].device)
            if not is_random:
                staging.finish()
            held = self._packed(projection, tensors, is_random=is_random) if staging.form else tensors
            for name in (WEIGHT, SCALE):
                tensor = held.get(name)
                parameter = None if tensor is None else nn.Parameter(tensor.as_subclass(Tensor), requires_grad=False)
                layer.register_parameter(names[name], parameter)

    def _packed(self, projection: str, tensors: Mapping[str, Tensor], *, is_random: bool) -> dict[str, Tensor]:
        staging = self.stagings[projection]
        assert staging.form is not None
        experts, outputs = staging.stack_shape
        stack = _folder.empty_layer(staging.window.form_of(staging.form), outputs, dtype=staging.dtype, experts=experts)
        self.storages[projection] = storage = stack._storage
        if is_random:  # For timing. A card multiplies zeros faster than real values.
            values = torch.randn(storage.shape, dtype=staging.dtype, device=tensors[WEIGHT].device)
            held = storage.from_dense(spmul.prune(values.mul_(storage.shape[-1] ** -0.5)))
        else:
            _folder.fill(stack, tensors, f"{self.name}.{projection}")
            held = stack._held()
        return {WEIGHT: held["_packed"], SCALE: held.get("weight_scale")}

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """vLLM runs any shared experts itself."""
        if layer.apply_router_weight_on_input:  # Only with one choice for each token.
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        experts, choices = layer.local_num_experts, topk_ids.clamp(min=0)  # A token that pads the batch may choose -1.
        if x.is_cuda and layer.expert_map is None:  # These take a third of the launches that PyTorch's operators do.
            rows, _, starts, places, _ = moe_permute_unpermute.moe_permute(x.contiguous(), None, choices, experts)
            y, outputs = x.new_empty(x.shape), self._run(layer, rows, starts[1:])
            moe_permute_unpermute.moe_unpermute(y, outputs, topk_weights.float().contiguous(), places)
            return y
        if layer.expert_map is not None:
            choices = layer.expert_map[choices] % (experts + 1)  # Another rank's -1 comes after this one's.
        rows, ends, places = _routing.sort_by_expert(x, choices, experts)
        return _routing.weighted_sum(self._run(layer, rows, ends), places, topk_weights).to(x.dtype)

    def _run(self, layer: Any, rows: Tensor, ends: Tensor) -> Tensor:
        kind, is_gated = layer.activation.value.removesuffix("_no_mul"), layer.activation.is_gated
        if self.forms[UP] and kind in _FUSED_ACTIVATIONS and layer.swiglu_limit is None:
            hidden = self._multiply(layer, UP, rows, ends, kind, is_gated)
        else:
            sums = self._multiply(layer, UP, rows, ends)
            hidden = sums.new_empty(len(sums), len(self.stagings[UP].rows))
            activation.apply_moe_activation(layer.activation, hidden, sums, **self._activation_options(layer))
        padding = self.stagings[DOWN].window.padding
        return self._multiply(layer, DOWN, nn.functional.pad(hidden, padding) if any(padding) else hidden, ends)

    def _activation_options(self, layer: Any) -> dict[str, Any]:
        if settings := getattr(activation, "ApplyMoEActivationConfig", None):  # vLLM 0.26 takes them one by one.
            return {"activation_config": settings.from_configs(self.moe, config.FUSED_MOE_UNQUANTIZED_CONFIG)}
        given = {"clamp_limit": layer.swiglu_limit, "alpha": layer.swiglu_alpha, "beta": layer.swiglu_beta}
        return {name: value for name, value in given.items() if value is not None}

    def _multiply(
        self, layer: Any, projection: str, x: Tensor, ends: Tensor, kind: str | None = None, is_gated: bool = False
    ) -> Tensor:
        weight, scale, bias = (getattr(layer, f"{projection}_{name}", None) for name in (WEIGHT, SCALE, "bias"))
        assert weight is not None
        if projection not in self.storages:
            return dense_product(x, weight, ends, bias)
        held = {"_packed": weight, "weight_scale": scale}
        return packed_product(self.storages[projection], held, x, ends, bias, kind, is_gated)
