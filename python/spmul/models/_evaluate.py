"""`evaluate`: what pruning cost, and what it gained."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spmul._core.errors import ArgumentError, Error
from spmul.models import _data
from spmul.models._corpus import Column, Text
from spmul.models._folder import recorded_original
from spmul.models._generate import generate
from spmul.models._load import read_model
from spmul.models._options import Device, DType, check_count, device_named, type_named
from spmul.models._outputs import Comparison, Reader, compare, pooling_of
from spmul.models._pruning.blocks import Batch, linear_layers, weight_of
from spmul.models._source import Source, check_sizes, folder_of, is_language_model, read_tokenizer
from spmul.models._speed import decode_speed, prompt_speed
from spmul.torch import SparseExperts, SparseLinear, StackedLinear

_ERROR_BATCHES = 4
_DECODE_PROMPT = 128
_QUESTIONS = ("What is the capital of France?", "Why is the sky blue?", "Write a sentence about the sea.")
_OPENINGS = ("The capital of France is", "Water boils when", "Once upon a time")
_ANSWER_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One model's figures. Only a language model has a perplexity, given text, and speeds."""

    nbytes: int
    """The memory that its weights take, in the type that it was saved in."""
    perplexity: float | None = None
    prompt_speed: float | None = None
    """Tokens a second when it reads a prompt."""
    decode_speed: float | None = None
    """Tokens a second when it writes, at batch 1."""
    answers: Mapping[str, str] = field(default_factory=dict)
    """Its likeliest text after each prompt."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A model beside its original."""

    model: Figures
    original: Figures | None
    comparison: Comparison | None
    """How far its outputs are from the original's."""
    layer_errors: Mapping[str, float]
    """For each 2:4 layer, on the original's inputs: the norm of its output's error over that of the true output."""
    tokens: int
    """How many tokens the perplexity and the comparison cover."""
    device: str
    dtype: str


