"""What a model is calibrated on: the user's data, and text that it writes itself."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spmul.models import _data, _prompts
from spmul.models._corpus import Column, Text, read_text
from spmul.models._placement import fastest_copy
from spmul.models._pruning.blocks import Batch
from spmul.models._pruning.calls import refusing
from spmul.models._source import Source, is_language_model
from spmul.models._writing import write

_log = logging.getLogger(__name__)

# A layer's Hessian is well estimated from this many tokens for each of its inputs. Training a block gains from more.
_TOKENS_PER_INPUT = 10
_TOKEN_STEP = 16384
_GPU_TOKENS = 1 << 18
# A block's inputs and outputs, pruned and dense, in fp32. They may take a quarter of a card.
_BYTES_PER_ACTIVATION, _GPU_MEMORY_SHARE = 16, 0.25
# A small model's step costs a GPU the same for any of these sizes, so past this many batches they grow instead.
_MOST_BATCHES, _BATCH_TOKENS = 128, range(1024, 4097)
_CHAT_SHARE, _CHAT_SHARE_BESIDE_TEXT = 0.5, 0.25
# The time to write a token grows with the text before it.
_WRITTEN_LENGTH = 256


def default_tokens(widths: list[int], device: torch.device) -> int:
    """For a model whose layers have these numbers of inputs. The commonest is that of the hidden states."""
    needed = -(-max(widths) * _TOKENS_PER_INPUT // _TOKEN_STEP) * _TOKEN_STEP
    if device.type != "cuda":
        return needed
    memory = _GPU_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
    fitting = int(memory) // (_BYTES_PER_ACTIVATION * max(widths, key=widths.count))
    return max(needed, min(_GPU_TOKENS, fitting // _TOKEN_STEP * _TOKEN_STEP))


@dataclass(frozen=True)
class Writing:
    """How many tokens the model is to write, and the most in one sample."""

    prose: int
    conversations: int
    context: int


@dataclass(frozen=True)
class Calibration:
    """The user's data, which has been read, and the text that is still to be written."""

    given: list[Batch]
    writing: Writing | None = None
    tokenizer: Any = None

    def sample(self) -> Batch:
        """Something to try the model on before it writes."""
        return (
            self.given[-1]
            if self.given
            else {"input_ids": self.tokenizer("A few words.", return_tensors="pt").input_ids}
        )

    def batches(self, model: Any, device: torch.device) -> list[Batch]:
        if self.tokenizer is None:
            return self.given
        samples = [row for batch in self.given for row in batch["input_ids"]]
        if self.writing is not None:
            samples += _write(fastest_copy(model, device), self.tokenizer, self.writing)
        size = sum(map(len, samples)) // _MOST_BATCHES
        return _data.stacked(samples, min(max(size, _BATCH_TOKENS[0]), _BATCH_TOKENS[-1]))


def read_calibration(
    model: Any,
    processor: Any,
    *,
    text: Text | None,
    column: Column,
    images: Source | None,
    tokens: int,
    context: int | None,
    chat_share: float | None,
) -> Calibration:
    """Plans about `tokens` tokens in all. `processor` is the model's tokenizer or image processor."""
    if images is not None:
        return Calibration(_data.image_batches(model, processor, images, tokens=tokens))
    context = _data.context_length(model, processor, context)
    if chat_share is None:
        chat_share = _CHAT_SHARE if text is None else _CHAT_SHARE_BESIDE_TEXT
    chat = int(tokens * chat_share) if chat_share and is_language_model(model) and _prompts.can_chat(processor) else 0
    if text is None:
        return Calibration([], Writing(tokens - chat, chat, context), processor)
    corpus = read_text(text, processor, split="train", tokens=tokens, column=column)
    given = _data.text_batches(model, processor, corpus, tokens=max(2, tokens - chat), context=context)
    return Calibration(given, Writing(0, chat, context) if chat else None, processor)


def _write(model: Any, tokenizer: Any, plan: Writing) -> list[Tensor]:
    """The same text each time."""
    samples: list[Tensor] = []
    remedy = "give --text and --chat-share 0" if plan.conversations else "give --text"
    with refusing(f"{type(model).__name__} cannot write its own text", remedy):
        if plan.prose:
            _log.info(f"The model writes {plan.prose:,} tokens of prose to calibrate on.")
            length = max(2, min(plan.context, plan.prose, _WRITTEN_LENGTH))
            rows = write(model, tokenizer, tokens=plan.prose, length=length, chat_share=0)
            samples += rows.flatten().split(plan.context)  # Whole windows reach the later positions too.
        if plan.conversations:
            _log.info(f"The model writes {plan.conversations:,} tokens of conversations to calibrate on.")
            # A template's own system prompt may be long, and must leave room for the turns.
            opening = len(_prompts.template_tokens(tokenizer)[0])
            length = min(plan.context, _WRITTEN_LENGTH * (1 + 2 * opening // _WRITTEN_LENGTH))
            samples += write(model, tokenizer, tokens=plan.conversations, length=length, chat_share=1)
    return samples
