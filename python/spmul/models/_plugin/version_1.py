"""Keeps `from_pretrained` from filling a version 1 folder, or a published `sparse-24-bitmask` one, with random weights.

Such a folder has `P.compressed` or `P.levels` in place of `P.weight`, and transformers only warns of a missing tensor.
"""

import functools
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from spmul._core.errors import FormatError
from spmul._io.model_folder import VERSION_1_FORMATS
from spmul.models._plugin.quantizer import SpmulConfig
from spmul.models._source import check_compression

_METHOD = "compressed-tensors"


def _take_packed_folders() -> None:
    """Their config names compressed-tensors, which has dropped the format and ignores `sparsity_config`."""

    class Config(AUTO_QUANTIZATION_CONFIG_MAPPING[_METHOD]):
        @classmethod
        def from_dict(cls, note: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            if (note.get("sparsity_config") or {}).get("format") not in VERSION_1_FORMATS:
                return cls.__base__.from_dict(note, *args, **kwargs)  # type: ignore[union-attr]
            check_compression(note, "the model")
            return SpmulConfig({})

    AUTO_QUANTIZATION_CONFIG_MAPPING[_METHOD] = Config


def _refuse_unmarked_folders() -> None:
    """With no note in the config no quantizer runs, so only the names that were left over can tell."""
    from_pretrained = PreTrainedModel.from_pretrained.__func__

    @functools.wraps(from_pretrained)
    def checked(cls: Any, /, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, found = from_pretrained(cls, *args, output_loading_info=True, **kwargs)
        if misshapen := vars(model).pop("_misshapen", None):  # The quantizer leaves these.
            name, given, expected = min(misshapen)
            if not kwargs.get("ignore_mismatched_sizes"):
                raise FormatError(f"'{name}' has shape {tuple(given)}, but the config asks for {tuple(expected)}")
            found["mismatched_keys"] = {*found["mismatched_keys"], *misshapen}
        lacks_weights = any(name.endswith(".weight") for name in found["missing_keys"])
        if lacks_weights and any(name.endswith((".compressed", ".levels")) for name in found["unexpected_keys"]):
            raise FormatError(
                f"{model.name_or_path} holds packed 2:4 weights that its config does not mention; "
                "open it with spmul.models.load, or rewrite it with spmul convert"
            )
        return (model, found) if output_loading_info else model

    PreTrainedModel.from_pretrained = classmethod(checked)


def register() -> None:
    _take_packed_folders()
    _refuse_unmarked_folders()
