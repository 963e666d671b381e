"""How fast a language model reads a prompt and writes after it, by the path that `generate` takes."""

import statistics
import time
from typing import Any

from torch import Tensor
from transformers.generation import BaseStreamer

from spmul.models._compiling import write_tokens

_STARTING_STEPS = 4  # Each text has a new cache, so its first steps record the CUDA graph again.


class _Clock(BaseStreamer):
    """When the prompt, and then each new token, reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _times(model: Any, prompt: Tensor, count: int, compile: bool | None) -> list[float]:
    clock = _Clock()
    write_tokens(model, prompt.tolist(), count, compile=compile, streamer=clock, eos_token_id=None, stop_strings=None)
    return clock.times


def prompt_speed(model: Any, prompt: Tensor, *, repeats: int) -> float:
    """Tokens a second from the start of a prompt to the first new token."""
    runs = [_times(model, prompt, 1, False) for _ in range(repeats + 1)]
    return len(prompt) / statistics.median(first - start for start, first in runs[1:])  # The first run warms up.


def decode_speed(model: Any, prompt: Tensor, *, new_tokens: int, repeats: int, compile: bool | None = None) -> float:
    """Tokens a second at batch 1, after the prompt has been read. `compile` is as for `generate`."""
    skipped = min(_STARTING_STEPS, new_tokens // 2)
    runs = [_times(model, prompt, new_tokens + 1, compile)[1 + skipped :] for _ in range(repeats + 1)]
    return statistics.median((len(times) - 1) / (times[-1] - times[0]) for times in runs[1:])
