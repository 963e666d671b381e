"""Writes a model's new folder, with all that belonged to the old one."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from spmul._core.errors import ArgumentError
from spmul._io.hub import OfflineError, find_checkpoint
from spmul.models._companions import STALE, copy_companions, module_folders, weight_files
from spmul.models._privacy import blank_credentials, restrict
from spmul.models._save import write_weights
from spmul.models._source import Source, folder_of
from spmul.models._unloaded import add_unloaded_tensors

_log = logging.getLogger(__name__)

UNFINISHED = "unfinished"
_RECORD = "spmul.json"


def whole_folder(model: Source) -> Path:
    """As `folder_of`, but of a hub model it also downloads all that a copy must keep."""
    folder = folder_of(model)
    if not Path(model).expanduser().exists():
        try:
            find_checkpoint(os.fspath(model), ["*"], [*STALE, ".*"])
        except OfflineError as error:
            if module_folders(folder) and not any(map(Path.is_dir, folder.iterdir())):
                raise  # An embedding model is another model without its pooling.
            _log.warning(f"Only the files of {model} that are in the cache will be copied. {error}")
    return folder


def recorded_original(folder: Path) -> str | None:
    """The dense model that this one was made from, if it says."""
    original = read_record(folder).get("original")
    return original if isinstance(original, str) else None


def read_record(folder: Path) -> dict[str, Any]:
    """Where the model came from and how it was pruned; empty for a folder that spmul did not write."""
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def original_name(model: Source, source: Path) -> str:
    """What to record as the original of a model made from `model`, whose folder is `source`."""
    return recorded_original(source) or str(source.resolve() if Path(model).expanduser().exists() else model)


def check_output(out: Path, marker: str | None = None) -> None:
    """Only a new or empty folder may be written to, or an interrupted run's, which has `marker` in UNFINISHED."""
    is_resumed = marker is not None and (out / UNFINISHED / marker).is_file()
    is_empty = out.is_dir() and all(path.name == UNFINISHED and not any(path.iterdir()) for path in out.iterdir())
    if out.exists() and not (is_empty or is_resumed):
        raise ArgumentError(f"out is {out}, which already holds something; expected a new or empty folder")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ArgumentError(f"out is {out}, but {nearest} is not a folder that can be written to")


def unfinished_folder(out: Path) -> Path:
    """Makes the place for a run's checkpoints. They hold weights, so it is its owner's alone."""
    out.mkdir(parents=True, exist_ok=True)
    (out / UNFINISHED).mkdir(mode=0o700, exist_ok=True)
    return out / UNFINISHED


@contextlib.contextmanager
def drafting(out: Path, source: Path | None) -> Iterator[Path]:
    """Yields a folder for the weights and the config. Then it adds the other files of `source`, and moves all to `out`.

    `out` is no model until the config moves, which is last. Success removes UNFINISHED, and failure only the draft.
    """
    draft = unfinished_folder(out) / "model"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        _protect(draft, source)
        if source is not None:
            copy_companions(source, draft)
            if out.stat().st_uid == os.geteuid():
                restrict(out, [source])
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            shutil.rmtree(out / path.name, ignore_errors=True)  # An interrupted move may have left it.
            path.replace(out / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(out / UNFINISHED)


def _protect(draft: Path, source: Path | None) -> None:
    """Gives the new files no secret, and no more permissions than the files that they replace."""
    for path in filter(Path.is_file, draft.iterdir()):
        blank_credentials(path)
    for path in draft.glob("*.safetensors"):  # safetensors makes them private, whatever the umask says.
        shutil.copymode(draft / "config.json", path)
    if source is not None:
        for path in filter(Path.is_file, draft.iterdir()):
            old = source / path.name if (source / path.name).exists() else source / "config.json"
            restrict(path, weight_files(source) if path.suffix == ".safetensors" else [old])


def save_model(
    model: Any,
    out: Path,
    source: Path | None,
    record: Mapping[str, object],
    tokenizer: Any = None,
    *,
    is_changed: bool = False,
    add_files: Callable[[Path], object] = lambda draft: None,
) -> None:
    """Writes `model`, which was read from `source`, and may since have been changed in memory.

    A `tokenizer`, or a processor, takes the place of that folder's.
    """
    with drafting(out, source) as draft:
        write_weights(model, draft)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        if source is not None and not is_changed:  # What it lacks may have been removed on purpose.
            add_unloaded_tensors(model, source, draft)
        add_files(draft)
        (draft / _RECORD).write_text(json.dumps(record, indent=2) + "\n")
