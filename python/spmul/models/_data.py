"""Text and images, cut into batches for calibration and evaluation."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spmul._core.errors import ArgumentError, FormatError
from spmul._core.extras import require
from spmul.models._decoder import CachedForward
from spmul.models._pruning.blocks import Batch, on_device
from spmul.models._source import Source, is_language_model, read_image_processor, read_tokenizer, takes_images

_LONGEST_DEFAULT_CONTEXT = 1024
_BATCH_TOKENS = 1024
_IMAGES_PER_BATCH = 4
_USUAL_PATCHES = 196
_GZIP_MAGIC = b"\x1f\x8b"
_TEXT_SUFFIXES = (".txt", ".gz", ".raw", ".md")
# A data set may be endless. This many characters for each token wanted leave room to spread the samples.
_CHARACTERS_PER_TOKEN = 64
_WHOLE_DATA_SET_TOKENS = 1 << 18
_SAMPLED_LENGTH, _SAMPLED_AT_ONCE = 256, 32
_SMALL_MODEL_BYTES = 2 << 30


def input_batches(
    model: Any,
    folder: Path,
    *,
    text: Source | None,
    images: Source | None,
    tokens: int,
    context: int | None,
    device: torch.device,
) -> list[Batch]:
    """About `tokens` tokens of whatever the model in `folder` reads."""
    kind = type(model).__name__
    if takes_images(model):
        if images is None or text is not None:
            raise ArgumentError(f"{kind} reads images; expected a folder of them as `images`, and no text")
        return _image_batches(read_image_processor(folder), images, count=max(1, tokens // _patches(model)))
    if model.main_input_name != "input_ids":
        raise ArgumentError(f"{kind} reads {model.main_input_name}; expected text or images, or the method 'magnitude'")
    if images is not None or (text is None and not is_language_model(model)):
        raise ArgumentError(f"{kind} reads text; expected a file or a data set as `text`, and no images")
    tokenizer = read_tokenizer(folder)
    context = context_length(model, tokenizer, context)
    if text is None:
        return _sampled_batches(model, tokenizer, tokens=tokens, context=context, device=device)
    return text_batches(model, tokenizer, read_text(text, split="train", tokens=tokens), tokens=tokens, context=context)


def token_count(model: Any, batches: Sequence[Batch]) -> int:
    if takes_images(model):
        return sum(len(batch["pixel_values"]) for batch in batches) * _patches(model)
    return sum(batch["input_ids"].numel() for batch in batches)


def _patches(model: Any) -> int:
    side, patch = (getattr(model.config, name, None) for name in ("image_size", "patch_size"))
    return max(1, side // patch) ** 2 if isinstance(side, int) and isinstance(patch, int) else _USUAL_PATCHES


def read_text(source: Source, *, split: str, tokens: int | None) -> str:
    """A file's text, gzipped or not, or the start of the data set `NAME[:CONFIG[:SPLIT]]`."""
    path = Path(source)
    if path.exists() and not path.is_dir():
        data = path.read_bytes()
        try:
            return (gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data).decode("utf-8-sig")
        except (UnicodeDecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(f"{path} is not UTF-8 text, plain or gzipped: {error}") from None
    if not path.is_dir() and (path.suffix in _TEXT_SUFFIXES or str(source).startswith(("/", "."))):
        raise ArgumentError(f"text is {path}, which does not exist; expected a file or the name of a data set")
    return _read_data_set(str(source), split, (tokens or _WHOLE_DATA_SET_TOKENS) * _CHARACTERS_PER_TOKEN)


def _read_data_set(source: str, default_split: str, characters: int) -> str:
    datasets = require("datasets", f"there is no file {source!r}, and a data set of that name")
    name, config, split, *_ = [*source.split(":"), "", ""]
    try:
        rows = iter(datasets.load_dataset(name, config or None, split=split or default_split, streaming=True))
        first: dict[str, Any] = next(rows, {})
    except Exception as error:  # The library raises its own, its HTTP client's and built-in classes.
        raise ArgumentError(f"text is {source!r}, which is neither a file nor a readable data set: {error}") from error
    columns = [key for key, value in first.items() if isinstance(value, str)]
    if not columns:
        raise ArgumentError(f"the data set {source!r} has no column of text")
    column = "text" if "text" in columns else max(columns, key=lambda key: len(first[key]))
    lines = []
    for row in itertools.chain([first], rows):
        lines.append((row[column] or "").removesuffix("\n"))
        characters -= len(lines[-1]) + 1
        if characters <= 0:
            break
    return "\n".join(lines)


def longest_context(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    # Some encoders reserve positions, which only their tokenizers know.
    limits = [positions] if positions and is_language_model(model) else [positions, tokenizer.model_max_length]
    return int(min(filter(None, limits)))


def context_length(model: Any, tokenizer: Any, asked: int | None) -> int:
    """The tokens in one window: as many as asked for, if the model can take them."""
    limit = longest_context(model, tokenizer)
    if asked is not None and not 2 <= asked <= limit:
        raise ArgumentError(f"context is {asked}; expected 2 to {limit} for this model")
    return asked or min(limit, _LONGEST_DEFAULT_CONTEXT)


def _windows(tokenizer: Any, text: str, context: int) -> list[Tensor]:
    """The text in consecutive windows, each led by the start token if the tokenizer uses one."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = context - len(start)
    pieces = (start + ids[first : first + step] for first in range(0, len(ids), step))
    return [torch.tensor(piece) for piece in pieces if len(piece) > 1]


def text_batches(model: Any, tokenizer: Any, text: str, *, tokens: int | None, context: int) -> list[Batch]:
    """About `tokens` tokens from all over the text, or all: windows for a language model, else lines."""
    if is_language_model(model):
        samples = _windows(tokenizer, text, min(context, tokens or context))
    elif lines := [line for line in text.splitlines() if line.strip()]:
        samples = [torch.tensor(ids) for ids in tokenizer(lines, truncation=True, max_length=context)["input_ids"]]
    else:
        samples = []
    if not samples:
        raise ArgumentError("the text is empty; expected at least two tokens")
    share = 1 if tokens is None else min(1, tokens / sum(map(len, samples)))
    count = max(1, round(len(samples) * share))
    return _stacked([samples[index * len(samples) // count] for index in range(count)])


def _stacked(samples: list[Tensor]) -> list[Batch]:
    """Only samples of one length share a batch, so no padding gets into the statistics."""
    return [
        {"input_ids": rows}
        for length, group in itertools.groupby(sorted(samples, key=len), key=len)
        for rows in torch.stack(list(group)).split(max(1, _BATCH_TOKENS // length))
    ]


@torch.no_grad()
def _sampled_batches(model: Any, tokenizer: Any, *, tokens: int, context: int, device: torch.device) -> list[Batch]:
    """Text that a language model writes by itself, the same each time."""
    start = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), 0)
    length = min(context, tokens, _SAMPLED_LENGTH)
    random = torch.Generator().manual_seed(0)
    pieces = []
    with _where_fastest(model, device):
        for rows in torch.full((-(-tokens // length), 1), start).split(_SAMPLED_AT_ONCE):
            columns, forward = [rows], CachedForward(model)
            for _ in range(length - 1):
                cumulative = forward(columns[-1].to(model.device)).float().softmax(-1).cpu().cumsum(-1)
                draws = torch.rand(len(rows), 1, generator=random) * cumulative[:, -1:]
                columns.append(torch.searchsorted(cumulative, draws).clamp(max=cumulative.shape[1] - 1))
            pieces.append(torch.cat(columns, dim=1).flatten())
    return _stacked(list(torch.cat(pieces).split(context)))


@contextlib.contextmanager
def _where_fastest(model: Any, device: torch.device) -> Iterator[None]:
    """On the GPU if it fits there. On the CPU a small model is widened, since most multiply fp32 fastest."""
    home, size = model.device, model.get_memory_footprint()
    with contextlib.ExitStack() as stack:
        if device.type == "cuda" and 1.5 * size < torch.cuda.mem_get_info(device)[0]:
            stack.callback(model.to, home)
            model.to(device)
        elif home.type == "cpu" and size < _SMALL_MODEL_BYTES:
            stack.enter_context(on_device(model, home))
        yield


def _image_batches(processor: Any, folder: Source, *, count: int) -> list[Batch]:
    """Up to `count` images from all over a folder and those inside it."""
    pillow = require("PIL.Image", "reading images")
    suffixes = {suffix for suffix, kind in pillow.registered_extensions().items() if kind in pillow.OPEN}
    paths = sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in suffixes)
    if not paths:
        raise ArgumentError(f"images is {folder}; expected a folder that holds images")
    paths = paths[:: max(1, len(paths) // count)][:count]
    groups = (paths[first : first + _IMAGES_PER_BATCH] for first in range(0, len(paths), _IMAGES_PER_BATCH))
    return [dict(processor([pillow.open(p).convert("RGB") for p in group], return_tensors="pt")) for group in groups]
