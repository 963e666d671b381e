"""The batches that a run trains on, and those that it holds out. A step's batch depends on its number alone.

The teacher labels any input, so the user's data is varied each time that it is used. A student that saw a small set
unchanged would learn it by heart.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from spmul._core.errors import ArgumentError
from spmul.models._prompts import start_tokens
from spmul.models._pruning.blocks import Batch

# At most one sample in this many is held out.
_HELD_OUT_ONE_IN = 8
# A token of the user's text comes up this much more often than a written one, up to three quarters of a batch.
_GIVEN_WEIGHT, _MOST_GIVEN_PER_WRITTEN = 8, 3
# The rarest tokens, which together make this share of the text, may be swapped for others.
_RARE_IN_WINDOWS, _RARE_IN_DOCUMENTS = 0.15, 0.3
_SWAP_CLASSES = 251
_SMALLEST_CROP = 0.6


class Samples(Protocol):
    held_out: list[Batch]

    def draw(self, step: int, tokens: int, multiple: int) -> tuple[Batch, int]:
        """About `tokens` tokens in a number of rows that `multiple` divides, and the tokens in a row."""


def _rows(tokens: int, length: int, multiple: int) -> int:
    return max(1, tokens // (length * multiple)) * multiple


def _split(count: int, wanted: float) -> Tensor:
    """Marks the samples to hold out, from all over."""
    chosen = max(1, min(round(wanted), count // _HELD_OUT_ONE_IN))
    return torch.zeros(count, dtype=torch.bool).index_fill_(
        0, (2 * torch.arange(chosen) + 1) * count // (2 * chosen), 1
    )


class _Swapper:
    """Swaps rare tokens for random ones. Within a row a token always becomes the same one, as a name would."""

    def __init__(self, tokens: Tensor, tokenizer: Any, share: float) -> None:
        self._vocabulary = tokenizer.vocab_size
        counts = torch.bincount(tokens, minlength=len(tokenizer))
        ordered, order = counts.sort(stable=True)
        self._is_rare = (ordered.cumsum(0) <= share * len(tokens))[order.argsort()]
        self._is_rare[list(tokenizer.added_tokens_decoder)] = False

    def __call__(self, rows: Tensor, random: torch.Generator) -> Tensor:
        shape = (len(rows), _SWAP_CLASSES)
        is_swapped = torch.rand(shape, generator=random) < torch.rand(len(rows), 1, generator=random)
        shifts = torch.randint(self._vocabulary, shape, generator=random) * is_swapped
        shifts = shifts.gather(1, rows % _SWAP_CLASSES) * self._is_rare[rows]
        return torch.where(shifts > 0, (rows + shifts) % self._vocabulary, rows)


class Windows:
    """For a language model: what the teacher wrote, and passages of the user's text."""

    def __init__(self, given: Tensor, tokenizer: Any, context: int, held_out_tokens: int) -> None:
        self._start = torch.tensor(start_tokens(tokenizer), dtype=torch.long)
        self.tokenizer, self.context, self._held_out_rows = tokenizer, context, held_out_tokens / context
        self._held_out = given.new_empty(0, context)
        windows = self._cut(given)
        if len(windows) > 1:
            is_held = _split(len(windows), self._held_out_rows / 2)
            self._held_out, given = windows[is_held], torch.cat([windows[~is_held].flatten(), given[windows.numel() :]])
        self.given = given
        """What is left of the user's text for training."""
        self._swap = _Swapper(given, tokenizer, _RARE_IN_WINDOWS)
        self.written_held_out = max(1, round(self._held_out_rows) - len(self._held_out)) * context
        """How many of the written tokens will be held out."""

    def add_written(self, tokens: Tensor) -> None:
        windows = self._cut(tokens.repeat(-(-2 * self.context // len(tokens))))
        count = min(self.written_held_out // self.context, len(windows) - 1)
        self._written = windows[count:]
        self.held_out: list[Batch] = [
            {"input_ids": self._led(rows)}
            for rows in torch.cat([self._held_out, windows[:count]]).split(max(1, 8192 // self.context))
        ]
        passages = -(-_GIVEN_WEIGHT * len(self.given) // self.context)
        self._count = len(self._written) + min(passages, _MOST_GIVEN_PER_WRITTEN * len(self._written))

    def draw(self, step: int, tokens: int, multiple: int) -> tuple[Batch, int]:
        count, random = _rows(tokens, self.context, multiple), torch.Generator().manual_seed(step)
        places = (divmod(place, self._count) for place in range(step * count, (step + 1) * count))
        picks = torch.stack([_shuffled(self._count, epoch)[index] for epoch, index in places])
        rows, is_given = self._written[picks % len(self._written)].long(), picks >= len(self._written)
        if is_given.any():
            places_in_text = torch.randint(len(self.given), (int(is_given.sum()), 1), generator=random)
            passages = self.given[(places_in_text + torch.arange(self.context)) % len(self.given)]
            rows[is_given] = self._swap(passages.long(), random)
        return {"input_ids": self._led(rows)}, self.context

    def _cut(self, tokens: Tensor) -> Tensor:
        return tokens[: len(tokens) // self.context * self.context].view(-1, self.context)

    def _led(self, rows: Tensor) -> Tensor:
        return torch.cat([self._start.expand(len(rows), -1), rows[:, len(self._start) :]], dim=1)


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(epoch))


class Documents:
    """For an encoder. A batch is of documents near in length, cropped to the shortest, and so needs no padding."""

    def __init__(self, documents: Sequence[Tensor], tokenizer: Any, held_out_tokens: int) -> None:
        documents = sorted(documents, key=len)
        if len(documents) < 2:
            raise ArgumentError("the text has one line or row; expected many, of which some are held out")
        mean_length = sum(map(len, documents)) / len(documents)
        is_held = _split(len(documents), held_out_tokens / mean_length).tolist()
        self.held_out: list[Batch] = [
            {"input_ids": torch.stack([torch.cat([row[: length - 1], row[-1:]]) for row in rows])}
            for length, rows in itertools.groupby(itertools.compress(documents, is_held), _coarse_length)
        ]
        kept = [document for document, held in zip(documents, is_held, strict=True) if not held]
        self._tokens, self._lengths = torch.cat(kept), torch.tensor([len(document) for document in kept])
        self._ends = self._lengths.cumsum(0)
        self._swap = _Swapper(self._tokens, tokenizer, _RARE_IN_DOCUMENTS)

    def draw(self, step: int, tokens: int, multiple: int) -> tuple[Batch, int]:
        random, total = torch.Generator().manual_seed(step), len(self._lengths)
        shortest = int(torch.randint(total, (), generator=random))
        length = int(self._lengths[shortest])
        count = _rows(tokens, length, multiple)
        picks = torch.randint(shortest, min(total, shortest + max(count, total // 8)), (count, 1), generator=random)
        ends, lengths = self._ends[picks], self._lengths[picks]
        skipped = (torch.rand(count, 1, generator=random) * (lengths - length + 1)).long().minimum(lengths - length)
        places = ends - lengths + skipped + torch.arange(length)
        places[:, :1], places[:, -1:] = ends - lengths, ends - 1  # The tokenizer's marks stay at both ends.
        return {"input_ids": self._swap(self._tokens[places], random)}, length


def _coarse_length(document: Tensor) -> int:
    """Keeps three bits of it, so that the held-out documents make few batches."""
    spare = max(0, len(document).bit_length() - 3)
    return len(document) >> spare << spare


class Images:
    """For a vision model: crops, mirror images, and blends of two."""

    def __init__(self, images: Sequence[Tensor], patches: int, held_out_tokens: int, device: torch.device) -> None:
        if len(images) < 2:
            raise ArgumentError("there is one image; expected many, of which some are held out")
        self._patches, self._device, self._size = patches, device, images[0].shape[-2:]
        whole = torch.stack([self._resized(image[None])[0] for image in images])
        is_held = _split(len(whole), held_out_tokens / patches)
        self.held_out: list[Batch] = [{"pixel_values": part} for part in whole[is_held].split(32)]
        self._images = whole[~is_held]

    def draw(self, step: int, tokens: int, multiple: int) -> tuple[Batch, int]:
        count, random = _rows(tokens, self._patches, multiple), torch.Generator().manual_seed(step)
        images = self._images[torch.randint(len(self._images), (count,), generator=random)].to(self._device)
        size, top, left = torch.rand(3, generator=random).tolist()
        height, width = (round(side * (_SMALLEST_CROP + (1 - _SMALLEST_CROP) * size)) for side in self._size)
        top, left = int(top * (self._size[0] - height)), int(left * (self._size[1] - width))
        images = self._resized(images[..., top : top + height, left : left + width])
        blend = torch.rand(count, 1, 1, 1, generator=random).pow(3).to(images)  # Most stay near one of the two.
        images[::2] = images[::2].flip(-1)
        return {"pixel_values": images.lerp(images.roll(1, 0), blend)}, self._patches

    def _resized(self, images: Tensor) -> Tensor:
        resized: Tensor = nn.functional.interpolate(images, self._size, mode="bilinear")
        return resized
