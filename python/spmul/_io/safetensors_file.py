"""The safetensors container: a length, a JSON header and raw little-endian bytes.

The `safetensors` package checks the header. The bytes are read and written here, since the package cannot
give fp8 to NumPy, and writes only tensors that are all in memory at once.
"""

import json
import math
import operator
import os
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from spmul._core.errors import FormatError
from spmul._io.atomic import replacing

# The file's code for each type, and the name that array libraries use.
_TYPES = {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_TYPES |= {"BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64"}
_TYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E8M0": "float8_e8m0fnu"}
_TYPES |= {"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_TYPES |= {"F4": "float4_e2m1fn", "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"}
_CODES = {name: code for code, name in _TYPES.items()}
BITS = {name: 8 if name == "bool" else int(re.findall(r"\d+", name)[0]) for name in _CODES}

METADATA_KEY = "__metadata__"
_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class Spec:
    """A tensor's type, by the name that array libraries use, and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return -(-math.prod(self.shape) * BITS[self.dtype] // 8)


class _OpenFile:
    """Stays open while any of its tensors is in use, so that they are all of one version if the file is replaced."""

    def __init__(self, path: Path) -> None:
        self.path, self.stream = path, path.open("rb")
        weakref.finalize(self, self.stream.close).atexit = False  # A daemon thread may still be reading.
        self.status = os.fstat(self.stream.fileno())

    def has_changed(self) -> bool:
        now = os.fstat(self.stream.fileno())
        return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)


@dataclass(frozen=True)
class Entry(Spec):
    """A tensor that a file was checked to hold. Several threads may read at once."""

    name: str
    file: _OpenFile
    offset: int

    @property
    def path(self) -> Path:
        return self.file.path

    def read(self) -> NDArray[np.uint8]:
        data, done = np.empty(self.nbytes, np.uint8), 0
        while count := os.preadv(self.file.stream.fileno(), [data[done:].data], self.offset + done):
            done += count  # Linux reads at most 2 GiB a call.
        if done != self.nbytes or self.file.has_changed():
            raise FormatError(f"{self.path} was overwritten while tensor '{self.name}' was being read")
        return data


@dataclass(frozen=True)
class Header:
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]


def parse_object(text: str | bytes, what: str) -> dict[str, Any]:
    """Parses a JSON object. A repeated key is an error, since it would hide the first value."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError(f"'{Counter(key for key, _ in pairs).most_common(1)[0][0]}' appears twice")
        return found

    try:
        parsed = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise FormatError(f"{what} is not a JSON object")
    return parsed


def is_name(name: object) -> bool:
    """Python's strings, and JSON's escapes, allow halves of surrogate pairs. The format's UTF-8 does not."""
    return isinstance(name, str) and name != METADATA_KEY and not re.search("[\ud800-\udfff]", name)


def _fits_numpy(shape: tuple[int, ...]) -> bool:
    """The file's size bounds a tensor's, but not the other axes of an empty one."""
    return len(shape) <= 32 and math.prod(filter(None, shape)) < 2**56


def _misfit(tensors: Mapping[str, Any], data_bytes: int) -> str | None:
    """The package does not name a tensor that is cut short or has the wrong size. It describes any other fault."""
    with suppress(TypeError, ValueError, LookupError):
        for (first, last), name in sorted((fields["data_offsets"], name) for name, fields in tensors.items()):
            spec = Spec(_TYPES[tensors[name]["dtype"]], tuple(map(operator.index, tensors[name]["shape"])))
            if last - first != spec.nbytes:
                return f"tensor '{name}' is given {last - first} bytes, but its type and shape take {spec.nbytes}"
            if last > data_bytes:
                return f"it is truncated: tensor '{name}' lacks its last {last - data_bytes} bytes"
    return None


def read_header(path: Path) -> Header:
    """The package's list of tensors has neither their offsets nor the order in which they were saved."""
    file = _OpenFile(path)
    first_bytes, size = file.stream.read(_LENGTH_BYTES), file.status.st_size
    length = int.from_bytes(first_bytes, "little")
    if first_bytes == b"version ":
        raise FormatError(f"{path} is a Git LFS pointer, not the checkpoint itself; run git lfs pull")
    if length > _LARGEST_HEADER:
        raise FormatError(f"{path} is not a safetensors file: it does not start with a header's length")
    if (data_start := _LENGTH_BYTES + length) > size:
        raise FormatError(f"{path} is truncated: its header ends at byte {data_start}, but it has {size}")
    tensors = parse_object(file.stream.read(length), f"the header of {path}")
    tensors.pop(METADATA_KEY, None)
    entries = {}
    try:
        # The package takes only a name. This one stands for the open file, whatever has become of `path`.
        with safetensors.safe_open(f"/proc/self/fd/{file.stream.fileno()}", "numpy", backend="pread") as checked:
            for name, fields in tensors.items():
                code, shape = (part := checked.get_slice(name)).get_dtype(), tuple(part.get_shape())
                if code not in _TYPES or not isinstance(fields, dict) or not _fits_numpy(shape):
                    raise FormatError(f"{path}: tensor '{name}' is {fields}, which spmul cannot hold")
                entries[name] = Entry(_TYPES[code], shape, name, file, data_start + fields["data_offsets"][0])
            return Header(path, entries, checked.metadata() or {})
    except safetensors.SafetensorError as error:
        raise FormatError(f"{path}: {_misfit(tensors, size - data_start) or error}") from None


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
