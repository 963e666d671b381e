"""`spmul inspect`."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from spmul._core.errors import ArgumentError
from spmul._io.checkpoint import SparseEntry, read_array, read_directory
from spmul._io.matrices import read_matrix, summary
from spmul._io.safetensors_file import Entry, Spec
from spmul._structured.formats import two_four
from spmul._structured.weight import is_pruned
from spmul.cli._terminal import progress, results, size_text

# Other formats of checkpoint are among these so that their error says what is expected.
_CHECKPOINT_ENDINGS = (".safetensors", ".json", ".bin", ".pt", ".pth", ".gguf")
_WEIGHT_TYPES = [element.name for element in two_four.WEIGHT_TYPES]


@dataclass(frozen=True)
class _Layer:
    name: str
    spec: Spec
    verdict: str
    size: int
    packed_size: int | None  # if it is 2:4

    def cells(self) -> tuple[str, ...]:
        packed = "-" if self.packed_size is None else size_text(self.packed_size)
        shape = "x".join(map(str, self.spec.shape))
        return self.name, shape, self.spec.dtype, self.verdict, size_text(self.size), packed


def _is_checkpoint(path: Path) -> bool:
    if path.is_dir() or path.suffix in _CHECKPOINT_ENDINGS:
        return True
    if not path.is_file():  # What is read from a pipe would be lost.
        return False
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def _is_layer(entry: Entry | SparseEntry) -> bool:
    """A matrix, or a stack of them as experts are stored. Columns of scales would pass for 2:4, and are no layers."""
    return isinstance(entry, SparseEntry) or (len(entry.shape) in (2, 3) and entry.shape[-1] > 2 and entry.nbytes > 0)


def _packed_size(dtype: str, shape: tuple[int, ...]) -> int:
    return Spec(dtype, two_four.compressed_shape(shape)).nbytes + Spec("uint8", two_four.bitmask_shape(shape)).nbytes


def _examine(name: str, entry: Entry | SparseEntry) -> _Layer:
    if isinstance(entry, SparseEntry):
        entry.check_bits()
        return _Layer(name, Spec(entry.dtype, entry.shape), "yes, packed", entry.nbytes, entry.nbytes)
    if entry.dtype in _WEIGHT_TYPES:
        stored = read_array(entry)
        # GPT-2's layers, and some models' experts, are stored as [in, out].
        for verdict, weight in (("yes", stored), ("yes, transposed", stored.swapaxes(-1, -2))):
            if weight.shape[-1] > 2 and is_pruned(weight):
                return _Layer(name, entry, verdict, entry.nbytes, _packed_size(entry.dtype, weight.shape))
    return _Layer(name, entry, "no", entry.nbytes, None)


def _with_experts_joined(layers: list[_Layer]) -> list[_Layer]:
    """One row for a projection of all a mixture's experts, if they are alike. A model may have 20,000 such layers."""
    groups: dict[str, list[_Layer]] = defaultdict(list)
    for layer in layers:
        groups[re.sub(r"\bexperts\.\d+\.", "experts.*.", layer.name)].append(layer)
    rows = []
    for name, (first, *others) in groups.items():
        if others and all(other.cells()[1:] == first.cells()[1:] for other in others):
            count = 1 + len(others)
            spec, packed = Spec(first.spec.dtype, (count, *first.spec.shape)), first.packed_size
            rows.append(
                replace(first, name=name, spec=spec, size=count * first.size, packed_size=packed and count * packed)
            )
        else:
            rows += [first, *others]
    return rows


def _print_columns(rows: list[tuple[str, ...]]) -> None:
    """One line for each row however narrow the terminal is, so that names stay whole for grep."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<<>>", widths, strict=True)))


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _inspect_checkpoint(path: Path) -> None:
    directory = read_directory(path)
    chosen = [(_printable(name), entry) for name, entry in directory.items() if _is_layer(entry)]
    with progress() as bar:
        layers = [_examine(*each) for each in bar.track(sorted(chosen, key=_in_order), description="reading")]
    rows = (row.cells() for row in _with_experts_joined(layers))
    _print_columns([("layer", "shape", "type", "2:4", "now", "packed"), *rows])
    savings = [layer.size - layer.packed_size for layer in layers if layer.packed_size is not None]
    total = sum(entry.nbytes for entry in directory.values())
    print(f"\n{len(savings)} of {len(layers)} layers are 2:4.", end=" ")
    print(f"All tensors take {size_text(total)} now, and {size_text(total - sum(savings))} packed.")


def _in_order(layer: tuple[str, object]) -> list[str]:
    """Block 2 comes before block 10."""
    return [part.zfill(12) if part.isdigit() else part for part in layer[0].split(".")]


def _inspect_matrix(path: Path, *, draws: bool) -> None:
    matrix = read_matrix(path)
    facts = Table.grid(padding=(0, 2))
    for label, text in summary.describe(matrix).items():
        facts.add_row(label, text)
    results.print(facts)
    if draws:
        results.print(summary.draw(matrix, max(16, min(64, results.width - 2))), markup=False, soft_wrap=True)


def inspect(
    path: Annotated[Path, typer.Argument(help="A safetensors file, its index or its folder; or a matrix file.")],
    pattern: Annotated[bool, typer.Option("--pattern", help="Draw where a matrix file's nonzeros lie.")] = False,
) -> None:
    """List a checkpoint's layers and what packing would save, or describe a matrix file."""
    if not _is_checkpoint(path):
        _inspect_matrix(path, draws=pattern)
    elif pattern:
        raise ArgumentError(f"--pattern draws a matrix file, but {path} is a checkpoint")
    else:
        _inspect_checkpoint(path)
