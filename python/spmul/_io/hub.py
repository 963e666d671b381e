"""Finds a checkpoint by its path or by its name on Hugging Face."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from spmul._core.errors import ArgumentError, Error


class OfflineError(Error, ConnectionError):
    """The hub cannot be reached, and what was asked for is not in its cache."""


@contextmanager
def asking_the_hub(name: str) -> Iterator[None]:
    """Turns a failed download into an `ArgumentError` or an `OfflineError`, with the hub's whole reason."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Each release of the client has another HTTP library, whose errors it passes on.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise  # The cache's disk is at fault.
        # The client reports a lost connection, and some refusals such as 403 and 429, as a miss in its cache.
        cause = (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error
        reason = " ".join(str(cause).split())
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else 0
        if status == 401:  # The hub answers a misspelt name so too, to keep private names secret.
            reason = f"it is not found, or needs a login (hf auth login). {reason}"
        if 400 <= status < 500 or isinstance(cause, HFValidationError):
            raise ArgumentError(f"{name} is not a folder, and Hugging Face does not give it: {reason}") from error
        raise OfflineError(f"{name} is not a folder, and Hugging Face cannot be reached: {reason}") from error


def find_checkpoint(
    model: str,
    files: Sequence[str] = ("config.json", "model*.safetensors*"),
    ignore: Sequence[str] = ("*/*",),
    *,
    revision: str | None = None,
) -> Path:
    """The file or folder that `model` names. A hub model's `files` are downloaded first, but for those in `ignore`."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) or model.endswith((".safetensors", ".json")):
        raise ArgumentError(f"there is no file or folder {model}")
    from huggingface_hub import snapshot_download

    with asking_the_hub(model):
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=list(files), ignore_patterns=list(ignore))
        )
