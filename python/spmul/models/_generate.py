"""`generate`: text from a prompt, piece by piece."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from spmul._core.errors import ArgumentError
from spmul.models._data import longest_context
from spmul.models._decoder import Decoder
from spmul.models._load import load
from spmul.models._options import check_count
from spmul.models._source import folder_of, is_language_model, read_tokenizer


def generate(
    model: Any,
    prompt: str,
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    chat: bool = False,
    tokenizer: Any = None,
) -> Iterator[str]:
    """Yields the text that follows a prompt, as it is written. On a GPU each step replays a CUDA graph.

    It stops at an end token, after `max_new_tokens`, or when the model's context is full.

    Args:
        model: A language model from `load`; or its folder or hub name, to run it on the GPU if there is one.
        prompt: The start of the text.
        max_new_tokens: The most tokens to write.
        temperature: 0 always takes the likeliest token. Anything more samples.
        top_p: Samples only from the likeliest tokens that have this much of the probability.
        seed: Makes sampling repeatable.
        chat: Gives the prompt as a user's message, in the model's chat template.
        tokenizer: By default the one in the model's folder.
    """
    if not isinstance(prompt, str):
        raise ArgumentError(f"prompt is a {type(prompt).__name__}; expected a string")
    check_count("max_new_tokens", max_new_tokens, least=1)
    if not 0 <= temperature < math.inf:
        raise ArgumentError(f"temperature is {temperature}; expected 0 or more")
    if not 0 < top_p <= 1:
        raise ArgumentError(f"top_p is {top_p}; expected more than 0 and at most 1")
    if isinstance(model, str | os.PathLike):
        model = load(model, device=None)
    if not is_language_model(model):
        raise ArgumentError(f"model is a {type(model).__name__}; expected one that predicts the next token")
    if tokenizer is None:
        tokenizer = read_tokenizer(folder_of(model.name_or_path))

    ids = _encode(tokenizer, prompt, chat=chat)
    limit = longest_context(model, tokenizer)
    if len(ids) >= limit:
        raise ArgumentError(f"prompt has {len(ids)} tokens; expected fewer than {limit} for this model")
    count = min(max_new_tokens, limit - len(ids))
    choose = _sampler(temperature, top_p, seed, model.device) if temperature else torch.argmax
    tokens = Decoder(model, len(ids) + count).tokens(torch.tensor(ids), count, choose)
    ends = model.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    return _pieces(tokenizer, ids, itertools.takewhile(lambda token: token not in ends, tokens))


def _encode(tokenizer: Any, prompt: str, *, chat: bool) -> list[int]:
    if chat:
        if not tokenizer.chat_template:
            raise ArgumentError("chat was asked for, but this model has no chat template")
        message = {"role": "user", "content": prompt}
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    ids: list[int] = tokenizer(prompt, add_special_tokens=not chat, verbose=False)["input_ids"]
    if not ids and tokenizer.bos_token_id is None:
        raise ArgumentError("prompt is empty, and this model has no start token; expected some text")
    return ids or [tokenizer.bos_token_id]


def _sampler(temperature: float, top_p: float, seed: int | None, device: torch.device) -> Callable[[Tensor], Tensor]:
    random = None if seed is None else torch.Generator(device).manual_seed(seed % 2**64)

    def choose(logits: Tensor) -> Tensor:
        logits = logits.double()
        chances = ((logits - logits.max()) / temperature).softmax(-1)
        if top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances.scatter_(0, order, ranked * (ranked.cumsum(0) - ranked < top_p))
        return torch.multinomial(chances, 1, generator=random)[0]

    return choose


def _pieces(tokenizer: Any, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """A token may be part of a character, and its leading space may show only after other tokens."""

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    context, pending = prompt[-8:], []
    for token in tokens:
        pending.append(token)
        piece = decode(context + pending)[len(decode(context)) :]
        if piece and not piece.endswith("\ufffd"):
            yield piece
            context, pending = pending, []
    if piece := decode(context + pending)[len(decode(context)) :]:
        yield piece
