"""The linear layers of a checkpoint, found by their names and shapes alone."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spmul._core.errors import FormatError
from spmul._io.checkpoint import read_array, read_directory
from spmul._io.safetensors_file import Entry, parse_object

_FLOATS = ("float16", "bfloat16", "float32")
_LOOKUP_TABLE = re.compile(r"embed|\b(wte|wpe|shared|lm_head|relative_attention_bias)\b")

# These families use transformers' Conv1D, which stores a weight as [in, out].
_TRANSPOSED_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")

_DISTILGPT2 = {
    "attn.c_attn": (2304, 768),
    "attn.c_proj": (768, 768),
    "mlp.c_fc": (3072, 768),
    "mlp.c_proj": (768, 3072),
}


@dataclass(frozen=True)
class Role:
    """The layers that have one shape, and the same place in each of a model's blocks."""

    name: str
    shape: tuple[int, ...]  # [out, in]
    readers: list[Callable[[], NDArray[Any]]]


def _is_transposed(checkpoint: Path) -> bool:
    config = (checkpoint if checkpoint.is_dir() else checkpoint.parent) / "config.json"
    return config.is_file() and parse_object(config.read_bytes(), str(config)).get("model_type") in _TRANSPOSED_FAMILIES


def _is_linear(entry: Entry) -> bool:
    is_matrix = len(entry.shape) == 2 and entry.nbytes > 0 and entry.dtype in _FLOATS
    return is_matrix and entry.name.endswith("weight") and not _LOOKUP_TABLE.search(entry.name)


def _read(entry: Entry, is_transposed: bool) -> NDArray[Any]:
    stored: NDArray[Any] = read_array(entry)
    return stored.T if is_transposed else stored


def roles_in(checkpoint: Path) -> list[Role]:
    is_transposed = _is_transposed(checkpoint)
    readers: dict[tuple[str, tuple[int, ...]], list[Callable[[], NDArray[Any]]]] = defaultdict(list)
    for entry in read_directory(checkpoint).values():
        if isinstance(entry, Entry) and _is_linear(entry):
            name = re.sub(r"^(.*\.)?\d+\.(?=.*\.)|\.weight$", "", entry.name)
            shape = entry.shape[::-1] if is_transposed else entry.shape
            readers[name, shape].append(partial(_read, entry, is_transposed))
    if not readers:
        raise FormatError(f"{checkpoint} holds no dense linear layer in {', '.join(_FLOATS)}")
    return [Role(name, shape, found) for (name, shape), found in readers.items()]


def random_roles() -> list[Role]:
    """With the shapes of distilgpt2's six blocks."""
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, int]) -> NDArray[np.float32]:
        return rng.standard_normal(shape, np.float32) * np.float32(0.1)

    return [Role(name, shape, [partial(draw, shape)] * 6) for name, shape in _DISTILGPT2.items()]
