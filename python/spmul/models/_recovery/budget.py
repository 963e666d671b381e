"""What a run may spend, and the sizes that suit that."""

from __future__ import annotations

import math
import numbers
import time
from dataclasses import dataclass

import torch

from spmul._core.errors import ArgumentError
from spmul.models._options import check_count

_DEFAULT_TOKENS_PER_WEIGHT = 4
_DEFAULT_SECONDS = 20 * 60
# Writing a token takes about as long as training on one, and each is worth training on four times.
_WRITING_SHARE = 0.2
# Rough rates, which only choose sizes: the clock itself keeps the budget.
_GPU_FLOPS, _THREAD_FLOPS = 1.5e14, 4e10
_FLOPS_PER_WEIGHT = 10  # For a token: the teacher's pass, the student's two, and their heads.
_TOKENIZED_PER_SECOND = 20_000  # Of the budget, which gives the tokenizer about a twentieth of it.
_GIVEN_TOKENS = 1 << 16, 1 << 27
_MOST_STEP_TOKENS = {"cuda": 32768, "cpu": 2048}
# A smaller step takes a GPU no less time, since the host cannot launch its kernels faster.
_LEAST_TIMED_STEP_TOKENS = {"cuda": 16384, "cpu": 256}
_LEAST_HELD_OUT_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Is made once, so that a run can resume on other hardware."""

    step_tokens: int
    given_tokens: int
    """The most to take of the user's data."""
    written_tokens: int
    """The most for the teacher to write, besides those held out."""
    held_out_tokens: int


@dataclass(kw_only=True)
class Budget:
    """Either limit may be infinite. Both count writing as well as training."""

    tokens: float
    seconds: float
    began: float
    """A `time.monotonic()`. A resumed run sets it back by what it had spent."""

    @classmethod
    def of(cls, tokens: int | None, minutes: float | None, *, weights: int, began: float) -> Budget:
        if minutes is not None:
            return cls(tokens=math.inf, seconds=60 * float(minutes), began=began)
        if tokens is not None:
            return cls(tokens=int(tokens), seconds=math.inf, began=began)
        return cls(tokens=_DEFAULT_TOKENS_PER_WEIGHT * weights, seconds=_DEFAULT_SECONDS, began=began)

    @property
    def spent(self) -> float:
        return time.monotonic() - self.began

    @property
    def writing_seconds(self) -> float:
        return _WRITING_SHARE * self.seconds

    def expected_seconds(self, weights: int, device: torch.device, processes: int) -> float:
        return min(self.seconds, self.tokens / _tokens_per_second(weights, device, processes))

    def plan(self, weights: int, device: torch.device, processes: int) -> Plan:
        expected = max(1, min(self.tokens, self.seconds * _tokens_per_second(weights, device, processes)))
        # A longer run is best spent on both more steps and larger ones.
        step = min(2 ** round(math.log2(3 * expected**0.5)), _MOST_STEP_TOKENS[device.type] * processes)
        if expected < self.tokens:
            step = max(step, _LEAST_TIMED_STEP_TOKENS[device.type] * processes)
        given = min(expected, self.seconds * _TOKENIZED_PER_SECOND, _GIVEN_TOKENS[1])
        return Plan(
            step_tokens=step,
            given_tokens=int(max(given, _GIVEN_TOKENS[0])),
            written_tokens=int(min(expected / 2, _WRITING_SHARE * self.tokens)),
            held_out_tokens=max(_LEAST_HELD_OUT_TOKENS, step // processes),
        )


def _tokens_per_second(weights: int, device: torch.device, processes: int) -> float:
    flops = _GPU_FLOPS if device.type == "cuda" else _THREAD_FLOPS * torch.get_num_threads()
    return processes * flops / (_FLOPS_PER_WEIGHT * weights)


def check_budget(tokens: int | None, minutes: float | None) -> None:
    check_count("tokens", tokens, least=2)
    check_positive("minutes", minutes)
    if tokens is not None and minutes is not None:
        raise ArgumentError(f"tokens is {tokens} and minutes is {minutes}; expected at most one of them")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
        raise ArgumentError(f"{name} is {value!r}; expected a number above 0")
