"""The safetensors container: a length, a JSON header and raw little-endian bytes.

The `safetensors` package cannot give bf16 or fp8 to NumPy, and does not say which tensor of a damaged file is at fault.
"""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmul._core.errors import FormatError
from spmul._io.atomic import replacing

# The file's code for each type, with the name that array libraries use and the width in bits.
_TYPES = {
    "BOOL": ("bool", 8),
    "I8": ("int8", 8),
    "I16": ("int16", 16),
    "I32": ("int32", 32),
    "I64": ("int64", 64),
    "U8": ("uint8", 8),
    "U16": ("uint16", 16),
    "U32": ("uint32", 32),
    "U64": ("uint64", 64),
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F32": ("float32", 32),
    "F64": ("float64", 64),
    "C64": ("complex64", 64),
}
_CODES = {name: code for code, (name, _) in _TYPES.items()}
BITS = dict(_TYPES.values())

METADATA_KEY = "__metadata__"
_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000
_MOST_DIMENSIONS = 32


@dataclass(frozen=True)
class Spec:
    """A tensor's type, by the name that array libraries use, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return -(-math.prod(self.shape) * BITS[self.dtype] // 8)


@dataclass(frozen=True)
class Entry(Spec):
    """A tensor that a file was checked to hold."""

    name: str
    path: Path
    offset: int

    def read(self) -> NDArray[np.uint8]:
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if data.size != self.nbytes:
            raise FormatError(f"{self.path} was cut short while tensor '{self.name}' was being read")
        return data


@dataclass(frozen=True)
class Header:
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    """Parses a JSON object. A repeated key is an error, since it would hide the first value."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"'{key}' appears twice")
            result[key] = value
        return result

    try:
        parsed = json.loads(text if isinstance(text, str) else text.decode("utf-8-sig"), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise FormatError(f"{what} is not a JSON object")
    return parsed


def _are_sizes(values: object, most: int) -> bool:
    return isinstance(values, list) and len(values) <= most and all(type(v) is int and 0 <= v < 2**63 for v in values)


def is_name(name: object) -> bool:
    """Python's strings, and JSON's escapes, allow halves of surrogate pairs. The format's UTF-8 does not."""
    return isinstance(name, str) and name != METADATA_KEY and not re.search("[\ud800-\udfff]", name)


def _parse_entry(path: Path, name: str, fields: object, data_start: int) -> Entry:
    if not is_name(name):
        raise FormatError(f"{path}: a tensor is named {name!r}; expected some text")
    where = f"{path}: tensor '{name}'"
    if not isinstance(fields, dict) or not {"dtype", "shape", "data_offsets"} <= fields.keys():
        raise FormatError(f"{where} lacks a dtype, a shape or data_offsets")
    code, shape, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]
    if not isinstance(code, str) or code not in _TYPES:
        raise FormatError(f"{where} has type {code!r}; expected one of {', '.join(_TYPES)}")
    if not _are_sizes(shape, _MOST_DIMENSIONS) or math.prod(max(size, 1) for size in shape) >= 2**56:
        raise FormatError(f"{where} has shape {shape!r}; expected a list of sizes whose product is below 2^56")
    if not _are_sizes(offsets, 2) or len(offsets) != 2:
        raise FormatError(f"{where} has data_offsets {offsets!r}; expected its start and its end")
    entry = Entry(_TYPES[code][0], tuple(shape), name, path, data_start + offsets[0])
    if (given := offsets[1] - offsets[0]) != entry.nbytes:
        raise FormatError(f"{where} is given {given} bytes, but {entry.dtype} {shape} takes {entry.nbytes}")
    return entry


def _check_coverage(path: Path, entries: Iterable[Entry], position: int, file_size: int) -> None:
    """The tensors must fill the rest of the file exactly, so together they never need more memory than its size."""
    for entry in sorted(entries, key=lambda entry: (entry.offset, entry.nbytes)):
        if entry.offset != position:
            raise FormatError(f"{path}: tensor '{entry.name}' starts at byte {entry.offset}; expected {position}")
        position += entry.nbytes
        if position > file_size:
            raise FormatError(
                f"{path} is truncated: tensor '{entry.name}' ends at byte {position}, but the file has {file_size}"
            )
    if position != file_size:
        raise FormatError(f"{path} has {file_size - position} bytes after its last tensor; expected none")


def read_header(path: Path) -> Header:
    """Reads one file's header, and checks it against the file's size."""
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        first_bytes = file.read(_LENGTH_BYTES)
        length = int.from_bytes(first_bytes, "little")
        data_start = _LENGTH_BYTES + length
        if first_bytes == b"version ":
            raise FormatError(f"{path} is a Git LFS pointer, not the checkpoint itself; run git lfs pull")
        if length > _LARGEST_HEADER:
            raise FormatError(f"{path} is not a safetensors file: it does not start with a header's length")
        if data_start > file_size:
            raise FormatError(f"{path} is truncated: its header ends at byte {data_start}, but it has {file_size}")
        fields = parse_object(file.read(length), f"the header of {path}")
    metadata = fields.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise FormatError(f"{path}: {METADATA_KEY} must map names to strings")
    entries = {name: _parse_entry(path, name, entry, data_start) for name, entry in fields.items()}
    _check_coverage(path, entries.values(), data_start, file_size)
    return Header(path, entries, metadata)


def _read_index(path: Path) -> list[Header]:
    shard_of = parse_object(path.read_bytes(), str(path)).get("weight_map")
    if not isinstance(shard_of, dict):
        raise FormatError(f"{path} has no weight_map; expected the index of a sharded safetensors checkpoint")
    headers: dict[str, Header] = {}
    for name, shard in shard_of.items():
        where = f"{path} puts tensor '{name}' in {shard!r}"
        if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise FormatError(f"{where}; expected a file in the index's own folder")
        if shard not in headers:
            if not (path.parent / shard).is_file():
                raise FormatError(f"{where}, which is missing")
            headers[shard] = read_header(path.parent / shard)
        if name not in headers[shard].entries:
            raise FormatError(f"{where}, which does not hold it")
    return list(headers.values())


def _read_folder(path: Path) -> list[Header]:
    # A model's folder may hold other precisions or an adapter beside the checkpoint that transformers would load.
    for pattern in ("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"):
        if found := sorted(path.glob(pattern)):
            return [header for file in found for header in read_headers(file)]
    raise FormatError(f"{path} holds no .safetensors file")


def read_headers(path: str | os.PathLike[str]) -> list[Header]:
    """The checked headers of a file, of the shards that an index names, or of the checkpoint in a folder."""
    path = Path(path)
    if path.is_dir():
        return _read_folder(path)
    return _read_index(path) if path.suffix == ".json" else [read_header(path)]


def write(
    path: str | os.PathLike[str],
    specs: Mapping[str, Spec],
    contents: Iterable[tuple[str, NDArray[Any]]],
    metadata: Mapping[str, str],
) -> None:
    """Writes atomically. `contents` gives each tensor once, in any order, so only one need be in memory at a time."""
    fields: dict[str, Any] = {METADATA_KEY: dict(metadata)}
    starts, end = {}, 0
    # The widest types go first, so that every tensor is aligned for readers that map the file.
    for name, spec in sorted(specs.items(), key=lambda item: -BITS[item[1].dtype]):
        starts[name], end = end, end + spec.nbytes
        fields[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": (starts[name], end)}
    header = json.dumps({key: fields[key] for key in (METADATA_KEY, *specs)}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    with replacing(path) as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for name, array in contents:
            file.seek(_LENGTH_BYTES + len(header) + starts[name])
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
