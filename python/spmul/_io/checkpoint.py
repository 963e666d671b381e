"""Checkpoints: safetensors files whose 2:4 weights are in the forms of `_structured.formats`.

The metadata holds `spmul.version`, the oldest version of this format that can read the file, and `spmul.weights`, a
JSON object with notes on those weights that need any. A reader refuses a version or a note that it does not know, so a
later release can add other kinds of weight and never be misread.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spmul._core.arrays import Array, Gpu, Library, Type, destination, library_named, library_of, move, type_of
from spmul._core.errors import ArgumentError, DTypeError, FormatError, PatternError
from spmul._io import model_folder, safetensors_file
from spmul._io.model_folder import Form
from spmul._io.paths import accessing
from spmul._io.safetensors_file import Entry, Header, Spec
from spmul._structured import formats
from spmul._structured.formats import Format, two_four
from spmul._structured.weight import Sparse24, from_parts

_VERSION = 1
_VERSION_KEY = "spmul.version"
_NOTES_KEY = "spmul.weights"

# Each note on a weight and its values, the default first.
_NOTES: dict[str, tuple[object, ...]] = {
    "format": ("sparse-24-bitmask",),
    "pattern": ("2:4", "1:2"),  # A 1:2 weight is 2:4 too, and is stored as such for other readers.
    "transposed": (False, True),
    "suffix": ("", ".weight"),  # What the caller's name had after the module's path.
}


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def read_array(entry: Entry) -> Array:
    return entry.read().view(Type[entry.dtype].numpy).reshape(entry.shape)


@dataclass(frozen=True)
class SparseEntry:
    """A 2:4 weight in a checkpoint, whose types and sizes have been checked."""

    prefix: str
    format: Format
    parts: dict[str, Entry]
    """Those with a row for each output, under their names in `format`."""
    shape: tuple[int, ...]
    notes: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def dtype(self) -> str:
        element = self.parts[self.format.TYPED_PART].dtype
        return f"{self.format.bits}-bit {element}" if self.format.bits else element

    def check_bits(self) -> None:
        bitmask = read_array(self.parts["bitmask"])
        with _blaming(self.parts["bitmask"].path):
            two_four.check_bits(self.prefix, bitmask, self.shape[-1])

    def read(self, library: Library, gpu: Gpu) -> Sparse24:
        arrays = {name: read_array(part) for name, part in self.parts.items()}
        try:
            weight = from_parts(self.format, arrays, self.shape, library, gpu, self.notes["pattern"])
        except (ArgumentError, DTypeError, PatternError) as error:
            values = self.parts[self.format.PARTS[0]]
            raise FormatError(f"{values.path}: tensor '{values.name}': {error}") from None
        return weight.T if self.notes["transposed"] else weight


def _read_notes(header: Header) -> dict[str, Any]:
    version = header.metadata.get(_VERSION_KEY, "1")
    if version not in [str(known) for known in range(1, _VERSION + 1)]:
        raise FormatError(
            f"{header.path} has format version {version}, but this spmul reads up to {_VERSION}; install a later one"
        )
    return safetensors_file.parse_object(header.metadata.get(_NOTES_KEY, "{}"), f"{header.path}: {_NOTES_KEY}")


def _checked_notes(name: str, notes: object) -> dict[str, Any]:
    if not isinstance(notes, dict) or any(value not in _NOTES.get(key, ()) for key, value in notes.items()):
        raise FormatError(f"weight '{name}' is described as {notes!r}, which this spmul does not know")
    return {key: notes.get(key, values[0]) for key, values in _NOTES.items()}


def _sparse_entry(prefix: str, entries: Mapping[str, Entry], notes: dict[str, Any]) -> SparseEntry:
    format, shape = formats.check_sizes(prefix, entries, lambda entry: read_array(entry).reshape(-1).tolist())
    return SparseEntry(prefix, format, {part: entries[prefix + part] for part in format.FOLDER_NAMES}, shape, notes)


def _layer_entry(layer: str, form: Form, entries: dict[str, Entry]) -> SparseEntry:
    """Takes a model folder's layer out of `entries`. An 8-bit layer's scale stays there, as a tensor of its own."""
    shape = (form.check(layer, entries), form.in_features)
    parts = {part: entries.pop(f"{layer}.{name}") for part, name in form.quantization.FOLDER_NAMES.items()}
    return SparseEntry(f"{layer}.", form.quantization, parts, shape, _checked_notes(layer, {}))


def directory_of(headers: Sequence[Header], layers: Mapping[str, Form]) -> dict[str, Entry | SparseEntry]:
    """What a checkpoint's files hold, under the names that `load` gives. `layers` are those of its folder's config."""
    entries: dict[str, Entry] = {}
    notes: dict[str, Any] = {}
    for header in headers:
        notes |= _read_notes(header)
        for name, entry in header.entries.items():
            if entries.setdefault(name, entry) is not entry:
                raise FormatError(f"tensor '{name}' is in both {entries[name].path} and {entry.path}")
    if not headers:
        return {}

    with _blaming(headers[0].path if len(headers) == 1 else headers[0].path.parent):
        directory: dict[str, Entry | SparseEntry] = {
            layer: _layer_entry(layer, form, entries) for layer, form in layers.items()
        }
        sparse = {
            prefix: _sparse_entry(prefix, entries, _checked_notes(prefix[:-1], notes.get(prefix[:-1], {})))
            for prefix in dict.fromkeys([*(f"{name}." for name in notes), *two_four.find_prefixes(entries)])
        }
        for name, entry in entries.items():
            stem, dot, part = name.rpartition(".")
            weight = sparse.get(stem + dot) if part in formats.stored_as(stem + dot, entries).PARTS else None
            key, value = (name, entry) if weight is None else (stem + weight.notes["suffix"], weight)
            if directory.setdefault(key, value) is not value:
                raise FormatError(f"'{key}' is both a tensor and a 2:4 weight")
    return directory


def read_directory(path: str | os.PathLike[str]) -> dict[str, Entry | SparseEntry]:
    """What a file, an index or a folder holds. Sizes are checked, but no large tensor is read."""
    with accessing(path):
        headers = safetensors_file.read_headers(path)
        if Path(path).is_dir():
            return directory_of(headers, model_folder.read(Path(path)))
        # One file may be a shard of the model beside it, or have nothing to do with it.
        names = {name for header in headers for name in header.entries}
        parts = (name.rpartition(".") for name in names)
        held = {stem for stem, _, part in parts if part == model_folder.BITMASK and f"{stem}.weight" in names}
        layers = model_folder.read(Path(path).parent) if held else {}
        return directory_of(headers, {layer: form for layer, form in layers.items() if layer in held})


def load(path: str | os.PathLike[str], *, device: Any = "cpu", framework: str = "numpy") -> dict[str, Sparse24 | Array]:
    """Reads a safetensors file, a sharded checkpoint's index, or the checkpoint in a folder.

    The tensors `P.compressed`, `P.bitmask` and `P.shape` become a `Sparse24` named `P`, or whatever `save` was given.
    So does a pruned model's layer `P`. Any other becomes an array of `framework`. Damage raises `FormatError`,
    before any weight is allocated.
    """
    library, gpu = destination(library_named(framework), device, framework)
    directory = read_directory(path)
    with accessing(path):
        for name, entry in directory.items():
            if isinstance(entry, SparseEntry):
                entry.check_bits()
            elif entry.dtype not in Type.__members__:
                raise FormatError(f"{entry.path}: tensor '{name}' has type {entry.dtype}, which spmul cannot load")
        return {
            name: entry.read(library, gpu) if isinstance(entry, SparseEntry) else move(read_array(entry), library, gpu)
            for name, entry in directory.items()
        }


def _stem(name: str) -> str:
    return name.removesuffix(".weight")


def _specs_of(name: str, value: Sparse24 | Array) -> dict[str, Spec]:
    if not safetensors_file.is_name(name) or (isinstance(value, Sparse24) and not _stem(name)):
        raise ArgumentError(f"a tensor is named {name!r}; expected a string such as 'layer' or 'layer.bias'")
    if isinstance(value, Sparse24):
        parts = value._format.describe(value._shape, value._type)
        return {f"{_stem(name)}.{part}": Spec(element.name, sizes) for part, (element, sizes) in parts.items()}
    library = library_of(value, f"'{name}'")
    library.describe(library.readable(library.detached(value), f"'{name}'"), f"'{name}'")
    if (element := type_of(value.dtype)).name not in safetensors_file.BITS:
        raise DTypeError(f"'{name}' has type {element}, which safetensors does not have")
    return {name: Spec(element.name, tuple(value.shape))}


def _notes_on(name: str, weight: Sparse24) -> dict[str, object]:
    notes = {"pattern": weight.pattern, "transposed": weight._is_transposed, "suffix": name.removeprefix(_stem(name))}
    return {key: value for key, value in notes.items() if value != _NOTES[key][0]}


def _on_host(array: Array) -> Array:
    host = library_of(array).to_numpy(array)
    return np.asarray(host, type_of(host.dtype).numpy)


def _contents(tensors: Mapping[str, Sparse24 | Array]) -> Iterator[tuple[str, Array]]:
    for name, value in tensors.items():
        if isinstance(value, Sparse24):
            yield from ((f"{_stem(name)}.{part}", _on_host(array)) for part, array in value._to_parts().items())
        else:
            yield name, _on_host(value)


def save(path: str | os.PathLike[str], tensors: Mapping[str, Sparse24 | Array]) -> None:
    """Writes a safetensors file. Whatever was at `path` stays until the new file is complete.

    A `Sparse24` named `P` or `P.weight` becomes `P.compressed`, `P.bitmask` and `P.shape`, which is the
    `sparse-24-bitmask` convention. A quantized one has `P.levels`, `P.scales` and `P.quantization` in place of the
    first. Arrays of NumPy, PyTorch or CuPy, such as biases and scales, are stored as they are.
    """
    if not isinstance(tensors, Mapping):
        raise DTypeError(f"tensors is a {type(tensors).__name__}; expected a mapping from names to weights and arrays")
    specs: dict[str, Spec] = {}
    for name, value in tensors.items():
        added = _specs_of(name, value)
        if repeated := added.keys() & specs.keys():
            raise ArgumentError(f"two tensors would be stored as '{min(repeated)}'; rename '{name}'")
        specs |= added

    weights = {name: value for name, value in tensors.items() if isinstance(value, Sparse24)}
    # A state dict's weights are in the bitmask form already. They are checked so that every saved file can be loaded.
    for prefix in two_four.find_prefixes(tensors.keys() - weights.keys()):
        formats.check(prefix, tensors)
        if prefix[:-1] in specs:
            raise ArgumentError(f"'{prefix[:-1]}' names both a tensor and a 2:4 weight; rename one")
    for name, weight in weights.items():
        if name in specs:
            raise ArgumentError(f"'{name}' names both a 2:4 weight and a part of another; rename one")
        if "compressed" not in weight._format.PARTS and f"{_stem(name)}.compressed" in specs:
            raise ArgumentError(f"'{_stem(name)}.compressed' would be taken for a part of '{name}'; rename it")
        two_four.require_parts(f"{_stem(name)}.", specs, weight._format.PARTS)

    # transformers insists on "format".
    metadata = {"format": "pt", _VERSION_KEY: str(_VERSION)}
    if notes := {_stem(name): note for name, weight in weights.items() if (note := _notes_on(name, weight))}:
        metadata[_NOTES_KEY] = json.dumps(notes, separators=(",", ":"))
    with accessing(path):
        safetensors_file.write(path, specs, _contents(tensors), metadata)
