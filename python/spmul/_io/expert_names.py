"""A model folder holds no stack of experts. Each expert's projections are layers, such as `experts.3.up_proj`.

That is how most models are published, and what vLLM's loaders take from the others too.
"""

import re
from collections.abc import Mapping
from typing import TypeAlias

Spelling: TypeAlias = Mapping[str, tuple[str, ...]]
"""For each stack, the names of an expert's layers in it."""

USUAL: Spelling = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
MIXTRAL: Spelling = {"gate_up_proj": ("w1", "w3"), "up_proj": ("w1",), "down_proj": ("w2",)}
SPELLINGS = (USUAL, MIXTRAL)

LAYER = re.compile(r"(.+)\.\d+\.(?:gate_proj|up_proj|down_proj|w[123])(?=\.|$)")
"""The start of a name that may be an expert's layer's. The group is the experts' path."""


def layers_of(path: str, stack: str, experts: int, spelling: Spelling) -> list[str]:
    """In the order of their rows in the stack."""
    return [f"{path}.{expert}.{word}" for expert in range(experts) for word in spelling[stack]]
