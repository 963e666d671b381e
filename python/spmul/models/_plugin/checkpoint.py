"""A model's tensors on disk, in any form that spmul reads, under the names that a dense checkpoint would give them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

import spmul
from spmul._core.arrays import Type, library_named, move
from spmul._core.errors import ArgumentError, DTypeError, FormatError
from spmul._io.checkpoint import SparseEntry, directory_of, read_array
from spmul._io.model_folder import BITMASK, EIGHT_BIT_TYPES, MIN_INPUTS, SCALE, WEIGHT, Form
from spmul._io.safetensors_file import Entry, Header
from spmul._structured.formats import two_four
from spmul.models._options import FLOAT_TYPES
from spmul.torch import SparseLinear
from spmul.torch._folder import empty_layer, fill

CPU = torch.device("cpu")


def read_tensor(entry: Entry) -> Tensor:
    if entry.dtype not in Type.__members__:
        raise FormatError(f"{entry.path}: '{entry.name}' has type {entry.dtype}, which spmul cannot load")
    tensor: Tensor = move(read_array(entry), library_named("torch"), None)
    return tensor


class Checkpoint:
    """Reads one weight at a time. `transposed` says that the dense weight is [in, out], as a Conv1D's is."""

    def __init__(self, headers: Sequence[Header], layers: Mapping[str, Form]) -> None:
        """`layers` are those that a version 2 config names. With none, dense weights are searched for 2:4 zeros."""
        self._folder, self.is_searched = headers[0].path.parent, not layers
        self.entries = {
            f"{name.removesuffix('.weight')}.weight" if isinstance(entry, SparseEntry) else name: entry
            for name, entry in directory_of(headers, layers).items()
        }
        self.weights = [name for name, entry in self.entries.items() if name.endswith(".weight") and entry.shape[1:]]

    def is_coded(self, name: str) -> bool:
        """Whether transformers would miss or misread this weight."""
        entry = self.entries[name]
        return isinstance(entry, SparseEntry) or (entry.dtype in EIGHT_BIT_TYPES and len(entry.shape) == 2)

    def shape(self, name: str, transposed: bool) -> tuple[int, ...]:
        """[out, in] for a matrix."""
        entry = self.entries[name]
        is_flipped = entry.notes["transposed"] if isinstance(entry, SparseEntry) else transposed
        return entry.shape[::-1] if is_flipped else entry.shape

    def form(self, name: str, transposed: bool) -> Form | None:
        """None for a weight that is not 2:4."""
        entry, shape = self.entries[name], self.shape(name, transposed)
        if len(shape) != 2 or shape[0] == 0 or shape[1] < MIN_INPUTS:
            return None
        kept = self._kept(name)
        if kept is not None and kept.format.bits:
            return Form(shape[1], bits=kept.format.bits, group_size=kept.format.group_size or None)
        if entry.dtype not in (*FLOAT_TYPES, *EIGHT_BIT_TYPES):
            return None
        if kept is None and not (self.is_searched and spmul.is_pruned(self._values(name, transposed))):
            return None
        return Form(shape[1], quantize=entry.dtype if entry.dtype in EIGHT_BIT_TYPES else None)

    def parts(self, name: str, transposed: bool, device: torch.device = CPU) -> dict[str, Tensor]:
        """The tensors that version 2 has for a weight with a `form`."""
        if (kept := self._kept(name)) is None:
            values, bitmask = two_four.encode(self._values(name, transposed).to(device).contiguous())
            parts = {WEIGHT: values, BITMASK: bitmask}
        else:
            parts = {kept.format.FOLDER_NAMES[part]: read_tensor(entry) for part, entry in kept.parts.items()}
        # A scale beside a wider weight is left over from calibration, and has not been applied.
        if self.entries[name].dtype in EIGHT_BIT_TYPES:
            parts[SCALE] = self._scale(name, len(parts[WEIGHT]))
        return {part: tensor.to(device) for part, tensor in parts.items()}

    def check(self, name: str) -> None:
        """Refuses a damaged bitmask."""
        if isinstance(entry := self.entries[name], SparseEntry):
            entry.check_bits()

    def layer(self, name: str, form: Form, transposed: bool, dtype: torch.dtype, device: torch.device) -> SparseLinear:
        """The weight as a frozen layer with no bias."""
        layer = empty_layer(form, self.shape(name, transposed)[0], dtype=dtype, transposed=transposed)
        with self._blaming(name):
            fill(layer, self.parts(name, transposed, device), name.removesuffix(".weight"))
        return layer

    def dense(self, name: str, transposed: bool, dtype: torch.dtype) -> Tensor:
        """The weight as a dense checkpoint has it. A quantized one is multiplied out in `dtype`."""
        weight = self._values(name, transposed, dtype)
        if weight.element_size() == 1:
            weight = (weight.float() * self._scale(name, len(weight))).to(dtype)
        return (weight.T if transposed else weight).contiguous()

    def _kept(self, name: str) -> SparseEntry | None:
        """The entry, if it holds the kept values of each output."""
        entry = self.entries[name]
        return entry if isinstance(entry, SparseEntry) and not entry.notes["transposed"] else None

    def _values(self, name: str, transposed: bool, dtype: torch.dtype | None = None) -> Tensor:
        """[out, in] with its zeros, and still in 8 bits if it has a `weight_scale`."""
        entry = self.entries[name]
        if not isinstance(entry, SparseEntry):
            return read_tensor(entry).T if transposed else read_tensor(entry)
        self.check(name)
        values: Tensor = entry.read(library_named("torch"), None).to_dense()
        return values.to(dtype) if entry.format.bits else values

    def _scale(self, name: str, outputs: int) -> Tensor:
        offset, scale = (self.entries.get(f"{name}_{part}") for part in ("zero_point", "scale"))
        with self._blaming(name):
            if isinstance(offset, Entry) and offset.read().any():
                raise ArgumentError("its zero point is not 0; expected symmetric quantization")
            if not isinstance(scale, Entry) or scale.shape not in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
                raise ArgumentError("expected a weight_scale with one value for each output, or one for all")
        return read_tensor(scale).float().reshape(-1, 1).expand(outputs, 1).contiguous()

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ArgumentError, DTypeError) as error:
            raise FormatError(f"{self._folder}: '{name}': {error}") from None
