"""`generate`: text from a prompt, piece by piece, by transformers' `generate`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from spmul._core.errors import ArgumentError, FormatError
from spmul.models._compiling import write_tokens
from spmul.models._data import longest_context
from spmul.models._load import load
from spmul.models._options import check_count
from spmul.models._prompts import chat_text
from spmul.models._source import folder_of, is_language_model, read_tokenizer
from spmul.models._streaming import streamed

Prompt = str | Sequence[Mapping[str, Any]]

_BODIES = ("content", "tool_calls")
# Logits over a lower one would overflow, and this one already leaves only the likeliest token.
_LEAST_TEMPERATURE = 1e-20


def generate(
    model: Any,
    prompt: Prompt,
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    chat: bool = False,
    system: str | None = None,
    compile: bool | None = None,
    tokenizer: Any = None,
) -> Iterator[str]:
    """Yields the text that follows a prompt, as it is written.

    It stops at an end token, after `max_new_tokens`, or when the model's context is full. The model's generation
    config applies, such as its `repetition_penalty`, but for its settings of sampling and beam search.

    Args:
        model: A language model from `load`; or its folder or hub name, to run it on the GPU if there is one.
        prompt: The start of the text; or a conversation, as a list of messages with a "role" and a "content".
        max_new_tokens: The most tokens to write.
        temperature: 0 always takes the likeliest token. Anything more samples.
        top_p: Samples only from the likeliest tokens that have this much of the probability.
        seed: Makes sampling repeatable.
        chat: Gives the prompt as a user's message, in the model's chat template.
        system: A system prompt. It implies `chat`.
        compile: Whether to compile the model's step on a GPU. By default, if the text may be long enough to repay it.
        tokenizer: By default the one in the model's folder.
    """
    messages = _messages(prompt, system, chat=chat)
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
        if not model.name_or_path:
            raise ArgumentError("the model has no folder; give its tokenizer as `tokenizer`")
        tokenizer = read_tokenizer(folder_of(model.name_or_path))

    ids = _encode(tokenizer, prompt, messages)
    limit = longest_context(model, tokenizer)
    if len(ids) >= limit:
        raise ArgumentError(f"prompt has {len(ids)} tokens; expected fewer than {limit} for this model")
    ends = _end_tokens(model, tokenizer, is_chat=messages is not None)
    write = functools.partial(
        write_tokens,
        model,
        ids,
        min(max_new_tokens, limit - len(ids)),
        compile=compile,
        eos_token_id=ends or None,
        logits_processor=_sampling(temperature, top_p, seed, model.device),
        tokenizer=tokenizer,  # For the config's `stop_strings`.
    )

    def text() -> Iterator[str]:
        with contextlib.closing(streamed(write)) as tokens:
            yield from _pieces(tokenizer, ids, itertools.takewhile(lambda token: token not in ends, tokens))

    return text()


def _messages(prompt: Prompt, system: str | None, *, chat: bool) -> list[Mapping[str, Any]] | None:
    """None for a prompt that is continued as it stands."""
    if not isinstance(system, str | None):
        raise ArgumentError(f"system is a {type(system).__name__}; expected a string")
    opening: list[Mapping[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    if isinstance(prompt, str):
        return [*opening, {"role": "user", "content": prompt}] if chat or opening else None
    if not isinstance(prompt, list | tuple) or not prompt:
        raise ArgumentError(f"prompt is {prompt!r:.40}; expected a string, or a list of messages")
    for index, message in enumerate(prompt):
        if not isinstance(message, Mapping) or "role" not in message or message.keys().isdisjoint(_BODIES):
            raise ArgumentError(f"message {index} is {message!r:.60}; expected a 'role' and a 'content'")
    if opening and prompt[0]["role"] == "system":
        raise ArgumentError("system was given, but the messages begin with a system prompt; expected one of them")
    return [*opening, *prompt]


def _encode(tokenizer: Any, prompt: Prompt, messages: list[Mapping[str, Any]] | None) -> list[int]:
    if messages is not None:
        if not tokenizer.chat_template:
            raise ArgumentError("chat was asked for, but this model has no chat template")
        try:
            prompt = chat_text(tokenizer, messages, add_generation_prompt=True)
        except FormatError as error:
            raise ArgumentError(str(error)) from error
    ids: list[int] = tokenizer(prompt, add_special_tokens=messages is None, verbose=False)["input_ids"]
    if not ids and tokenizer.bos_token_id is None:
        raise ArgumentError("prompt is empty, and this model has no start token; expected some text")
    return ids or [tokenizer.bos_token_id]


def _end_tokens(model: Any, tokenizer: Any, *, is_chat: bool) -> list[int]:
    """Chat models often leave the token that ends a turn out of their generation config."""
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    if (is_chat or not ends) and tokenizer.eos_token_id not in (None, *ends):
        ends.append(tokenizer.eos_token_id)
    return ends


def _sampling(temperature: float, top_p: float, seed: int | None, device: torch.device) -> Any:
    """With Gumbel noise on the scores, the best token is a sample. transformers' own draw takes no generator."""
    random = None if seed is None else torch.Generator(device).manual_seed(seed % 2**64)

    def add_noise(_: Tensor, scores: Tensor) -> Tensor:
        waits = torch.empty_like(scores).exponential_(generator=random)
        return scores - waits.clamp_(min=torch.finfo(scores.dtype).tiny).log_()

    cooling = transformers.TemperatureLogitsWarper(max(float(temperature), _LEAST_TEMPERATURE))
    cutting = [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    return transformers.LogitsProcessorList([cooling, *cutting, add_noise] if temperature else [])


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
