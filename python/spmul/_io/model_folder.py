"""Version 2 of model folders: what `config.json` says of the 2:4 layers, and the tensors that each of them has.

    "quantization_config": {"quant_method": "spmul", "version": 2, "groups": [
        {"in_features": 4096, "layers": ["model.layers.0.mlp.up_proj"]},
        {"in_features": 4096, "quantize": "int8", "layers": [...]},
        {"in_features": 14336, "bits": 4, "group_size": 128, "layers": [...]}]}

A layer P is named as its tensors are in the files. One that no group names is dense. Every tensor has a row for each
output, a Conv1D's too, so a loader can shard or fuse layers by slicing.

    P.weight        the kept values, or the levels, as `formats` lays them out
    P.bitmask       as in `formats.two_four`
    P.weight_scale  with `quantize`, float32 [out, 1]; with `bits`, 16-bit [out, ceil(in / group_size)]

`P.weight` is narrower than the dense weight. That is what stops transformers when spmul is not there: it only warns of
an unknown `quant_method` or a missing tensor, and goes on with random weights.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from spmul._core.arrays import Array, Type
from spmul._core.errors import ArgumentError, FormatError
from spmul._structured.formats import Format, format_of, two_four
from spmul._structured.formats.base import check_part
from spmul._structured.formats.quantized import SCALE_TYPES

METHOD = "spmul"
VERSION = 2
VERSION_1_FORMATS = ("sparse-24-bitmask", "spmul-24-levels")
"""What the `sparsity_config` of an older or a published folder calls its packed weights."""
WEIGHT, BITMASK, SCALE = "weight", "bitmask", "weight_scale"
MIN_INPUTS = 3
"""With fewer inputs, `P.weight` would have the dense weight's shape. Such a layer is stored dense."""

FLOAT_TYPES = (Type.float16, Type.bfloat16, Type.float32)
EIGHT_BIT_TYPES = ("int8", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Form:
    """How a layer is stored. The options are those of `sparsify`, with a type's name for `quantize`."""

    in_features: int
    quantize: str | None = None
    bits: int | None = None
    group_size: int | None = None
    """None is one scale a row."""

    def __post_init__(self) -> None:
        if type(self.in_features) is not int or self.in_features < MIN_INPUTS:
            raise ArgumentError(f"in_features is {self.in_features!r}; expected {MIN_INPUTS} or more")
        if self.quantize not in (None, *EIGHT_BIT_TYPES):
            raise ArgumentError(f"quantize is {self.quantize!r}; expected one of {', '.join(EIGHT_BIT_TYPES)}")
        if self.quantization.bits and self.quantize:
            raise ArgumentError("it has both quantize and bits; expected at most one of them")
        if self.group_size is not None and self.bits is None:
            raise ArgumentError("it has a group_size but no bits")

    @property
    def quantization(self) -> Format:
        return format_of(self.bits, self.group_size)

    def parts(self, out_features: int) -> dict[str, tuple[tuple[Type, ...], tuple[int, ...]]]:
        """The types that each of a layer's tensors may have, and its shape."""
        shape = (out_features, self.in_features)
        bitmask = (Type.uint8,), two_four.bitmask_shape(shape)
        if self.bits:
            described = self.quantization.describe(shape, Type.float16)
            (element, levels), (_, scales) = described["levels"], described["scales"]
            return {WEIGHT: ((element,), levels), BITMASK: bitmask, SCALE: (SCALE_TYPES, scales)}
        values = two_four.compressed_shape(shape)
        if self.quantize:
            scale = (Type.float32,), (out_features, 1)
            return {WEIGHT: ((Type[self.quantize],), values), BITMASK: bitmask, SCALE: scale}
        return {WEIGHT: (FLOAT_TYPES, values), BITMASK: bitmask}

    def check(self, layer: str, tensors: Mapping[str, Array]) -> int:
        """Checks a layer's tensors by their `dtype` and `shape` alone, and gives its number of outputs."""
        two_four.require_parts(f"{layer}.", tensors, list(self.parts(0)))
        out_features: int = next(iter(tensors[f"{layer}.{WEIGHT}"].shape), 0)
        reason = f", since the config gives the layer {json.dumps(self._options())}"
        for part, (types, shape) in self.parts(out_features).items():
            check_part(f"{layer}.{part}", tensors[f"{layer}.{part}"], types, shape, reason)
        return out_features

    def _options(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def describe(layers: Mapping[str, Form]) -> dict[str, Any]:
    """The `quantization_config` of a folder with these layers."""
    names: dict[Form, list[str]] = defaultdict(list)
    for name, form in layers.items():
        names[form].append(name)
    groups = [{**form._options(), "layers": members} for form, members in names.items()]
    return {"quant_method": METHOD, "version": VERSION, "groups": groups}


def parse(description: Mapping[str, Any]) -> dict[str, Form]:
    """The layers that a `quantization_config` names. An option that this release does not know is refused."""
    version, groups = description.get("version"), description.get("groups")
    if version != VERSION:
        advice = "; install a later one" if isinstance(version, int) and version > VERSION else ""
        raise FormatError(
            f"the model folder has format version {version!r}, but this spmul reads up to {VERSION}{advice}"
        )
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise FormatError(f"quantization_config has the groups {groups!r}; expected a list of objects")
    layers: dict[str, Form] = {}
    for group in groups:
        options = dict(group)
        names = options.pop("layers", None)
        try:
            form = Form(**options)
        except (ArgumentError, TypeError) as error:
            raise FormatError(f"quantization_config has a group with {options}: {error}") from None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise FormatError(f"quantization_config has a group with the layers {names!r}; expected a list of names")
        for name in names:
            if layers.setdefault(name, form) != form:
                raise FormatError(f"quantization_config has the layer '{name}' in two groups")
    return layers


def read(folder: Path) -> dict[str, Form]:
    """The layers that a folder's config names: none if it has no config, or one that is not spmul's."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes()) if path.is_file() else None
        description = config.get("quantization_config") if isinstance(config, dict) else None
        is_ours = isinstance(description, dict) and description.get("quant_method") == METHOD
        return parse(description or {}) if is_ours else {}
    except ValueError as error:
        raise FormatError(f"{path}: {error}") from None
