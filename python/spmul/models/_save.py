"""Writes a pruned model's folder."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors
import torch

from spmul.models._pruning.blocks import linear_layers
from spmul.models._source import quietly
from spmul.torch import sparsify


def pack(model: Any, names: Collection[str], eight_bit: torch.dtype | None, bits: int | None) -> None:
    """Packs the named layers, and says so in the config. Other loaders would else take the weights as missing."""
    others = [name for name in linear_layers(model) if name not in names]
    sparsify(model, skip=others, quantize=eight_bit, bits=bits)
    form = "sparse-24-bitmask" if bits is None else "spmul-24-levels"
    layout = {"format": form, "sparsity_structure": "2:4", "targets": ["Linear"], "ignore": others}
    note: dict[str, Any] = {"quant_method": "compressed-tensors", "sparsity_config": layout}
    if eight_bit is not None:
        numbers = {"num_bits": 8, "type": "float" if eight_bit.is_floating_point else "int", "symmetric": True}
        scheme = {
            "targets": ["Linear"],
            "weights": {**numbers, "strategy": "channel", "dynamic": False},
            "input_activations": {**numbers, "strategy": "token", "dynamic": True},
        }
        note |= {
            "format": f"{numbers['type']}-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme},
            "ignore": others,
        }
    model.config.quantization_config = note


def write_weights(model: Any, folder: Path) -> None:
    try:
        with quietly():
            model.save_pretrained(folder)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the model to {folder}: {error}") from None
