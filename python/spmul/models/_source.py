"""Finds a model's folder, and reads everything in it but the weights. No code from the folder is run."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers

from spmul._core.errors import ArgumentError, Error, FormatError
from spmul._io.hub import find_checkpoint
from spmul._io.model_folder import METHOD, VERSION_1_FORMATS

Source = str | os.PathLike[str]

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*", "NOTICE*"]
_READABLE_FORMATS = (None, "dense", "int-quantized", "float-quantized", "naive-quantized", *VERSION_1_FORMATS)


def folder_of(model: Source, revision: str | None = None) -> Path:
    """The folder itself, or the local copy of a hub model, downloaded if need be."""
    if not isinstance(model, str | os.PathLike):
        raise ArgumentError(f"model is a {type(model).__name__}; expected a folder or the name of a hub model")
    if not isinstance(model, str) and not Path(model).expanduser().exists():
        raise ArgumentError(f"there is no file or folder {model}")
    folder = find_checkpoint(os.fspath(model), [*_SMALL_FILES, "model*.safetensors"], revision=revision)
    if not has_safetensors(folder):
        folder = find_checkpoint(os.fspath(model), ["pytorch_model*.bin"], revision=revision)
    if not (folder / "config.json").is_file():
        raise ArgumentError(f"model is {model}; expected a folder that holds a config.json")
    return folder


def has_safetensors(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


@contextlib.contextmanager
def reading(what: str, folder: Path) -> Iterator[None]:
    """Keeps transformers quiet, and turns the many classes that it raises for a bad file into one."""
    try:
        with quietly():
            yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"cannot read the {what} in {folder}: {error}") from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    log = transformers.utils.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()


def read_config(folder: Path) -> Any:
    """The config of the dense model: without its notes on compression, which are checked."""
    with reading("config", folder):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _drop_notes(config, folder)
    # transformers would build a model with no blocks, and fail only when it runs.
    if isinstance(blocks := getattr(config, "num_hidden_layers", None), int) and blocks < 0:
        raise FormatError(f"{folder}: the config asks for {blocks} hidden layers; expected at least 0")
    return config


def _drop_notes(config: Any, folder: Path) -> None:
    for key in ("quantization_config", "compression_config"):
        check_compression(vars(config).pop(key, None) or {}, folder)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _drop_notes(part, folder)


def check_compression(note: Mapping[str, Any], what: object) -> None:
    method = note.get("quant_method", "compressed-tensors")
    formats = note.get("format"), (note.get("sparsity_config") or {}).get("format")
    unknown = [name for name in formats if name not in _READABLE_FORMATS]
    if method not in ("compressed-tensors", METHOD) or unknown or note.get("transform_config"):
        kind = unknown[0] if unknown else method
        raise FormatError(f"{what} is compressed as {kind!r}; expected dense or 'sparse-24-bitmask' weights")


def model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, with its head."""
    # Early checkpoints say "LLaMA". `dir` of this module takes time in the square of its thousands of names.
    spellings = {name.lower(): name for name in transformers.__all__}
    for name in config.architectures or ():
        found: Any = getattr(transformers, spellings.get(name.lower(), name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            # sentence-transformers pools the base model's states, whatever head the config still names.
            has_head = "For" in name or "LMHead" in name
            is_pooled = has_head and any(Path(config.name_or_path).glob("*_Pooling/config.json"))
            return transformers.MODEL_MAPPING[type(config)] if is_pooled else found
    raise FormatError(f"the config's architectures are {config.architectures}; expected a model class of transformers")


def check_sizes(role: str, other: Any, model: Any) -> None:
    """Whether another model's outputs can be compared with this one's."""
    sizes = ["vocab_size"] if is_language_model(model) else ["vocab_size", "hidden_size", "num_labels", "image_size"]
    for size in sizes:
        theirs, ours = (getattr(each.config.get_text_config(), size, None) for each in (other, model))
        if theirs != ours:
            raise ArgumentError(f"the {role}'s {size} is {theirs}; expected {ours}, as the model has")


def is_language_model(model: Any) -> bool:
    """Whether it predicts the next token."""
    return bool(model.can_generate()) and not model.config.is_encoder_decoder and not takes_images(model)


def takes_images(model: Any) -> bool:
    return bool(model.main_input_name == "pixel_values")


def read_tokenizer(folder: Path) -> Any:
    with reading("tokenizer", folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # With its files missing, transformers makes a tokenizer that has only the special tokens.
    if not any((folder / name).is_file() for name in ("tokenizer.json", *tokenizer.vocab_files_names.values())):
        raise FormatError(f"{folder} has no tokenizer, and text needs one")
    if not tokenizer.chat_template and (path := folder / "chat_template.json").is_file():
        with reading("chat template", folder):  # Older text-and-vision models keep it there, for their processor.
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
    return tokenizer


def read_image_processor(folder: Path) -> Any:
    # In transformers 5.17, the name at the top level asks for torchvision, which the class itself does not need.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with reading("image processor", folder):
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
