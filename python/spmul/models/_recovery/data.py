"""Reads the user's data, and has the teacher write the rest."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spmul._core.errors import ArgumentError
from spmul.models import _data
from spmul.models._corpus import Column, Corpus, Text, read_text
from spmul.models._recovery.budget import Budget, Plan
from spmul.models._recovery.checkpoint import Checkpoint
from spmul.models._recovery.ranks import Ranks
from spmul.models._recovery.samples import Documents, Images, Samples, Windows
from spmul.models._resuming import fingerprint
from spmul.models._source import Source, is_language_model, read_tokenizer
from spmul.models._writing import write

_CHARACTERS_PER_TOKEN = 4
_READ_AHEAD = 16  # `read_text` takes this many times the tokens that it is asked for.
_RUN_OF_DOCUMENTS = 64
_MOST_IMAGE_TOKENS = 1 << 20  # About 3 GB of pixels.
# The time to write a token grows with the text before it, so longer windows are made of several texts.
_LONGEST_WRITTEN = 512
_PIECE_TOKENS = 1 << 23
# At 1, a small model's unlikely tokens breed more of them, and its text turns to noise. At 0.7 it falls into loops.
_TEMPERATURE = 0.85
_CHAT_SHARE, _CHAT_SHARE_BESIDE_TEXT = 0.5, 0.25


@dataclass(frozen=True, kw_only=True)
class Given:
    """The options that say what to train on."""

    text: Text | None
    column: Column
    images: Source | None
    context: int | None


def read_samples(given: Given, student: Any, teacher: Any, folder: Path, plan: Plan) -> tuple[Samples, str]:
    """The user's data, and its digest. A language model's `Windows` still lack the written text."""
    is_language, held_out = is_language_model(student), plan.held_out_tokens
    if given.images is not None or student.main_input_name != "input_ids" or (given.text is None and not is_language):
        tokens = min(plan.given_tokens, _MOST_IMAGE_TOKENS)
        batches = _data.input_batches(  # It also refuses what the model cannot read.
            student, folder, text=given.text, images=given.images, tokens=tokens, context=None, device=teacher.device
        )
        images = [image for batch in batches for image in batch["pixel_values"]]
        patches = _data.token_count(student, batches) // len(images)
        return Images(images, patches, held_out, teacher.device), fingerprint(images)

    tokenizer = read_tokenizer(folder)
    context = min(_data.context_length(model, tokenizer, given.context) for model in (student, teacher))
    runs = [] if given.text is None else list(_runs(given.text, given.column, tokenizer, plan.given_tokens))
    if is_language:
        pieces = [torch.tensor(_data.token_stream(tokenizer, run), dtype=torch.int32) for run in runs]
        stream = torch.cat([torch.empty(0, dtype=torch.int32), *pieces])
        if given.text is not None and len(stream) < 2:
            raise ArgumentError("the text is empty; expected at least two tokens")
        context = given.context or min(context, max(2, plan.step_tokens // 2))
        return Windows(stream, tokenizer, context, held_out), fingerprint([stream])

    corpus = Corpus(  # A repeated document might be both trained on and held out.
        documents=list(dict.fromkeys(text for run in runs for text in run.documents)),
        conversations=list(dict.fromkeys(text for run in runs for text in run.conversations)),
    )
    batches = _data.text_batches(student, tokenizer, corpus, tokens=None, context=context)
    documents = [row for batch in batches for row in batch["input_ids"]]
    return Documents(documents, tokenizer, held_out), fingerprint(documents)


def _runs(text: Text, column: Column, tokenizer: Any, tokens: int) -> Iterator[Corpus]:
    """Runs of documents from all over the text, with about `tokens` tokens at most."""
    corpus = read_text(text, tokenizer, split="train", tokens=tokens // _READ_AHEAD, column=column)
    room, size = tokens * _CHARACTERS_PER_TOKEN, sum(map(len, corpus.documents + corpus.conversations))
    for texts, kind in ((corpus.documents, "documents"), (corpus.conversations, "conversations")):
        for first in range(0, len(texts), _RUN_OF_DOCUMENTS * max(1, round(size / room))):
            yield Corpus(**{kind: [each[:room] for each in texts[first : first + _RUN_OF_DOCUMENTS]]})


def write_text(
    windows: Windows,
    teacher: Any,
    checkpoint: Checkpoint,
    budget: Budget,
    ranks: Ranks,
    tell: Callable[[float], object],
) -> None:
    """Each process writes its share, in pieces that an interruption does not lose. `tell` hears the fraction done."""
    at, wanted = checkpoint.progress, max(windows.context, checkpoint.plan.written_tokens) + windows.written_held_out
    missing = 0 if at.written is not None else wanted - sum(map(Tensor.numel, checkpoint.texts()))
    share, seconds = math.ceil(missing / ranks.size), budget.writing_seconds * missing / wanted
    index, length = len(checkpoint.texts(ranks.rank)), windows.context // math.ceil(windows.context / _LONGEST_WRITTEN)
    ranks.wait()
    began, left, done = time.monotonic(), share, 0

    def count(tokens: int) -> None:
        nonlocal done
        done += tokens
        tell(min(1, max(done / share, (time.monotonic() - began) / seconds)))

    while left > 0:
        asked, has_text = min(left, _PIECE_TOKENS), len(windows.given) > 0
        rows = write(
            teacher,
            windows.tokenizer,
            tokens=asked,
            length=length,
            chat_share=_CHAT_SHARE_BESIDE_TEXT if has_text else _CHAT_SHARE,
            seeds=windows.given.long() if has_text else None,
            seed=1 + index + (ranks.rank << 20),  # `prune` calibrated on the text of seed 0.
            temperature=_TEMPERATURE,
            deadline=began + seconds,
            progress=count,
        )
        if rows.shape[1] == length or not index:  # The deadline cut them short, and they only beat having none.
            checkpoint.add_text(rows, index)
        at.seconds = budget.spent
        checkpoint.note()
        left, index = left - asked if rows.numel() >= asked else 0, index + 1
    ranks.wait()
    written = torch.cat([rows.flatten() for rows in checkpoint.texts()])
    windows.add_written(written)
    if at.written is None:
        at.written = max(0, len(written) - windows.written_held_out)
        checkpoint.note()
