"""Finds a checkpoint by its path or by its name on Hugging Face."""

import re
from collections.abc import Sequence
from pathlib import Path

from spmul._core.errors import ArgumentError, Error
from spmul._core.extras import require


class OfflineError(Error, ConnectionError):
    """The hub cannot be reached, and the model is not in its cache."""


def find_checkpoint(model: str, files: Sequence[str] = ("config.json", "model*.safetensors*")) -> Path:
    """The file or folder that `model` names. A model on the hub is downloaded first, as far as `files` says."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) or model.endswith((".safetensors", ".json")):
        raise ArgumentError(f"there is no file or folder {model}")
    hub = require("huggingface_hub", f"{model} is not a folder, and downloading it")
    errors = require("huggingface_hub.errors", "downloading")
    try:
        return Path(hub.snapshot_download(model, allow_patterns=list(files), ignore_patterns="*/*"))
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError) as error:
        raise OfflineError(f"{model} is not a folder, and Hugging Face cannot be reached") from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        reason = str(error).splitlines()[0]
        raise ArgumentError(f"{model} is not a folder, and Hugging Face does not give it: {reason}") from error
