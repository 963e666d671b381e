"""Keeps secrets out of a model's copy, and keeps the copy as private as the model."""

from __future__ import annotations

import logging
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

_log = logging.getLogger(__name__)

# What loaders look for by name, and the papers that must stay with a model.
_VOCABULARY = re.compile(r"(.*[-_.])?vocab(\..*)?|(tokenizer|tekken)\.json|merges\.txt|.*\.(model|spm|tiktoken|codes)")
_ESSENTIAL = re.compile(
    rf"{_VOCABULARY.pattern}|(tokenizer_|generation_|adapter_|sentence_\w+_|\w*processor_)?config\.json"
    r"|(special_tokens_map|added_tokens|modules|config_sentence_transformers|chat_template|spmul)\.json|.*\.jinja"
    r"|tokenizer\.model.*|.*\.safetensors|pytorch_model\.bin|(readme|licen[cs]e|notice)(\.(md|txt|rst))?"
)
_SECRET_NAME = re.compile(
    r"(?<![a-z])((hf|api|auth|access|hub).?token|(api|access|private|ssh).?keys?|o?auth|netrc|env|cookies?)(?![a-z])"
    r"|(?<![a-z])(token|key)(\.|$)|^(tokens|keys)(\.|$)"
    r"|secret|credential|passw|(hf|api|auth|access|stored).tokens|service.?account|id_(rsa|dsa|ecdsa|ed25519)"
    r"|\.(pem|p12|pfx|jks|kdbx)$"
)
# The access tokens of Hugging Face, GitHub, OpenAI and AWS, private keys, and the login in a URL.
_CREDENTIAL = re.compile(
    rb"\b(hf_(?!(?i:x){30})[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-(proj-|ant-)[\w-]{32,}|sk-[A-Za-z0-9]{32,}|AKIA[A-Z0-9]{16})"
    rb"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]*|(?<=://)[^/\s:@\"]+:[^/\s@\"]+@"
)
# Any other service's key: a long run of letters and digits, under a name that says what it is.
_NAMED_KEY = re.compile(
    rb"""(?i)((?:api.?key|secret|password|(?:auth|access|api).?token)["']?\s*[:=]\s*["']?)[\w-]*[a-z0-9]{20}[\w-]*"""
)
_SECRET_SETTING = re.compile(
    rb"""(?im)((api|secret|access|private).?key|secret|password|(hf|hub|auth|access|api).?token|(^|["'])token)"""
    rb"""["']?\s*[:=]\s*["']?[\w/+-]{5}"""
)
_BINARY_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".png", ".jpg", ".jpeg", ".gif", ".pdf")
_LARGEST_TEXT = 64 << 20
_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH


def why_private(source: Path, name: Path) -> str | None:
    """Why a file of the model's folder must not be copied. One that a loader needs is copied even if it is private."""
    path, config = source / name, source / "config.json"
    target = path.resolve()
    names = {part.lower() for part in (*name.parts, target.name)}
    if any(part.startswith(".") or _SECRET_NAME.search(part) for part in names if not _ESSENTIAL.fullmatch(part)):
        return "its name suggests a secret"
    if _ESSENTIAL.fullmatch(name.name.lower()):
        return None
    # The hub's cache links each file to a blob, as it does the config.
    if not any(target.is_relative_to(home) for home in (source.resolve(), config.resolve().parent)):
        return "it is a link that leads out of the model's folder"
    readers = config.stat().st_mode & source.stat().st_mode & _READ_BY_OTHERS
    is_private = readers and not all((source / part).stat().st_mode & readers for part in (name, *name.parents))
    if is_private or not os.access(path, os.R_OK):
        return "it is more private than the model"
    if _is_text(path) and path.suffix != ".py":  # Code names such settings without holding them.
        data = path.read_bytes()
        return "it seems to hold a secret" if _CREDENTIAL.search(data) or _SECRET_SETTING.search(data) else None
    return None


def blank_credentials(path: Path) -> None:
    """Old releases of transformers saved a login's token in configs, and people paste theirs into code and cards."""
    if _is_text(path):
        data, count = _CREDENTIAL.subn(b"", path.read_bytes())
        data, named = _NAMED_KEY.subn(rb"\1", data)
        if count or named:
            path.write_bytes(data)
            _log.warning(f"{path.name} holds an access token or a key, which its copy leaves out.")


def _is_text(path: Path) -> bool:
    """A vocabulary does not count: it may hold any string, and must not change."""
    is_data = path.suffix.lower() in _BINARY_SUFFIXES or _VOCABULARY.fullmatch(path.name.lower())
    return not is_data and path.stat().st_size <= _LARGEST_TEXT


def restrict(path: Path, originals: Iterable[Path]) -> None:
    """Takes from `path` each permission that one of `originals` does not give. A folder stays open to its owner."""
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    for original in map(Path.stat, originals):
        owner = stat.S_IRWXU | stat.S_ISGID | stat.S_ISVTX if path.is_dir() else original.st_mode & stat.S_IRWXU
        others = original.st_mode & stat.S_IRWXO
        # To the original, the members of another group were merely others.
        group = original.st_mode & stat.S_IRWXG if original.st_gid == status.st_gid else others << 3
        mode &= owner | group | others
    if mode != stat.S_IMODE(status.st_mode):
        path.chmod(mode)
