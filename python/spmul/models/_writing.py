"""A language model writes its own text, for calibration and for distillation."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from spmul.models import _prompts
from spmul.models._cached_forward import CachedForward
from spmul.models._placement import gpu_memory

# cuDNN's attention builds a kernel for each new length, and every step has a new length.
ANY_LENGTH_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# A step costs the host the same for any batch, so a GPU takes all that fits. A CPU gains little past 64 rows.
_MOST_ROWS = {"cuda": 8192, "cpu": 64}
_GPU_MEMORY_SHARE = 0.75
_CPU_MEMORY = 2 << 30
# A row's logits, their probabilities in fp32, and the running sums of those.
_BYTES_PER_LOGIT = 12


@torch.no_grad()
def write(
    model: Any,
    tokenizer: Any,
    *,
    tokens: int,
    length: int,
    chat_share: float = 0.5,
    seeds: Tensor | None = None,
    seed: int = 0,
    temperature: float = 1.0,
    deadline: float = math.inf,
    progress: Callable[[int], object] = lambda tokens: None,
) -> Tensor:
    """At least `tokens` tokens that the model samples where it lies, as `[rows, length]` on the CPU.

    Args:
        chat_share: The share of the rows that are conversations, if there is a chat template. They are spread evenly.
        seeds: The tokens of a text, whose passages the prose continues.
        seed: The same seed gives the same text.
        temperature: The logits are divided by it.
        deadline: A `time.monotonic()` at which to stop early, with fewer rows. If even the first batch is not
            finished by then, its rows come back shorter.
        progress: Is told of each further count of tokens.
    """
    random = torch.Generator().manual_seed(seed)
    stops = torch.tensor(_prompts.stop_tokens(model, tokenizer), dtype=torch.long, device=model.device)
    left, most = math.ceil(tokens / length), _rows_that_fit(model, length)
    batches: list[Tensor] = []
    while left > 0:
        began, rows = time.monotonic(), math.ceil(left / math.ceil(left / most))
        prompts = _prompts.prose(tokenizer, rows, length, seeds, random)
        if chat_share and _prompts.can_chat(tokenizer):
            is_chat = (torch.arange(rows + 1) * chat_share).ceil().diff() > 0
            prompts[is_chat] = _prompts.conversations(tokenizer, int(is_chat.sum()), length)
        try:
            draws = torch.rand(length, rows, 1, generator=random)
            batch = _fill(model, prompts, stops, draws, temperature, deadline, progress)
        except torch.OutOfMemoryError:
            if rows == 1:
                raise
            most = rows // 2
            continue
        if batch.shape[1] == length or not batches:
            batches.append(batch)
        left -= rows
        if 2 * time.monotonic() - began > deadline:  # Another batch would not finish.
            break
    return torch.cat(batches)


def _rows_that_fit(model: Any, length: int) -> int:
    config, device = model.config.get_text_config(), model.device
    heads = getattr(config, "num_attention_heads", None) or 1
    head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
    cached = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * head_width
    row = length * cached * model.dtype.itemsize + config.vocab_size * _BYTES_PER_LOGIT
    memory = _CPU_MEMORY
    if device.type == "cuda":
        memory = int(_GPU_MEMORY_SHARE * (gpu_memory(device) - model.get_memory_footprint()))
    return max(1, min(_MOST_ROWS[device.type], int(memory // row)))


def _fill(
    model: Any,
    prompts: Tensor,
    stops: Tensor,
    draws: Tensor,
    temperature: float,
    deadline: float,
    progress: Callable[[int], object],
) -> Tensor:
    """Fills the prompts' gaps, all rows in step. Nothing here waits for the GPU."""
    prompts, draws = prompts.to(model.device), draws.to(model.device)
    length, forward = len(draws), CachedForward(model, len(draws))
    text = prompts[:, :length].clone()
    place = torch.ones_like(text[:, :1])  # Where each row is in its prompt.
    written = torch.zeros_like(place)  # How much of its present gap it has filled.
    with sdpa_kernel(ANY_LENGTH_ATTENTION):
        for position in range(1, length):
            sums = (forward(text[:, :position]) / temperature).softmax(-1, dtype=torch.float32).cumsum_(-1)
            sampled = torch.searchsorted(sums, draws[position] * sums[:, -1:]).clamp_(max=sums.shape[1] - 1)
            given = prompts.gather(1, place)
            place += (given < 0) & ((sampled == stops).any(1, keepdim=True) | (written >= -given))
            given = prompts.gather(1, place)
            text[:, position : position + 1] = torch.where(given < 0, sampled, given)
            written = (written + 1) * (given < 0)
            place += given >= 0
            progress(len(text))
            if time.monotonic() > deadline:
                return text[:, : position + 1].cpu()
    return text.cpu()
