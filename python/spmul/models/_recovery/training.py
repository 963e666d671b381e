"""The training loop: its schedule, its measurements, and when it saves and stops."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from spmul._core.errors import ArgumentError, Error
from spmul.models._recovery.budget import Budget
from spmul.models._recovery.checkpoint import Checkpoint
from spmul.models._recovery.distiller import Distiller
from spmul.models._recovery.optimizer import Optimizer
from spmul.models._recovery.ranks import Ranks
from spmul.models._recovery.samples import Samples

# A wider layer learns less about each weight from a token, and so takes smaller steps.
_RATE_AT_WIDTH_ONE = 0.07
_WARM_UP_STEPS, _WARM_UP_FRACTION = 20, 0.1
# The last weights to enter a mask need time to settle.
_MASKS_MOVE_UNTIL = 0.8
_STATE_WEIGHT = 2.0
_MEASUREMENTS, _LEAST_STEPS_BETWEEN, _MOST_SECONDS_BETWEEN = 20, 4, 600
# Checkpoints may take one part in this many of the time.
_CHECKPOINT_ONE_IN = 20
# Compiling takes up to a minute, and then doubles the speed.
_SECONDS_WORTH_COMPILING = 150


def default_learning_rate(width: int) -> float:
    return _RATE_AT_WIDTH_ONE / math.sqrt(width)


class DivergenceError(Error, RuntimeError):
    """Training made the model much worse."""


@dataclass(kw_only=True)
class Training:
    distiller: Distiller
    optimizer: Optimizer
    samples: Samples
    checkpoint: Checkpoint
    budget: Budget
    ranks: Ranks
    learning_rate: float
    default_rate: float
    pass_tokens: int | None
    predicts_tokens: bool
    expected_seconds: float
    """What the whole budget may take."""
    closing_seconds: float
    """What to leave for writing the model."""
    tell: Callable[[float, float | None], object]
    """Hears the fraction that is done, and each new held-out divergence."""

    def run(self) -> None:
        at = self.checkpoint.progress
        self._is_updating, self._saved_step = False, at.step
        self._loss = torch.zeros(())
        if at.step:
            self.checkpoint.restore(self.optimizer)
        self._measure(is_recorded=not at.step)  # A resumed run only needs to know how long it takes.
        left = min(self.budget.seconds - self._now(), self.expected_seconds * (1 - at.fraction))
        may_compile = self.ranks.device.type == "cuda" and self.predicts_tokens  # An encoder's shapes keep changing.
        self.distiller.prepare(self.pass_tokens, compiles=may_compile and left > _SECONDS_WORTH_COMPILING)
        try:
            self._train()
        except KeyboardInterrupt:
            # Other processes may have stopped elsewhere, and half an update is no state to go on from.
            if self.ranks.size == 1 and not self._is_updating and math.isfinite(self._loss):
                with contextlib.suppress(OSError):
                    self._save()
            raise
        if at.step != at.measured_step:
            self._measure()

    def _now(self) -> float:
        return self.ranks.largest(self.budget.spent)

    def _train(self) -> None:
        at, first_step = self.checkpoint.progress, self.checkpoint.progress.step
        end = self.budget.seconds - self.closing_seconds - self._measuring_seconds
        tokens = self.budget.tokens - (at.written or 0)
        now = began = self._now()
        self._draw()
        first_fraction, step_seconds = at.fraction, 2 * self._measuring_seconds
        while now + step_seconds < end and self._step(tokens - at.trained):
            before, now = now, self._now()
            if at.step == first_step + 1:  # Compiling is no part of the schedule, and says nothing of later steps.
                began = before = now if self.distiller.is_compiled else before
            step_seconds = now - before
            timed = first_fraction + (1 - first_fraction) * (now - began) / max(end - began, 1e-9)
            at.fraction = min(1, max(timed, at.trained / max(1, tokens)))
            self.tell(at.fraction, None)
            if self._is_due(now) and now + self._measuring_seconds + step_seconds < end:
                self._measure()
                cost = self.ranks.largest(self.checkpoint.cost(self.optimizer))
                is_worth_it = min(self.ranks.largest(self.checkpoint.age), 2 * (end - now)) > _CHECKPOINT_ONE_IN * cost
                if is_worth_it or (not self._saved_step and cost < 1):
                    self._save()
                now = self._now()

    def _draw(self) -> None:
        self._drawn = self.samples.draw(
            self.checkpoint.progress.step, self.checkpoint.plan.step_tokens, self.ranks.size
        )

    def _step(self, tokens_left: float) -> bool:
        at, ranks, (batch, row_tokens) = self.checkpoint.progress, self.ranks, self._drawn
        tokens = row_tokens * len(next(iter(batch.values())))
        if at.step and tokens > tokens_left:
            return False
        # Hidden states tell much from few tokens, but a language model is judged by its predictions in the end.
        state_weight = _STATE_WEIGHT * (1 - at.fraction if self.predicts_tokens else 1)
        share = {key: rows[ranks.rank :: ranks.size].contiguous() for key, rows in batch.items()}
        self._loss = self.distiller.backward(share, row_tokens, state_weight)
        warmth = min(1, max((at.step + 1) / _WARM_UP_STEPS, at.fraction / _WARM_UP_FRACTION))
        self._is_updating = True
        rate = self.learning_rate * warmth * (1 - at.fraction)
        self.optimizer.step(rate, at.step, may_move=at.fraction < _MASKS_MOVE_UNTIL)
        at.step, at.trained = at.step + 1, at.trained + tokens
        self._is_updating = False
        # Reading the loss waits for a GPU, so the host does its own work first. Nothing is saved before this check.
        self._draw()
        if not math.isfinite(loss := ranks.largest(float(self._loss))):
            raise self._diverged(at.step - 1, f"the loss is {loss}")
        return True

    def _is_due(self, now: float) -> bool:
        at = self.checkpoint.progress
        has_advanced = int(at.fraction * _MEASUREMENTS) > int(at.measured_fraction * _MEASUREMENTS)
        is_overdue = now - self._measured_at > _MOST_SECONDS_BETWEEN
        return is_overdue or (has_advanced and at.step - at.measured_step >= _LEAST_STEPS_BETWEEN)

    def _measure(self, *, is_recorded: bool = True) -> None:
        at, began = self.checkpoint.progress, time.monotonic()
        divergence = self.distiller.measure(self.samples.held_out)
        if not at.curve and not math.isfinite(divergence):
            raise ArgumentError("the model or its teacher computes infinities or NaN; expected working models")
        # A large step lifts a good model's divergence a little, until the learning rate has fallen.
        if at.curve and not divergence < 2 * at.curve[0][1] + 0.25:
            raise self._diverged(at.step, f"the held-out divergence rose from {at.curve[0][1]:.3g} to {divergence:.3g}")
        if is_recorded:
            self._is_updating = True
            if at.curve and divergence < min(value for _, value in at.curve):
                self.optimizer.keep_as_best()
            at.curve.append((at.trained, divergence))
            at.measured_step, at.measured_fraction = at.step, at.fraction
            self._is_updating = False
        self._measuring_seconds = self.ranks.largest(time.monotonic() - began)
        self._measured_at = self._now()
        self.tell(at.fraction, divergence)

    def _save(self) -> None:
        at = self.checkpoint.progress
        if at.step != self._saved_step:
            at.seconds = self.budget.spent
            self.checkpoint.save(self.optimizer)
            self._saved_step = at.step

    def _diverged(self, step: int, sign: str) -> DivergenceError:
        return DivergenceError(
            f"training diverged at step {step}: {sign}. Repeat the command with "
            f"--learning-rate {min(self.learning_rate, self.default_rate) / 3:.1g} to go on from the last checkpoint"
        )
