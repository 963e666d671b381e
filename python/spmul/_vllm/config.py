"""What vLLM asks of a quantization method: which folders are ours, and which of a model's layers are 2:4."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

import spmul
from spmul._core.errors import FormatError
from spmul._io import expert_names, model_folder
from spmul._io.model_folder import Form
from spmul._vllm.versions import misfit, require_recent

# For the models that do not say which of a checkpoint's layers they fuse.
_USUAL_FUSIONS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


class SpmulConfig(QuantizationConfig):
    """vLLM imports this for every model. What imports its layers waits until a folder of ours is served."""

    def __init__(self, layers: Mapping[str, Form] | None = None) -> None:
        if layers is None:  # This is how vLLM answers `--quantization spmul` for a folder that has no such config.
            raise FormatError(
                "the model's config.json names no 2:4 layers. Make a folder that does with `spmul prune`, "
                "or with `spmul convert MODEL --out DIR --format packed` if the model is pruned already"
            )
        super().__init__()
        self.layers = dict(layers)

    @classmethod
    def get_name(cls) -> str:
        return model_folder.METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        """vLLM shows every quantized model's config here. Its own refusal of a sparse one names no remedy."""
        sparsity = hf_quant_cfg.get("sparsity_config")
        if not isinstance(sparsity, dict) or hf_quant_cfg.get("format") == "marlin-24":
            return
        stored = sparsity.get("format")
        has_zeros = stored == "dense" and sparsity.get("sparsity_structure") == "2:4" and sparsity.get("targets")
        if has_zeros or stored in model_folder.VERSION_1_FORMATS:
            raise FormatError(
                f"this 2:4 model is stored in the format '{stored}', which vLLM does not read. Rewrite it once, with "
                "no change to a value, by `spmul convert MODEL --out DIR --format packed`, and serve DIR"
            )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "SpmulConfig":
        require_recent()
        layers = model_folder.parse(config)
        try:
            return cls(layers)
        except TypeError as error:  # The base class has gained an abstract method.
            raise misfit(error) from error

    def maybe_update_config(self, model_name: str, hf_config: Any = None, **kwargs: Any) -> None:
        """The model's config is in the key of vLLM's compile cache, and packed sizes may change between releases."""
        if hf_config is not None:
            hf_config.spmul_version = spmul.__version__

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """A mapper's patterns are written for the names of tensors, so most of them end in a dot."""
        renamed = hf_to_vllm_mapper.apply_dict({f"{name}.weight": form for name, form in self.layers.items()})
        self.layers = {name.removesuffix(".weight"): form for name, form in renamed.items()}

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        try:
            from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
            from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

            from spmul._vllm.linear import SparseLinearMethod
        except ImportError as error:
            raise misfit(error) from error

        if isinstance(layer, (LinearBase, ParallelLMHead)) and any(forms := self._forms_of(prefix)):
            return SparseLinearMethod(prefix, forms)
        if hasattr(layer, "moe_config") and (path := self._experts_at(prefix)):
            return self._experts_method(layer.moe_config, path)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def _experts_at(self, prefix: str) -> str | None:
        """What the checkpoint calls these experts, if they are 2:4. Within a block, vLLM's name for them may differ."""
        paths = {match[1] for match in map(expert_names.LAYER.fullmatch, self.layers) if match}
        block = re.sub(r"(.*\.\d+\.).*", r"\1", prefix)
        inside = [path for path in paths if path.startswith((block, block.partition(".")[2]))]
        return prefix if prefix in paths else inside[0] if len(inside) == 1 else None

    def _experts_method(self, moe: Any, path: str) -> Any:
        try:
            from spmul._vllm.experts import DOWN, UP, SparseExpertsMethod
        except ImportError as error:
            raise misfit(error) from error

        forms = {}
        for projection, stack in (UP, "gate_up_proj" if moe.is_act_and_mul else "up_proj"), (DOWN, "down_proj"):
            spelled = [expert_names.layers_of(path, stack, moe.num_experts, each) for each in expert_names.SPELLINGS]
            found = {next(filter(None, map(self.layers.get, names)), None) for names in zip(*spelled, strict=True)}
            if len(found) > 1:
                raise FormatError(f"the experts in '{path}' differ in the form of their {stack}, but vLLM stacks them")
            forms[projection] = found.pop()
        return SparseExpertsMethod(moe, path, forms)

    def _forms_of(self, prefix: str) -> list[Form | None]:
        """The form of each layer of the checkpoint that goes into this one of vLLM's, or None for a dense one."""
        prefix = prefix.replace(".attention.output.qkv_proj", ".attention.self.qkv_proj")  # vLLM misnames BERT's.
        parent, dot, last = prefix.rpartition(".")
        parts = (_USUAL_FUSIONS | (self.packed_modules_mapping or {})).get(last)
        if parts is None or self._form_named(prefix):
            return [self._form_named(prefix)]
        return [self._form_named(parent + dot + part) for part in parts]

    def _form_named(self, name: str) -> Form | None:
        """A base model's checkpoint lacks the first word of vLLM's names, such as "model" or "transformer"."""
        return self.layers.get(name) or self.layers.get(name.partition(".")[2])
