"""vLLM's code for gpt-oss copies dense stacks and biases past every loader, and passes over any other expert's tensor.

So the biases are left to it, and the packed weights are read from the model's folder.
"""

from collections.abc import Mapping
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from spmul._core.errors import FormatError
from spmul._io.hub import find_checkpoint
from spmul._io.model_folder import WEIGHT
from spmul._io.safetensors_file import read_headers
from spmul._vllm.expert_staging import ExpertStaging


def parameters(staging: ExpertStaging) -> dict[str, nn.Parameter]:
    """The weight takes the empty tensor that a folder may have under the stack's name."""
    if staging.form is None:
        raise FormatError(f"'{staging.name}' has a dense projection and a 2:4 one; prune both, or --skip experts")
    tensors = {WEIGHT: torch.empty(0, 0, 0), "bias": torch.zeros(staging.stack_shape, dtype=staging.dtype)}
    return {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()}


class Reader:
    def __init__(self, model_config: Any, stagings: Mapping[str, ExpertStaging]) -> None:
        self._model, self._revision, self._unread = model_config.model, model_config.revision, dict(stagings)

    def read(self, projection: str, device: torch.device) -> dict[str, Tensor]:
        if (staging := self._unread.pop(projection, None)) is None:
            raise FormatError("this model's 2:4 experts cannot be reloaded; start vLLM again with the new folder")
        with device:
            stacks = {name: parameter.data for name, parameter in staging.parameters().items()}
        wanted = {
            f"{staging.name}.{expert}.{part}.{name}": (name, part, expert)
            for expert in staging.places
            for part in staging.parts
            for name in stacks
        }
        for header in read_headers(find_checkpoint(self._model, ["*.json", "*.safetensors"], revision=self._revision)):
            with safetensors.safe_open(header.path, "pt") as file:
                for key in wanted.keys() & header.entries.keys():
                    name, part, expert = wanted[key]
                    staging.load(name, stacks[name], file.get_tensor(key), part, expert)
        return stacks
