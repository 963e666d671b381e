"""Lets an interrupted pruning run go on after its last finished block."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from spmul._core.errors import ArgumentError
from spmul._io.atomic import replacing
from spmul._io.safetensors_file import parse_object
from spmul.models._folder import unfinished_folder

SETTINGS = "spmul-settings.json"


class Journal:
    """Keeps each finished block on disk, for a later run with the same settings."""

    def __init__(self, out: Path, settings: Mapping[str, Any]) -> None:
        self._folder = unfinished_folder(out)
        path = self._folder / SETTINGS
        if any(self._folder.glob("*.safetensors")):
            earlier = parse_object(path.read_bytes(), str(path))
            if changed := [key for key, value in settings.items() if earlier.get(key) != value]:
                raise ArgumentError(
                    f"{out} holds an interrupted run that differs in {' and '.join(changed)}; "
                    "repeat that run's arguments to resume it, or choose another folder"
                )
        else:
            with replacing(path) as file:
                file.write(json.dumps(settings).encode())

    def restore(self, block: str, layers: Mapping[str, nn.Module]) -> bool:
        """Loads the block's layers if an earlier run finished them. A damaged file counts as none."""
        try:
            saved = safetensors.torch.load_file(self._path(block))
        except (FileNotFoundError, safetensors.SafetensorError):
            return False
        parameters = _parameters(layers)
        if {name: value.shape for name, value in saved.items()} != {n: p.shape for n, p in parameters.items()}:
            return False
        for name, parameter in parameters.items():
            parameter.copy_(saved[name])
        return True

    def record(self, block: str, layers: Mapping[str, nn.Module], types: Mapping[str, torch.dtype]) -> None:
        tensors = {name: value.to("cpu", types[name]).contiguous() for name, value in _parameters(layers).items()}
        with replacing(self._path(block)) as file:
            file.write(safetensors.torch.save(tensors))

    def _path(self, block: str) -> Path:
        return self._folder / f"{block}.safetensors"


def _parameters(layers: Mapping[str, nn.Module]) -> dict[str, nn.Parameter]:
    return {name: value for prefix, layer in layers.items() for name, value in layer.named_parameters(prefix)}
