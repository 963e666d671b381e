"""Copies what belongs to a model beside its weights: the tokenizer, templates, pooling layers, the card and licence."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from spmul.models._privacy import blank_credentials, restrict, why_private

_log = logging.getLogger(__name__)

# The same weights for other runtimes, which would still be dense, and what training leaves behind.
STALE = (
    "*.onnx", "*.onnx_data", "*.onnx.data", "*.gguf", "*.ggml", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.ckpt*",
    "*.mlmodel", "*.mlpackage/*", "*.keras", "*.nemo", "*.engine", "onnx/*", "openvino/*", "openvino_*", "coreml/*",
    "original/*", "metal/*", "consolidated*", "model.pt", "model.pth", "pytorch_model*.bin*", "model.safetensors*",
    "model.[bf]*[0-9].safetensors*",
    "model-*-of-*", "checkpoint-*/*", "global_step*/*", "runs/*", "logs/*", "wandb/*", "unfinished/*", "*__pycache__/*",
    "*.log", "*tfevents*", "optimizer.*", "scheduler.pt", "scaler.pt", "rng_state*", "training_args.*",
    "trainer_state.json", "*.jsonl", "*.parquet", "*.arrow", "*.ipynb",
)  # fmt: skip


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers takes the weights from."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if shards := _json(folder / f"{name}.index.json", dict).get("weight_map"):
            return [folder / shard for shard in sorted(set(shards.values()))]
    return sorted(folder.glob("*.safetensors"))


def copy_companions(source: Path, folder: Path) -> None:
    """Copies all that `folder` does not have yet, but for stale weights and whatever is hidden, secret or private."""
    modules, weights, stale = module_folders(source), weight_files(source), set()
    for name in _files(source, folder):
        if (folder / name).exists() or source / name in weights or fnmatchcase(str(name), "*model*.index.json"):
            continue
        if name.parts[0] not in modules and _is_stale(source, name):
            stale.add(name.parts[0])
        elif reason := why_private(source, name):
            _log.warning(f"{name} is not copied: {reason}.")
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
            blank_credentials(folder / name)
            for part in (name, *name.parents[:-1]):
                restrict(folder / part, [source / part])
    if stale:
        _log.info(f"Not copied, as other weights or the remains of training: {', '.join(sorted(stale))}.")


def module_folders(source: Path) -> set[str]:
    """The folders of a sentence-transformers pipeline."""
    modules = (module for module in _json(source / "modules.json", list) if isinstance(module, dict))
    return {part for module in modules for part in Path(str(module.get("path", ""))).parts[:1]}


def _json(path: Path, kind: type) -> Any:
    """The file's content, or an empty `kind` if it has none of that kind."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        found = None
    return found if isinstance(found, kind) else kind()


def _files(source: Path, folder: Path) -> Iterator[Path]:
    """The names of all files that are not hidden. The new folder may lie inside the source."""
    for root, folders, files in os.walk(source, followlinks=True):
        here, inner = Path(root).relative_to(source), sorted(folders)
        folders.clear()
        for name in inner:
            if name.startswith(".") or folder.resolve().is_relative_to(Path(root, name).resolve()):
                continue
            if Path(root, name).is_symlink() and str(here / name) not in module_folders(source):
                _log.warning(f"{here / name} is not copied: it is a link to a folder.")
            else:
                folders.append(name)
        yield from (here / name for name in sorted(files) if not name.startswith(".") and Path(root, name).is_file())


def _is_stale(source: Path, name: Path) -> bool:
    """Also true inside a folder with another version of this model, such as an earlier pruning."""
    *inner, ours = (_json(source / parent / "config.json", dict).get("model_type") for parent in name.parents)
    return (ours is not None and ours in inner) or any(fnmatchcase(name.as_posix().lower(), each) for each in STALE)
