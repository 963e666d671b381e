"""What a run keeps on disk so that it can resume: its progress, the written text and the optimizer's state."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from spmul._core.errors import FormatError
from spmul._io.atomic import replacing
from spmul._io.safetensors_file import parse_object
from spmul.models._folder import UNFINISHED, unfinished_folder
from spmul.models._recovery.budget import Plan
from spmul.models._recovery.optimizer import Optimizer
from spmul.models._recovery.ranks import Ranks
from spmul.models._resuming import check_same_run

MARKER = "spmul-recovery.json"
_DISK_BYTES_PER_SECOND = 2e8


@dataclass(kw_only=True)
class Progress:
    step: int = 0
    written: int | None = None
    """The tokens that the teacher wrote for training, once it has finished."""
    trained: int = 0
    seconds: float = 0
    fraction: float = 0
    """Of the training's schedule."""
    curve: list[tuple[int, float]] = field(default_factory=list)
    """The tokens trained on, and the held-out divergence then."""
    measured_step: int = 0
    measured_fraction: float = 0


def earlier_plan(out: Path) -> Plan | None:
    return Plan(**earlier["plan"]) if (earlier := _earlier_run(out)) else None


def _earlier_run(out: Path) -> dict[str, Any]:
    """Is empty if there was none, or it saved nothing."""
    path = out / UNFINISHED / MARKER
    return parse_object(path.read_bytes(), str(path)) if any(path.parent.glob("*.safetensors")) else {}


class Checkpoint:
    """Files are only added until MARKER, replaced at one stroke, names them. So the last checkpoint is always whole."""

    def __init__(self, out: Path, settings: Mapping[str, Any], plan: Plan, ranks: Ranks) -> None:
        self.folder, self._settings, self._ranks = out / UNFINISHED, dict(settings), ranks
        self.plan, self.progress = plan, Progress()
        self.progress = ranks.by_first(lambda: self._open(out))
        self._cost: float | None = None
        self._saved_at = time.monotonic()

    def _open(self, out: Path) -> Progress:
        if not (earlier := _earlier_run(out)):
            unfinished_folder(out)
            self.note()
            return self.progress
        check_same_run(out, earlier, self._settings)
        return Progress(**earlier["progress"])

    def note(self) -> None:
        """Records the progress. Once training has begun, only `save` may."""
        if self._ranks.rank == 0:
            record = self._settings | {"plan": asdict(self.plan), "progress": asdict(self.progress)}
            with replacing(self.folder / MARKER) as file:
                file.write(json.dumps(record).encode())

    def add_text(self, tokens: Tensor, index: int) -> None:
        self._write(f"text-{self._ranks.rank:04}-{index:06}", {"tokens": tokens.int()})

    def texts(self, rank: int | None = None) -> list[Tensor]:
        """What one process has written, or all have."""
        pattern = "text-*" if rank is None else f"text-{rank:04}-*"
        return [self._read(path.stem)["tokens"] for path in sorted(self.folder.glob(f"{pattern}.safetensors"))]

    def cost(self, optimizer: Optimizer) -> float:
        """The seconds that `save` takes."""
        size = sum(tensor.nbytes for stack in optimizer.stacks for tensor in stack.state.values())
        return self._cost or size / _DISK_BYTES_PER_SECOND

    @property
    def age(self) -> float:
        return time.monotonic() - self._saved_at

    def save(self, optimizer: Optimizer) -> None:
        began, step = time.monotonic(), self.progress.step
        for index, stack in enumerate(optimizer.stacks):
            if stack.state:
                self._write(f"step-{step}-{index}", stack.state)
        self._ranks.wait()
        self.note()
        if self._ranks.rank == 0:
            for path in set(self.folder.glob("step-*")) - set(self.folder.glob(f"step-{step}-*")):
                path.unlink()
        self._ranks.wait()
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - began

    def restore(self, optimizer: Optimizer) -> None:
        for index, stack in enumerate(optimizer.stacks):
            saved = self._read(f"step-{self.progress.step}-{index}") if stack.state else {}
            for name, tensor in stack.state.items():
                tensor.copy_(saved[name])
        optimizer.assign()

    def _write(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        with replacing(self.folder / f"{name}.safetensors") as file:
            file.write(safetensors.torch.save({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}))

    def _read(self, name: str) -> dict[str, Tensor]:
        try:
            return safetensors.torch.load_file(self.folder / f"{name}.safetensors")
        except (FileNotFoundError, safetensors.SafetensorError) as error:
            raise FormatError(f"the checkpoint is damaged ({error}); delete {self.folder} to start again") from None
