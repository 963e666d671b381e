"""Lets an interrupted pruning run go on after its last finished block."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from spmul._io.atomic import replacing
from spmul._io.safetensors_file import parse_object
from spmul.models._folder import UNFINISHED, unfinished_folder
from spmul.models._pruning.blocks import parameters_of
from spmul.models._resuming import check_same_run

SETTINGS = "spmul-settings.json"


class Journal:
    """Keeps each finished block in `out`, for a later run with the same settings. With no `out` it keeps nothing."""

    def __init__(self, out: Path | None, settings: Mapping[str, Any]) -> None:
        self._out, self._settings = out, settings
        self.rare_experts: dict[str, int] = {}
        """Those of the finished blocks that got too few tokens, and how many they got."""
        if out is not None and any((out / UNFINISHED).glob("*.safetensors")):
            path = out / UNFINISHED / SETTINGS
            earlier = parse_object(path.read_bytes(), str(path))
            check_same_run(out, earlier, settings)
            self.rare_experts = earlier.get("rare experts", {})

    def restore(self, block: str, layers: Mapping[str, nn.Module]) -> bool:
        """Loads the block's layers if an earlier run finished them. A damaged file counts as none."""
        if self._out is None:
            return False
        try:
            saved = safetensors.torch.load_file(self._out / UNFINISHED / f"{block}.safetensors")
        except (FileNotFoundError, safetensors.SafetensorError):
            return False
        parameters = _parameters(layers)
        if {name: value.shape for name, value in saved.items()} != {n: p.shape for n, p in parameters.items()}:
            return False
        for name, parameter in parameters.items():
            parameter.copy_(saved[name])
        return True

    def record(self, block: str, layers: Mapping[str, nn.Module], types: Mapping[str, torch.dtype]) -> None:
        if self._out is None:
            return
        folder = unfinished_folder(self._out)
        with replacing(folder / SETTINGS) as file:
            file.write(json.dumps({**self._settings, "rare experts": self.rare_experts}).encode())
        tensors = {name: value.to("cpu", types[name]).contiguous() for name, value in _parameters(layers).items()}
        with replacing(folder / f"{block}.safetensors") as file:
            file.write(safetensors.torch.save(tensors))


def _parameters(layers: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    return {name: value for prefix, layer in layers.items() for name, value in parameters_of(layer, prefix).items()}
