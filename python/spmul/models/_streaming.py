"""Turns transformers' `generate`, which calls a streamer with each token, into an iterator."""

import sys
import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any

from torch import Tensor
from transformers.generation import BaseStreamer


class _Abandoned(BaseException):
    """Unwinds `generate` when nobody wants more tokens."""


class _Streamer(BaseStreamer):
    """Holds `generate` after each token until the next is asked for, so it never runs beside the caller's code."""

    def __init__(self) -> None:
        self.tokens: SimpleQueue[int | BaseException | None] = SimpleQueue()
        self.wanted: SimpleQueue[bool] = SimpleQueue()
        self._is_prompt = True

    def put(self, value: Tensor) -> None:
        for token in () if self._is_prompt else value.flatten().tolist():
            self.tokens.put(token)
            if not self.wanted.get():
                raise _Abandoned
        self._is_prompt = False

    def end(self) -> None:
        pass


def streamed(generate: Callable[..., Any]) -> Generator[int, None, None]:
    """The new tokens of `generate(streamer=...)`, which runs on a thread of its own. Its errors are raised here."""
    streamer = _Streamer()

    def work() -> None:
        try:
            generate(streamer=streamer)
            streamer.tokens.put(None)
        except BaseException as error:
            streamer.tokens.put(error)

    worker = threading.Thread(target=work, name="spmul generate", daemon=True)
    worker.start()
    try:
        while isinstance(found := streamer.tokens.get(), int):
            yield found
            streamer.wanted.put(True)
        if found is not None:
            raise found
    finally:
        if not sys.is_finalizing():  # A daemon thread cannot run any more then.
            streamer.wanted.put(False)
            worker.join()
