"""Prompts that set a language model writing prose or conversations.

A prompt is a row of numbers. One of zero or more is a token that is given. A negative one is a gap, which the model
fills until it ends its turn or has written that many tokens.
"""

from __future__ import annotations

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


def conversations(tokenizer: Any, rows: int, length: int) -> Tensor:
    """The chat template with gaps for both sides. Left an empty user turn, a chat model makes up a question."""
    question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
    try:
        first, second = (
            tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            for turns in ([question], [question, answer, question])
        )
        texts = first.split(_QUESTION)[0], first.split(_QUESTION)[1], second.split(_ANSWER)[1].split(_QUESTION)[0]
    except Exception as error:  # A template is a program, and may raise anything.
        raise FormatError(f"the chat template cannot lay out a user's turn and its answer: {error}") from error
    opening, to_answer, to_question = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts)
    # The limits keep a model that rambles from leaving no room for an answer, or for a second turn.
    turn = [-max(1, length // 4), *to_answer, -max(1, length // 2), *to_question]
    opening = opening or start_tokens(tokenizer) or to_question  # The model needs a token to start from.
    return _fitted(torch.tensor([opening + turn * length]), length).expand(rows, -1)


def _fitted(prompts: Tensor, length: int) -> Tensor:
    """Writing a token passes at most a gap and a given token, so twice the length is always enough."""
    return torch.nn.functional.pad(prompts[:, : 2 * length], (0, max(0, 2 * length - prompts.shape[1])), value=-length)
