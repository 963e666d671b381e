"""Prompts that set a language model writing prose or conversations.

A prompt is a row of numbers. One of zero or more is a token that is given. A negative one is a gap, which the model
fills until it ends its turn or has written that many tokens.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from spmul._core.errors import FormatError

_QUESTION, _ANSWER = "SPMULQUESTION", "SPMULANSWER"


def start_tokens(tokenizer: Any) -> list[int]:
    """The start token, if the tokenizer leads every text with one."""
    return [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Every token that may end a turn or a document."""
    ends = getattr(model.generation_config, "eos_token_id", None)
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    return sorted({*special, *tokenizer.all_special_ids, *([ends] if isinstance(ends, int) else ends or [])})


def prose(tokenizer: Any, rows: int, length: int, seeds: Tensor | None, random: torch.Generator) -> Tensor:
    """Each document begins with a passage of `seeds`, or with a random token so that the subjects vary."""
    passage = 1 if seeds is None else max(1, min(length // 8, len(seeds)))
    shape = (rows, length // passage + 1, 1)
    if seeds is None:
        # Tokenizers number common pieces first, and squaring favours those.
        openings = (torch.rand(shape, generator=random).square() * tokenizer.vocab_size).long()
    else:
        openings = seeds[torch.randint(len(seeds) - passage + 1, shape, generator=random) + torch.arange(passage)]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    before, after = (
        torch.tensor(tokens, dtype=torch.long).expand(*shape[:2], -1)
        for tokens in (start_tokens(tokenizer), [-length, *end])
    )
    return _fitted(torch.cat([before, openings, after], dim=2).flatten(1), length)


def _has_text(message: Mapping[str, Any]) -> bool:
    return isinstance(message.get("content"), str)


def chat_text(tokenizer: Any, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = False) -> str:
    """A conversation as the chat template lays it out."""
    # Some text-and-vision templates take only a list of parts. Given a string they fail, or drop it without a word.
    in_parts = [
        {**message, "content": [{"type": "text", "text": message["content"]}]} if _has_text(message) else message
        for message in messages
    ]
    said = next((each["content"].strip() for each in messages if each["role"] == "user" and _has_text(each)), "")
    texts: list[str] = []
    errors = []
    for form in (messages, in_parts):
        try:
            texts += [tokenizer.apply_chat_template(form, tokenize=False, add_generation_prompt=add_generation_prompt)]
        except Exception as error:  # A template is a program, and may raise anything.
            errors.append(error)
        if texts and said in texts[-1]:
            return texts[-1]
    if not texts:
        raise FormatError(f"the model's chat template refuses the conversation: {errors[0]}") from errors[0]
    return texts[0]


def template_tokens(tokenizer: Any) -> list[list[int]]:
    """What the chat template puts before the first question, before an answer, and before the next question."""
    question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
    first, second = (
        chat_text(tokenizer, turns, add_generation_prompt=True) for turns in ([question], [question, answer, question])
    )
    if _QUESTION not in first or _ANSWER not in second:
        raise FormatError("the model's chat template leaves out a user's turn or its answer")
    texts = [*first.split(_QUESTION)[:2], second.split(_ANSWER)[1].split(_QUESTION)[0]]
    return [tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts]


def can_chat(tokenizer: Any) -> bool:
    try:
        return bool(tokenizer.chat_template and template_tokens(tokenizer))
    except FormatError as error:
        warnings.warn(f"the model writes no conversations, as {error}", stacklevel=2)
        return False


def conversations(tokenizer: Any, rows: int, length: int) -> Tensor:
    """The chat template with gaps for both sides. Left an empty user turn, a chat model makes up a question."""
    opening, to_answer, to_question = template_tokens(tokenizer)
    # The limits keep a model that rambles from leaving no room for an answer, or for a second turn.
    turn = [-max(1, length // 4), *to_answer, -max(1, length // 2), *to_question]
    opening = opening or start_tokens(tokenizer) or to_question  # The model needs a token to start from.
    return _fitted(torch.tensor([opening + turn * length]), length).expand(rows, -1)


def _fitted(prompts: Tensor, length: int) -> Tensor:
    """Writing a token passes at most a gap and a given token, so twice the length is always enough."""
    return torch.nn.functional.pad(prompts[:, : 2 * length], (0, max(0, 2 * length - prompts.shape[1])), value=-length)
