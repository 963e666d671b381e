"""What a format is: how the kernels hold a weight, and the tensors, called parts, in which files hold it."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from spmul import _native
from spmul._core.arrays import Array, Type
from spmul._core.errors import FormatError

Unpacked: TypeAlias = tuple[Array, ...]
"""A weight as ordinary arrays. The first has the weight's shape, and the last has its type."""

Reader: TypeAlias = Callable[[Any], list[int]]
"""Gives the integers in a small part, which may still be in a file."""


def check_part(name: str, part: Array, types: Sequence[Type], expected: Sequence[int], reason: str = "") -> None:
    if (given := str(part.dtype).removeprefix("torch.")) not in [element.name for element in types]:
        raise FormatError(f"tensor '{name}' has type {given}; expected {' or '.join(map(str, types))}")
    if tuple(part.shape) != tuple(expected):
        raise FormatError(f"tensor '{name}' has shape {list(part.shape)}; expected {list(expected)}{reason}")


@dataclass(frozen=True)
class Format(abc.ABC):
    """The fields are those of spmul_packed. Both are 0 for a weight that keeps its values."""

    bits: int = 0
    group_size: int = 0

    PARTS: ClassVar[tuple[str, ...]]
    """The first part holds the kept values. Every format has a `bitmask` and a `shape`."""
    FOLDER_NAMES: ClassVar[Mapping[str, str]]
    """The parts that have a row for each output, and their names in a model folder."""
    TYPED_PART: ClassVar[str]
    """The part that has the weight's type, which is one of TYPES."""
    TYPES: ClassVar[tuple[Type, ...]]
    PACKS_ON_HOST: ClassVar[bool] = False
    """Whether `pack` and `unpack` need the CPU's memory."""

    @classmethod
    def of_parts(cls, prefix: str, tensors: Mapping[str, Any], read: Reader) -> "Format":
        """The format with the options that a weight's parts record."""
        return cls()

    @abc.abstractmethod
    def describe(self, shape: Sequence[int], element: Type) -> dict[str, tuple[Type, tuple[int, ...]]]:
        """The type and shape of each part, for those of a weight."""

    @abc.abstractmethod
    def unpack(self, packed: _native.Weight) -> Unpacked: ...

    @abc.abstractmethod
    def pack(self, packed: _native.Weight, arrays: Unpacked) -> None: ...

    @abc.abstractmethod
    def encode(self, arrays: Unpacked) -> dict[str, Array]:
        """The parts in FOLDER_NAMES, in the library and on the device of `arrays`."""

    @abc.abstractmethod
    def decode(self, parts: Mapping[str, Array], cols: int) -> Unpacked:
        """The inverse of `encode`, for parts that have been checked."""

    @abc.abstractmethod
    def sliced(self, arrays: Unpacked, rows: slice, cols: slice) -> Unpacked:
        """Part of a matrix. `cols` starts on a group of four."""

    def header(self, shape: Sequence[int]) -> dict[str, list[Any]]:
        """What the other parts hold, as int64."""
        return {"shape": [[size] for size in shape]}

    def to_pickle(self, parts: dict[str, Array], element: Type, pattern: str) -> dict[str, Any]:
        return parts

    @classmethod
    def from_pickle(cls, state: dict[str, Any]) -> dict[str, Array]:
        return state

    def check_sizes(
        self, prefix: str, tensors: Mapping[str, Any], shape: Sequence[int], reason: str, *, in_folder: bool = False
    ) -> None:
        """Checks the parts in FOLDER_NAMES, by their `dtype` and `shape` alone."""
        described = self.describe(shape, self.TYPES[0])
        for part, folder_name in self.FOLDER_NAMES.items():
            name, (element, sizes) = prefix + (folder_name if in_folder else part), described[part]
            check_part(name, tensors[name], self.TYPES if part == self.TYPED_PART else (element,), sizes, reason)
