"""Text and images, cut into batches for calibration and evaluation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.image_utils import load_image

from spmul._core.errors import ArgumentError
from spmul._core.extras import require
from spmul.models._corpus import Column, Corpus, Text, read_text
from spmul.models._placement import fastest_copy
from spmul.models._prompts import start_tokens
from spmul.models._pruning.blocks import Batch
from spmul.models._source import Source, is_language_model, read_image_processor, read_tokenizer, takes_images
from spmul.models._writing import write

T = TypeVar("T")

_LONGEST_DEFAULT_CONTEXT = 1024
_BATCH_TOKENS = 1024
_IMAGES_PER_BATCH = 4
_USUAL_PATCHES = 196
_SAMPLED_LENGTH, _SAMPLED_TOKENS, _SAMPLED_PATCHES = 256, {"cpu": 1024, "cuda": 16384}, 1 << 16


def input_batches(
    model: Any,
    folder: Path,
    *,
    text: Text | None,
    images: Source | None,
    tokens: int | None,
    context: int | None,
    device: torch.device,
    column: Column = None,
    split: str = "train",
) -> list[Batch]:
    """About `tokens` tokens of whatever the model in `folder` reads. None is all of a text, or a sample of the rest."""
    check_inputs(model, text, images)
    processor = read_processor(model, folder)
    if images is not None:
        return image_batches(model, processor, images, tokens=tokens or _SAMPLED_PATCHES)
    context = context_length(model, processor, context)
    if text is None:
        tokens = tokens or _SAMPLED_TOKENS[device.type]
        length = min(context, tokens, _SAMPLED_LENGTH)
        # Pruning and recovery use the seeds from 0 up, so they have not seen this text.
        return stacked(list(write(fastest_copy(model, device), processor, tokens=tokens, length=length, seed=-1)))
    corpus = read_text(text, processor, split=split, tokens=tokens, column=column)
    return text_batches(model, processor, corpus, tokens=tokens, context=context)


def check_inputs(model: Any, text: Text | None, images: Source | None) -> None:
    """Refuses data that the model cannot read, and no data unless it can write its own."""
    kind = type(model).__name__
    if takes_images(model):
        if images is None or text is not None:
            raise ArgumentError(f"{kind} reads images; expected a folder of them as `images`, and no text")
    elif model.main_input_name != "input_ids":
        raise ArgumentError(f"{kind} reads {model.main_input_name}; expected text or images, or the method 'magnitude'")
    elif images is not None or (text is None and not is_language_model(model)):
        raise ArgumentError(f"{kind} reads text; expected a file or a data set as `text`, and no images")


def read_processor(model: Any, folder: Path) -> Any:
    return read_image_processor(folder) if takes_images(model) else read_tokenizer(folder)


def token_count(model: Any, batches: Sequence[Batch]) -> int:
    if takes_images(model):
        return sum(len(batch["pixel_values"]) for batch in batches) * _patches(model)
    return sum(batch["input_ids"].numel() for batch in batches)


def _patches(model: Any) -> int:
    side, patch = (getattr(model.config, name, None) for name in ("image_size", "patch_size"))
    return max(1, side // patch) ** 2 if isinstance(side, int) and isinstance(patch, int) else _USUAL_PATCHES


def longest_context(model: Any, tokenizer: Any) -> int:
    config = model.config.get_text_config()
    positions = max(0, getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if positions and (padding := getattr(table, "padding_idx", None)) is not None:  # RoBERTa counts from there.
        positions -= padding + 1
    # Some encoders reserve positions, which only their tokenizers know.
    limits = [positions] if positions and is_language_model(model) else [positions, tokenizer.model_max_length]
    return int(min(filter(None, limits)))


def context_length(model: Any, tokenizer: Any, asked: int | None) -> int:
    """The tokens in one window: as many as asked for, if the model can take them."""
    limit = longest_context(model, tokenizer)
    if asked is not None and not 2 <= asked <= limit:
        raise ArgumentError(f"context is {asked}; expected 2 to {limit} for this model")
    return asked or min(limit, _LONGEST_DEFAULT_CONTEXT)


def token_stream(tokenizer: Any, corpus: Corpus) -> list[int]:
    """All of a corpus's tokens: its prose, and then its conversations."""
    texts = ["\n".join(corpus.documents), *corpus.conversations]
    return list(itertools.chain(*tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]))


def _windows(tokenizer: Any, ids: list[int], context: int) -> list[Tensor]:
    """Consecutive windows, each led by the start token if the tokenizer uses one."""
    start = start_tokens(tokenizer)
    step = context - len(start)
    pieces = (ids[first : first + step] for first in range(0, len(ids), step))
    windows = (piece if piece[:1] == start else start + piece for piece in pieces)
    return [torch.tensor(window) for window in windows if len(window) > 1]


def text_batches(model: Any, tokenizer: Any, corpus: Corpus, *, tokens: int | None, context: int) -> list[Batch]:
    """About `tokens` tokens from all over the corpus, or all: windows for a language model, else documents."""
    if is_language_model(model):
        samples = _windows(tokenizer, token_stream(tokenizer, corpus), min(context, tokens or context))
    else:
        samples = [
            torch.tensor(ids)
            for texts, is_plain in ((list(filter(str.strip, corpus.documents)), True), (corpus.conversations, False))
            if texts
            for ids in tokenizer(texts, add_special_tokens=is_plain, truncation=True, max_length=context)["input_ids"]
            if ids
        ]
    if not samples:
        raise ArgumentError("the text is empty; expected at least two tokens")
    share = 1 if tokens is None else min(1, tokens / sum(map(len, samples)))
    return stacked(_spread(samples, max(1, round(len(samples) * share))))


def _spread(items: list[T], count: int) -> list[T]:
    """At most `count` of them, evenly from all over."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def stacked(samples: list[Tensor], batch_tokens: int = _BATCH_TOKENS) -> list[Batch]:
    """Only samples of one length share a batch, so no padding gets into the statistics."""
    return [
        {"input_ids": rows}
        for length, group in itertools.groupby(sorted(samples, key=len), key=len)
        for rows in torch.stack(list(group)).split(max(1, batch_tokens // length))
    ]


def image_batches(model: Any, processor: Any, folder: Source, *, tokens: int) -> list[Batch]:
    """Up to `tokens` patches, in images from all over a folder and those inside it."""
    pillow, root = require("PIL.Image", "reading images"), Path(folder).expanduser()
    suffixes = {suffix for suffix, kind in pillow.registered_extensions().items() if kind in pillow.OPEN}
    paths = sorted(path for path in root.rglob("[!.]*") if path.suffix.lower() in suffixes)
    if not paths:
        raise ArgumentError(f"images is {folder}; expected a folder that holds images")
    paths = _spread(paths, max(1, tokens // _patches(model)))
    groups = (paths[first : first + _IMAGES_PER_BATCH] for first in range(0, len(paths), _IMAGES_PER_BATCH))
    return [dict(processor([load_image(pillow.open(path)) for path in each], return_tensors="pt")) for each in groups]
