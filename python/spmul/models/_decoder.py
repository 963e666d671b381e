"""Runs a language model on a prompt, then one token at a time."""

from __future__ import annotations

import inspect
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from spmul._core.errors import ArgumentError
from spmul.models._llama import LlamaSteps

# Fused attention copies a mask whose rows are not aligned.
_CACHE_ALIGNMENT = 16
# Releases of transformers and families of models have different names for it.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class CachedForward:
    """A model's forward pass, which remembers the tokens so far. Unless given a cache, the model makes its own."""

    def __init__(self, model: Any, cache: Cache | None = None) -> None:
        self._model, self.cache = model, cache
        self._arguments = inspect.signature(model.forward).parameters
        names = [name for name in _CACHE_NAMES if name in self._arguments]
        if not names:
            raise ArgumentError(f"{type(model).__name__} takes no cache, so spmul cannot make it write")
        self._cache_name = names[0]

    def __call__(self, tokens: Tensor, **optional: object) -> Tensor:
        """For `[batch, count]` further tokens, the `[batch, vocabulary]` logits of the next ones."""
        optional |= {self._cache_name: self.cache, "logits_to_keep": 1}
        output = self._model(tokens, use_cache=True, **{k: v for k, v in optional.items() if k in self._arguments})
        self.cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits


class _OwnSteps:
    """What `LlamaSteps` does, for any model."""

    def __init__(self, model: Any, static: Cache | None) -> None:
        self._forward, self._static = CachedForward(model, static), static
        self.is_static = static is not None

    def read(self, prompt: Tensor) -> Tensor:
        if self._static is not None:
            self._static.reset()
        self._forward.cache = self._static
        return self._forward(prompt[None])[0]

    def step(self, token: Tensor, position: Tensor) -> Tensor:
        return self._forward(token[None], position_ids=position[None])[0]


class Decoder:
    """One sequence of up to `length` tokens. On a GPU each step replays a CUDA graph over a static cache."""

    @torch.no_grad()
    def __init__(self, model: Any, length: int) -> None:
        length = -(-length // _CACHE_ALIGNMENT) * _CACHE_ALIGNMENT
        on_gpu = model.device.type == "cuda"
        self._steps: LlamaSteps | _OwnSteps
        if LlamaSteps.suits(model, length):
            self._steps = LlamaSteps(model, length)
        else:
            self._steps = _OwnSteps(model, _static_cache(model, length) if on_gpu else None)
        self._token = torch.zeros(1, dtype=torch.long, device=model.device)
        self._position = torch.zeros_like(self._token)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._logits = torch.empty(0)
        if on_gpu and self._steps.is_static:
            with torch.cuda.device(model.device):
                self._capture()

    @property
    def uses_graph(self) -> bool:
        return self._graph is not None

    @torch.no_grad()
    def start(self, prompt: Tensor) -> Tensor:
        """Begins a new sequence, and returns the logits of the token after the prompt."""
        self._position.fill_(len(prompt))
        return self._steps.read(prompt.to(self._token.device))

    @torch.no_grad()
    def step(self, token: Tensor) -> Tensor:
        """Appends a token, and returns the next one's logits. The following step may overwrite them."""
        self._token.copy_(token)
        if self._graph is None:
            return self._advance()
        self._graph.replay()
        return self._logits

    def tokens(self, prompt: Tensor, count: int, choose: Callable[[Tensor], Tensor] = torch.argmax) -> Iterator[int]:
        """The `count` tokens after the prompt, each chosen from its logits."""
        token = choose(self.start(prompt))
        yield int(token)
        for _ in range(count - 1):
            token = choose(self.step(token))
            yield int(token)

    def _advance(self) -> Tensor:
        logits = self._steps.step(self._token, self._position)
        self._position += 1
        return logits

    def _capture(self) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._advance()  # Allocates the cache and the libraries' workspaces.
            can_capture = not _waits_for_gpu(self._advance)
        torch.cuda.current_stream().wait_stream(stream)
        if not can_capture:
            warnings.warn("this model waits for the GPU in each step, so it runs without a CUDA graph", stacklevel=4)
            return
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._logits = self._advance()


def _static_cache(model: Any, length: int) -> Cache | None:
    """A preallocated cache, or None for a model whose state is more than keys and values."""
    if not getattr(model, "_can_compile_fullgraph", False):
        return None
    layers = transformers.StaticCache(config=model.config, max_cache_len=length).layers
    if not all(type(layer).__name__ in ("StaticLayer", "StaticSlidingWindowLayer") for layer in layers):
        return None
    # Sliding layers count their tokens in Python, which a graph would freeze. The mask slides without them.
    return Cache(layers=[StaticLayer(max_cache_len=length) for _ in layers])


def _waits_for_gpu(work: Callable[[], object]) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def prompt_speed(model: Any, prompt: Tensor, *, repeats: int) -> float:
    """Tokens a second from the start of a prompt to the first new token."""
    decoder = Decoder(model, len(prompt))
    return len(prompt) / _median_seconds(lambda: decoder.tokens(prompt, 1), repeats)


def decode_speed(model: Any, prompt: Tensor, *, new_tokens: int, repeats: int) -> float:
    """Tokens a second at batch 1, after the prompt has been read."""
    decoder = Decoder(model, len(prompt) + new_tokens)

    def after_prompt() -> Iterator[int]:
        tokens = decoder.tokens(prompt, new_tokens + 1)
        next(tokens)
        return tokens

    return new_tokens / _median_seconds(after_prompt, repeats)


def _median_seconds(prepare: Callable[[], Iterator[int]], repeats: int) -> float:
    seconds = []
    for _ in range(repeats + 1):
        tokens = prepare()
        start = time.perf_counter()
        list(tokens)  # Each token is read on the host, so the GPU has finished.
        seconds.append(time.perf_counter() - start)
    return sorted(seconds[1:])[repeats // 2]  # The first run warms up.
