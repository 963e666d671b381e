"""Options that several commands take."""

import enum
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from spmul._core.arrays import destination, library_named
from spmul._core.errors import ArgumentError, Error
from spmul._core.machine import build_info, gpu_info
from spmul.cli._terminal import note


class DeviceChoice(str, enum.Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


OUT_FLAGS = "--out", "-o"

DeviceOption = Annotated[DeviceChoice, typer.Option(help="Where to run; auto takes a GPU if one can be used.")]


def _has_gpu() -> bool:
    """A build without CUDA sees none. PyTorch may, and is asked if the command has loaded it."""
    torch = sys.modules.get("torch")
    return build_info().cuda_devices > 0 or (torch is not None and torch.cuda.is_available())


def choose_device(choice: DeviceChoice) -> str:
    """The commands take GPU memory from PyTorch, so a GPU counts only if PyTorch can use it too."""
    if choice is DeviceChoice.cpu or (choice is DeviceChoice.auto and not _has_gpu()):
        return "cpu"
    try:
        destination(library_named("numpy"), "cuda", "torch")
    except Error as error:
        if choice is DeviceChoice.cuda:
            raise
        note(f"Running on the CPU, although there is a GPU: {error}")
        return "cpu"
    return "cuda"


def describe_device(device: str) -> str:
    build = build_info()
    return gpu_info().name if device == "cuda" else f"CPU ({build.cpu_kernels}, {build.cpu_threads} threads)"


def parse_layers(texts: Sequence[str] | None) -> list[tuple[int, int]]:
    layers = []
    for text in texts or ():
        if (match := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", text)) is None:
            raise ArgumentError(f"the layer is {text!r}; expected OUTxIN, such as 4096x14336")
        layers.append((int(match[1]), int(match[2])))
    return layers
