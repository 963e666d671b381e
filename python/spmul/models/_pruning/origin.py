"""Where a model comes from and goes to. Pruning works on a copy, so a failure leaves a model in memory as it was."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from spmul._core.errors import ArgumentError, Error
from spmul.models._data import read_processor
from spmul.models._folder import original_name, save_model, whole_folder
from spmul.models._load import read_model
from spmul.models._placement import shallow_copy
from spmul.models._pruning.blocks import parameters_of
from spmul.models._resuming import file_stamps, fingerprint
from spmul.models._source import Source, takes_images
from spmul.torch import SparseLinear
from spmul.torch._stacks import layer_named

_log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
_MERGE_ADAPTER = "merge it first, with PEFT's merge_and_unload()"


@dataclass(frozen=True, kw_only=True)
class Origin:
    network: Any
    """The copy to work on, which is on the host."""
    folder: Path | None
    """Where its other files are."""
    original: str | None
    """What to record as the dense model."""
    tokenizer: Any
    """The caller's own."""
    in_memory: bool = False

    def processor(self) -> Any:
        """The tokenizer, or a vision model's image processor."""
        if self.tokenizer is not None:  # A text-and-vision model's processor holds both.
            return getattr(
                self.tokenizer, "image_processor" if takes_images(self.network) else "tokenizer", self.tokenizer
            )
        if self.folder is None:
            raise ArgumentError("the model has no folder; give its tokenizer, or its image processor, as `tokenizer`")
        return read_processor(self.network, self.folder)

    def stamp(self) -> object:
        """Tells, on resuming, that the dense weights have changed."""
        if self.in_memory or self.folder is None:
            return fingerprint(self.network.state_dict().values())
        return file_stamps(self.folder)

    def save(self, out: Path, record: Mapping[str, object]) -> None:
        notes = {"original": self.original, **record}
        save_model(self.network, out, self.folder, notes, self.tokenizer, is_changed=self.original is None)


def origin_of(model: Any, dtype: torch.dtype | None, tokenizer: Any, *, in_place: bool) -> Origin:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise ArgumentError(f"tokenizer is a {type(tokenizer).__name__}; expected one of transformers")
    if isinstance(model, str | os.PathLike):
        if in_place:
            raise ArgumentError("out is missing; only a model in memory can be pruned in place")
        return _from_folder(model, dtype, tokenizer)
    network, folder = _host_copy(model, dtype), None
    if model.name_or_path and (tokenizer is None or not in_place):
        with contextlib.suppress(Error):  # It may be gone.
            folder = whole_folder(model.name_or_path)
    original = None if in_place else _original(model, folder)
    return Origin(network=network, folder=folder, original=original, tokenizer=tokenizer, in_memory=True)


def _from_folder(model: Source, dtype: torch.dtype | None, tokenizer: Any) -> Origin:
    folder = whole_folder(model)
    if (folder / "adapter_config.json").is_file():
        raise ArgumentError(f"{model} holds an adapter; {_MERGE_ADAPTER}")
    network = read_model(folder, _HOST, dtype, pack=False).requires_grad_(False)
    return Origin(network=network, folder=folder, original=original_name(model, folder), tokenizer=tokenizer)


def _host_copy(model: Any, dtype: torch.dtype | None) -> Any:
    """It shares the memory of all that is on the host and has the right type already."""
    kind = type(model).__name__
    if any(hasattr(module, "lora_A") or hasattr(module, "peft_type") for module in getattr(model, "modules", tuple)()):
        raise ArgumentError(f"the {kind} has an adapter; {_MERGE_ADAPTER}")
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(f"model is a {kind}; expected a transformers model, a folder or the name of a hub model")
    if any(isinstance(module, SparseLinear) for module in model.modules()):
        raise ArgumentError(f"the {kind} has 2:4 layers already; save it, and give its folder")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ArgumentError(f"the {kind} is quantized; expected 16- or 32-bit weights")
    if any(each.is_meta for each in model.parameters()) or any(hasattr(each, "_hf_hook") for each in model.modules()):
        raise ArgumentError(f"the {kind}'s weights are not all on one device; load it without a device_map")
    copied = shallow_copy(model).cpu()
    _cast(copied, dtype)
    if copied.config._attn_implementation not in (None, "eager", "sdpa"):  # The others need a GPU and 16 bits.
        copied.set_attn_implementation("sdpa" if copied._supports_sdpa else "eager")
    return copied


def _cast(model: Any, dtype: torch.dtype | None) -> None:
    """Leaves buffers alone, as loading does: rotary frequencies need all their bits."""
    if dtype is not None:
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(dtype)
        model.config.dtype = dtype


def _original(model: Any, folder: Path | None) -> str | None:
    """The folder's name, unless the model has changed since it was loaded. Else a stranger would become its teacher."""
    if folder is not None:
        with contextlib.suppress(Error):
            stored = read_model(folder, _HOST, None, pack=False)
            ours, theirs = model.state_dict(), stored.state_dict()
            is_alike = type(stored) is type(model) and ours.keys() == theirs.keys()
            if is_alike and all(torch.equal(each.cpu(), theirs[name].to(each.dtype)) for name, each in ours.items()):
                return original_name(model.name_or_path, folder)
    _log.info("The model is in no folder as it is now, so eval will need --original, and recover --teacher.")
    return None


def take_layers(model: Any, pruned: Any, names: Iterable[str], dtype: torch.dtype | None) -> None:
    """Gives `model` the named layers' new weights and biases, and the new type."""
    for name in names:
        both = (parameters_of(layer_named(each, name), name).values() for each in (model, pruned))
        for ours, theirs in zip(*both, strict=True):
            ours.data = theirs.detach().to(ours.device)
    _cast(model, dtype)