def evaluate(
    model: Source,
    *,
    original: Source | None = None,
    text: Text | None = None,
    column: Column = None,
    images: Source | None = None,
    tokens: int | None = None,
    context: int | None = None,
    prompts: str | Sequence[str] | None = None,
    device: Device = None,
    dtype: DType = None,
) -> Evaluation:
    """Compares a model with its original: outputs, perplexity, answers, size, speed and each pruned layer's error.

    Args:
        model: A folder or a hub name.
        original: The dense model. By default the one that `prune` made this one from.
        text: As for `prune`, but not the same text. Without it, a language model's original writes some.
        column: The column of `text` to read, or several to join.
        images: A folder of images, for a vision model.
        tokens: Uses about this many tokens, from all over the text. By default all of it.
        context: The tokens in one window, and in the timed prompt. By default 1024, or what the model can take.
        prompts: What a language model is to answer, or to continue if it has no chat template. By default three.
        device: By default the GPU, if there is one.
        dtype: The type to compute in. By default the model's own on a GPU, and float32 on the CPU.
    """
    check_count("tokens", tokens, least=2)
    check_count("context", context, least=2)
    where, folder = device_named(device), folder_of(model)
    compute_type = type_named(dtype) or (torch.float32 if where.type == "cpu" else None)
    original_folder = _recorded_folder(folder) if original is None else folder_of(original)
    networks = [read_model(folder, where, None, pack=True)]
    if original_folder is not None:
        networks.append(read_model(original_folder, where, None, pack=False))
        _check_alike(*networks)
    compute_type = compute_type or networks[0].dtype
    sizes = [weight_bytes(network) for network in networks]
    for network in networks:
        _cast(network, compute_type)

    is_language, batches = is_language_model(networks[0]), []
    if original_folder is not None or (is_language and text is not None):
        data: dict[str, Any] = {"text": text, "column": column, "images": images, "tokens": tokens, "context": context}
        batches = _data.input_batches(networks[-1], folder, **data, device=where, split="test")
    figures = [Figures(nbytes=size) for size in sizes]
    if is_language:
        tokenizer, windows = read_tokenizer(folder), [] if text is None else batches
        context = _data.context_length(networks[0], tokenizer, context)
        figures = [
            _language_figures(network, size, windows, context, _answers(network, tokenizer, prompts))
            for network, size in zip(networks, sizes, strict=True)
        ]
    comparison, errors = None, {}
    if original_folder is not None:
        ours, theirs = (Reader(network, pooling_of(folder)) for network in networks)
        comparison = compare(ours, theirs, batches)
        errors = _layer_errors(networks[0], networks[1], batches[:: -(-len(batches) // _ERROR_BATCHES)])
    return Evaluation(
        model=figures[0],
        original=None if original_folder is None else figures[1],
        comparison=comparison,
        layer_errors=errors,
        tokens=_data.token_count(networks[0], batches),
        device=torch.cuda.get_device_name(where) if where.type == "cuda" else "CPU",
        dtype=str(compute_type).removeprefix("torch."),
    )


def _recorded_folder(folder: Path) -> Path | None:
    name = recorded_original(folder)
    try:
        return None if name is None else folder_of(name)
    except Error as error:
        warnings.warn(f"the original is left out: {error}", stacklevel=3)
        return None


def _check_alike(model: Any, original: Any) -> None:
    if type(model) is not type(original):
        raise ArgumentError(f"original is a {type(original).__name__}; expected a {type(model).__name__}")
    check_sizes("original", original, model)
    shapes = {name: tuple(weight_of(layer).shape) for name, layer in linear_layers(original).items()}
    for name, layer in _packed_layers(model).items():
        if shapes.get(name) != layer._storage.shape:
            raise ArgumentError(f"the original's {name} is missing or of another shape; expected the same model")


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Leaves fp32 buffers alone, as loading does: rotary frequencies need all their bits."""
    precise = {name: buffer for name, buffer in model.named_buffers() if buffer.dtype == torch.float32}
    if model.dtype != dtype:
        model.to(dtype)
        for name, buffer in precise.items():
            model.get_buffer(name).data = buffer


def _packed_layers(model: nn.Module) -> dict[str, SparseLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, SparseLinear)}


def weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _answers(model: Any, tokenizer: Any, prompts: str | Sequence[str] | None) -> dict[str, str]:
    is_chat, answers = bool(tokenizer.chat_template), {}
    asked = [prompts] if isinstance(prompts, str) else prompts
    for prompt in (_QUESTIONS if is_chat else _OPENINGS) if asked is None else asked:
        try:
            pieces = generate(model, prompt, max_new_tokens=_ANSWER_TOKENS, chat=is_chat, tokenizer=tokenizer)
        except ArgumentError:
            if asked is not None:
                raise
            continue  # One of our own prompts does not suit this model's template or context.
        answers[prompt] = "".join(pieces)
    return answers


def _language_figures(
    model: Any, nbytes: int, windows: Sequence[Batch], context: int, answers: Mapping[str, str]
) -> Figures:
    prompt = torch.arange(context) % model.get_input_embeddings().num_embeddings
    start = prompt[: min(_DECODE_PROMPT, context // 2)]
    new_tokens, repeats = (64, 5) if model.device.type == "cuda" else (16, 1)
    return Figures(
        nbytes=nbytes,
        answers=answers,
        perplexity=perplexity(model, windows) if windows else None,
        prompt_speed=prompt_speed(model, prompt, repeats=repeats),
        decode_speed=decode_speed(model, start, new_tokens=min(new_tokens, context - len(start)), repeats=repeats),
    )


@torch.no_grad()
def perplexity(model: Any, batches: Sequence[Batch]) -> float:
    """Over every token but each window's first."""
    total, count = 0.0, 0
    for batch in batches:
        ids = batch["input_ids"].to(model.device)
        logits = model(ids, use_cache=False).logits[:, :-1].flatten(0, 1)
        total += float(nn.functional.cross_entropy(logits.float(), ids[:, 1:].flatten(), reduction="sum"))
        count += len(logits)
    return float(torch.tensor(total / count, dtype=torch.float64).exp())  # math.exp raises where this gives inf.


@torch.no_grad()
def _layer_errors(model: Any, original: Any, batches: Sequence[Batch]) -> dict[str, float]:
    """A mixture's experts count as one layer, on the original's routing."""
    kinds = SparseLinear, SparseExperts
    layers = {n: m for n, m in model.named_modules() if isinstance(m, kinds) and not isinstance(m, StackedLinear)}
    errors, norms = dict.fromkeys(layers, 0.0), dict.fromkeys(layers, 0.0)

    def note(name: str, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> None:
        errors[name] += float((layers[name](*args, **kwargs).float() - output).square().sum())
        norms[name] += float(output.float().square().sum())

    with contextlib.ExitStack() as hooks:
        for name in layers:
            hook = functools.partial(note, name)
            hooks.enter_context(original.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        for batch in batches:
            original(**{key: tensor.to(original.device) for key, tensor in batch.items()})
    return {name: math.sqrt(errors[name] / norm) for name, norm in norms.items() if norm}
