"""Tells whether an interrupted run had the same weights, data and settings as this one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spmul._core.errors import ArgumentError


def fingerprint(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tensor.shape).encode())
        digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def file_stamps(folder: Path) -> list[list[object]]:
    """Stands for a model's weights, without reading them."""
    paths = sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
    return [[path.name, path.stat().st_size, path.stat().st_mtime_ns] for path in paths]


def check_same_run(out: Path, earlier: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    if changed := [key for key, value in settings.items() if earlier.get(key) != value]:
        raise ArgumentError(
            f"{out} holds an interrupted run that differs in {' and '.join(changed)}; "
            "repeat that run's arguments to resume it, or choose another folder"
        )
