"""`recover`: checks the options, sets up the teacher, the student and the data, trains, and writes the best model."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from spmul._core.errors import ArgumentError, OutOfMemoryError
from spmul._core.extras import require
from spmul._io.plots import check_plot
from spmul.models import _folder
from spmul.models._corpus import Column, Text
from spmul.models._load import read_model
from spmul.models._options import Device, check_count, device_named, is_packed_format
from spmul.models._outputs import Reader, pooling_of
from spmul.models._recovery import curve
from spmul.models._recovery.budget import Budget, check_budget, check_positive
from spmul.models._recovery.checkpoint import MARKER, Checkpoint, earlier_plan
from spmul.models._recovery.data import Given, read_samples, write_text
from spmul.models._recovery.distiller import Distiller, is_out_of_memory
from spmul.models._recovery.optimizer import Optimizer
from spmul.models._recovery.ranks import Ranks, joined
from spmul.models._recovery.samples import Windows
from spmul.models._recovery.student import Student
from spmul.models._recovery.teacher import check_teacher, find_teacher
from spmul.models._recovery.training import Training, default_learning_rate
from spmul.models._resuming import file_stamps
from spmul.models._source import Source

_log = logging.getLogger(__name__)

CURVE_FILE = "recovery.png"
# Reading the input again, packing it and writing it.
_CLOSING_SECONDS, _CLOSING_SECONDS_PER_WEIGHT = 0.5, 2e-8


@dataclass(frozen=True, kw_only=True)
class RecoverReport:
    """What `recover` did. Divergences are from the teacher, on held-out data."""

    before: float
    after: float
    """That of the model that was written, which is the lowest on the curve."""
    curve: tuple[tuple[int, float], ...]
    """The tokens trained on, and the divergence then."""
    tokens: int
    """How many tokens, or image patches, were written and trained on."""
    written: int
    seconds: float
    """With those of the run that this one resumed."""


def recover(
    model: Source,
    out: Source,
    *,
    teacher: Source | None = None,
    text: Text | None = None,
    column: Column = None,
    images: Source | None = None,
    tokens: int | None = None,
    minutes: float | None = None,
    context: int | None = None,
    learning_rate: float | None = None,
    batch: int | None = None,
    format: str | None = None,
    plot: Source | None = None,
    device: Device = None,
    progress: Callable[[str, float, float | None], object] | None = None,
) -> RecoverReport:
    """Trains a pruned model to compute what its dense original does, and writes the result to a folder.

    If it is interrupted, the same call goes on from the last checkpoint. Under `torchrun`, call it in every process.

    Args:
        model: A pruned model's folder, or its name on the hub. It is only read.
        out: A new or empty folder.
        teacher: The model to learn from. By default the one that `prune` made this one from.
        text: As for `prune`. A language model needs none: its teacher writes text, and continues passages of this.
        column: The column of `text` to read, or several to join.
        images: A folder of images, for a vision model.
        tokens: A budget of tokens, written and trained on. By default four for each pruned weight, in 20 minutes.
        minutes: A budget of time for the whole call, in place of `tokens`.
        context: The tokens in one sample. By default up to 1024.
        learning_rate: The largest step, as a fraction of a typical weight. By default less for a wider model.
        batch: The tokens in one pass through the model. It sets the memory used, and by default is what fits.
        format: "packed" or "dense". By default the input's.
        plot: A PNG, SVG or PDF file for the curve, besides the one in `out`.
        device: By default the GPU, if there is one.
        progress: Called with "writing" or "training", the fraction of that which is done, and a new held-out
            divergence or None.
    """
    began, out = time.monotonic(), Path(out).expanduser()
    check_budget(tokens, minutes)
    check_count("context", context, least=2)
    check_count("batch", batch, least=1)
    check_positive("learning_rate", learning_rate)
    is_packed = None if format is None else is_packed_format(format)
    plot = None if plot is None else Path(plot).expanduser()
    check_plot(plot, new_folder=out)
    require("matplotlib.figure", "recover")
    given = Given(text=text, column=column, images=images, context=context)
    with joined(device_named(device)) as ranks, _advice_on_memory(), torch.inference_mode(False):
        ranks.by_first(functools.partial(_folder.check_output, out, MARKER))
        source = _folder.whole_folder(model)
        teacher_folder = find_teacher(teacher, source)
        for folder in (source, teacher_folder):
            if out.resolve().is_relative_to(folder.resolve()):
                raise ArgumentError(f"out is {out}, in the model {folder}; expected a folder outside it")
        run = _Run(source, teacher_folder, ranks, progress if progress and ranks.rank == 0 else lambda *_: None)
        run.prepare(out, given, tokens, minutes, began)
        run.train(learning_rate, batch)
        record = _folder.read_record(source)
        if record.get("original") is None:
            record["original"] = _folder.original_name(teacher or teacher_folder, teacher_folder)
        return run.finish(out, record, is_packed, plot)


class _Run:
    def __init__(self, source: Path, teacher: Path, ranks: Ranks, tell: Callable[[str, float, float | None], object]):
        self._source, self._teacher_folder, self._ranks, self._tell = source, teacher, ranks, tell
        dtype = torch.bfloat16 if ranks.device.type == "cuda" else torch.float32
        # FSDP2 moves a model block by block, but the teacher must be whole while it writes.
        self._student = Student(source, dtype, ranks.device if ranks.size == 1 else torch.device("cpu"))
        self._teacher = read_model(teacher, ranks.device, dtype, pack=False).requires_grad_(False)
        check_teacher(self._teacher, self._student.model, teacher, source)
        self._weights = sum(self._student.model.get_parameter(name).numel() for name in self._student.forms)

    def prepare(self, out: Path, given: Given, tokens: int | None, minutes: float | None, began: float) -> None:
        ranks, student = self._ranks, self._student
        pruned = sum(student.model.get_parameter(name).numel() for name in student.pruned)
        self._budget = Budget.of(tokens, minutes, weights=pruned, began=began)
        plan = ranks.by_first(lambda: earlier_plan(out) or self._budget.plan(self._weights, ranks.device, ranks.size))
        self._samples, digest = read_samples(given, student.model, self._teacher, self._source, plan)
        settings = {
            "model": file_stamps(self._source),
            "teacher": file_stamps(self._teacher_folder),
            "data": digest,
            "budget": [tokens and int(tokens), minutes and float(minutes)],
            "context": given.context and int(given.context),
        }
        self._checkpoint = Checkpoint(out, settings, plan, ranks)
        self._budget.began -= self._checkpoint.progress.seconds
        if step := self._checkpoint.progress.step:
            _log.info(f"Resuming after step {step}.")

    def train(self, learning_rate: float | None, batch: int | None) -> None:
        ranks, student, budget = self._ranks, self._student, self._budget
        if isinstance(samples := self._samples, Windows):
            write_text(
                samples, self._teacher, self._checkpoint, budget, ranks, lambda done: self._tell("writing", done, None)
            )
            torch.cuda.empty_cache()  # Writing leaves large blocks, which training would only split.
        default_rate = default_learning_rate(student.width)
        pooling = pooling_of(self._source)
        distiller = Distiller(Reader(student.model, pooling), Reader(self._teacher, pooling), ranks)
        self._optimizer = Optimizer(student.model, student.forms, ranks)
        Training(
            distiller=distiller,
            optimizer=self._optimizer,
            samples=samples,
            checkpoint=self._checkpoint,
            budget=budget,
            ranks=ranks,
            learning_rate=learning_rate or default_rate,
            default_rate=default_rate,
            pass_tokens=batch,
            predicts_tokens=isinstance(samples, Windows),
            expected_seconds=budget.expected_seconds(self._weights, ranks.device, ranks.size),
            closing_seconds=_CLOSING_SECONDS + _CLOSING_SECONDS_PER_WEIGHT * self._weights,
            tell=functools.partial(self._tell, "training"),
        ).run()

    def finish(self, out: Path, record: dict[str, object], is_packed: bool | None, plot: Path | None) -> RecoverReport:
        at, is_first = self._checkpoint.progress, self._ranks.rank == 0
        before, after = at.curve[0][1], min(divergence for _, divergence in at.curve)
        tokens = at.trained + (at.written or 0)
        trained = {name: values for name, values in self._optimizer.best() if is_first} if after < before else {}
        if is_first and not trained:
            cause = "no step lowered the held-out divergence" if at.step else "the time ran out before the first step"
            warnings.warn(f"{cause}, so the model is written unchanged; give it a larger budget", stacklevel=3)

        def write() -> None:
            model = self._student.result(trained, pack=self._student.is_packed if is_packed is None else is_packed)
            notes = record | {"recovery": {"tokens": tokens, "curve": at.curve}}
            draw = functools.partial(curve.draw, at.curve)
            _folder.save_model(model, out, self._source, notes, add_files=lambda draft: draw(draft / CURVE_FILE))
            if plot is not None:
                draw(plot)

        self._ranks.by_first(write)
        return RecoverReport(
            before=before,
            after=after,
            curve=tuple((count, divergence) for count, divergence in at.curve),
            tokens=tokens,
            written=at.written or 0,
            seconds=self._budget.spent,
        )


@contextlib.contextmanager
def _advice_on_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            "recover ran out of memory. It needs 15 bytes for each weight of the blocks, and room for one batch. Stop "
            "other programs on the device, give a smaller --batch, or spread the run over more GPUs with torchrun; "
            "it will go on from the last checkpoint"
        ) from error
