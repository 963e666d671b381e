"""Writes a model's weights and config, with a failure as an `OSError`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers
from torch import Tensor

from spmul.models._source import quietly


def write_weights(model: Any, folder: Path) -> None:
    """`save_pretrained`, which writes a packed folder if the model has 2:4 layers.

    It would refuse a generation config that many published models have, such as a temperature without `do_sample`.
    """
    settings = model.generation_config if model.can_generate() else None
    with _writing(folder), quietly(), contextlib.ExitStack() as undo:
        if settings is not None:
            undo.callback(setattr, model, "generation_config", settings)
            model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(folder)
        if settings is not None and (path := folder / "generation_config.json").exists():
            settings.to_json_file(path, keys_to_pop=["compile_config"])


def write_file(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    with _writing(path.parent):
        safetensors.torch.save_file(tensors, path, {"format": "pt"} | (metadata or {}))


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the model to {folder}: {error}") from None
