"""`load`: `from_pretrained` for any folder with 2:4 weights, with an error for whatever would be left random."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from spmul._core.errors import FormatError
from spmul._io import model_folder
from spmul._io.paths import accessing
from spmul._io.safetensors_file import read_headers
from spmul.models import _source
from spmul.models._options import Device, DType, device_named, type_named
from spmul.models._plugin.quantizer import SpmulConfig
from spmul.torch import SparseLinear, sparsify


def load(
    model: _source.Source,
    *,
    device: Device = "cpu",
    dtype: DType = None,
    trainable: bool = False,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """Returns the transformers model in a folder or on the hub, with a `SparseLinear` for each 2:4 layer.

    It reads packed folders of every version, `sparse-24-bitmask` checkpoints, and dense ones with 2:4 zeros. Of the
    2:4 weights in safetensors files, only one is dense at a time.

    Args:
        model: A folder or a hub name.
        device: None means the GPU, if there is one.
        dtype: The floating-point type, by default the checkpoint's.
        trainable: Gives each 2:4 layer a dense weight and a fixed mask, for fine-tuning.
        revision: A hub model's branch, tag or commit.
        options: Further arguments of `from_pretrained`, such as `attn_implementation`.
    """
    where, float_type = device_named(device), type_named(dtype)
    network = read_model(_source.folder_of(model, revision), where, float_type, pack=True, **options)
    rounded = [bool(layer.quantized or layer.bits) for layer in network.modules() if isinstance(layer, SparseLinear)]
    if not rounded:
        warnings.warn(f"{model} has no 2:4 layer, so it runs dense; spmul prune makes such layers", stacklevel=2)
    elif trainable:
        if any(rounded):
            warnings.warn(
                f"{sum(rounded)} quantized layers train, and are saved, in {network.dtype}; "
                "sparsify can quantize them again, and spmul recover trains them as they are",
                stacklevel=2,
            )
        sparsify(network, trainable=True)
    return network


def read_model(folder: Path, device: torch.device, dtype: torch.dtype | None, *, pack: bool, **options: Any) -> Any:
    """Without `pack`, every layer is dense."""
    config = _source.read_config(folder)
    config.update({name: options.pop(name) for name in list(options) if hasattr(config, name)})
    if not _source.has_safetensors(folder):
        model = _from_pretrained(folder, config, dtype, **options)
        if pack:
            sparsify(model)
        return model if "device_map" in options else model.to(device)
    with accessing(folder):
        files = [header.path for header in read_headers(folder)]
    config.transformers_weights = str(files[0].relative_to(folder))  # It would look only for its usual names.
    quantization = SpmulConfig(model_folder.read(folder), files, pack=pack)
    model = _from_pretrained(
        folder, config, dtype, quantization_config=quantization, **{"device_map": device} | options
    )
    del model.config.transformers_weights
    return model


def _from_pretrained(folder: Path, config: Any, dtype: torch.dtype | None, **options: Any) -> Any:
    may_differ = options.pop("ignore_mismatched_sizes", False)
    with _source.reading("weights", folder):
        model, notes = _source.model_class(config).from_pretrained(
            str(folder), config=config, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    if missing := sorted(notes["missing_keys"]):
        raise FormatError(f"{folder} lacks {len(missing)} of the model's tensors, such as '{missing[0]}'")
    if notes["mismatched_keys"] and not may_differ:
        name, given, expected = min(notes["mismatched_keys"])
        raise FormatError(f"{folder}: '{name}' has shape {tuple(given)}, but the config asks for {tuple(expected)}")
    if unused := sorted(name for name in notes["unexpected_keys"] if not name.endswith(("_scale", "_zero_point"))):
        warnings.warn(
            f"the model has no use for {len(unused)} tensors of {folder}, such as '{unused[0]}'", stacklevel=4
        )
    if model.can_generate() and (folder / "generation_config.json").is_file():
        with _source.reading("generation config", folder):  # `from_pretrained` passes over a damaged one.
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model
