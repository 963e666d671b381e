"""A lean forward pass for Llama-style models, on the model's own layers, dense or packed.

At one token, transformers' pass runs about forty small kernels in each block, and they take as long as the packed
layers do. This one runs half as many, and puts those that do not depend on each other on separate streams.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")


def _norm(module: Any, hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, module.weight.shape, module.weight, module.variance_epsilon)


class LlamaSteps:
    """One sequence of up to `length` tokens, with its keys and values in place."""

    is_static = True

    @staticmethod
    def suits(model: Any, length: int) -> bool:
        window = getattr(model.config, "sliding_window", None) or length
        return type(model).__name__ in _CLASSES and length <= window

    def __init__(self, model: Any, length: int) -> None:
        self._model, self._body = model, model.model
        width, device = self._body.layers[0].self_attn.head_dim, model.device
        shape = (len(self._body.layers), 2, 1, model.config.num_key_value_heads, length, width)
        self._cache = torch.zeros(shape, dtype=model.dtype, device=device)
        self._slots = torch.arange(length, device=device)
        self._signs = torch.tensor([-1, 1], dtype=model.dtype, device=device).repeat_interleave(width // 2)
        self._streams = [torch.cuda.Stream(device) for _ in range(2)] if device.type == "cuda" else []

    def read(self, prompt: Tensor) -> Tensor:
        """Starts afresh, and returns the logits of the token after the prompt."""
        count = len(prompt)
        self._cache[..., count:, :].zero_()  # A mask would not hide a NaN that an earlier sequence left.

        def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            return functional.scaled_dot_product_attention(
                query, keys[:, :, :count], values[:, :, :count], is_causal=True, scale=scale, enable_gqa=True
            ).transpose(1, 2)

        return self._forward(prompt, self._slots[:count], attend)

    def step(self, token: Tensor, position: Tensor) -> Tensor:
        """Takes one token and its position, without reading either on the host."""
        mask = torch.where(self._slots > position, -torch.inf, 0).to(self._cache.dtype).view(1, 1, 1, -1)

        def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            # The heads that share a key head act as its queries, so the cache is read once and in place.
            grouped = query.reshape(1, keys.shape[1], -1, keys.shape[-1])
            return functional.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)

        return self._forward(token, position, attend)

    def _forward(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        hidden = self._body.embed_tokens(tokens)
        cos, sin = (part[0, :, None] for part in self._body.rotary_emb(hidden, positions[None]))
        rotation = cos, sin * self._signs
        for block, (keys, values) in zip(self._body.layers, self._cache, strict=True):
            attention = block.self_attn
            query = self._project(attention, _norm(block.input_layernorm, hidden), rotation, positions, keys, values)
            hidden += attention.o_proj(attend(query, keys, values, attention.scaling).reshape(len(tokens), -1))
            hidden += self._feed_forward(block.mlp, _norm(block.post_attention_layernorm, hidden))
        logits: Tensor = self._model.lm_head(_norm(self._body.norm, hidden[-1:]))[0]
        return logits

    def _project(
        self,
        attention: Any,
        hidden: Tensor,
        rotation: tuple[Tensor, Tensor],
        positions: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        """Returns the queries, and puts the keys and values in the cache."""

        def heads(letter: str) -> Tensor:
            rows: Tensor = getattr(attention, f"{letter}_proj")(hidden).unflatten(-1, (-1, attention.head_dim))
            if norm := getattr(attention, f"{letter}_norm", None):
                rows = _norm(norm, rows)
            if letter != "v":
                swapped = rows.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
                rows = torch.addcmul(rows * rotation[0], swapped, rotation[1])
            return rows.transpose(0, 1)[None]

        return self._side_by_side(
            functools.partial(heads, "q"),
            lambda: keys.index_copy_(2, positions, heads("k")),
            lambda: values.index_copy_(2, positions, heads("v")),
        )[0]

    def _feed_forward(self, mlp: Any, hidden: Tensor) -> Tensor:
        gate, up = self._side_by_side(lambda: mlp.act_fn(mlp.gate_proj(hidden)), lambda: mlp.up_proj(hidden))
        output: Tensor = mlp.down_proj(gate.mul_(up))
        return output

    def _side_by_side(self, first: Callable[[], Tensor], *others: Callable[[], Tensor]) -> list[Tensor]:
        """In a CUDA graph, branches hide each other's start and end. Outside one, streams would only cost time."""
        if not self._streams or not torch.cuda.is_current_stream_capturing():
            return [first(), *(work() for work in others)]
        main, streams = torch.cuda.current_stream(), self._streams[: len(others)]
        for stream in streams:
            stream.wait_stream(main)
        results = [first()]
        for stream, work in zip(streams, others, strict=True):
            with torch.cuda.stream(stream):
                results.append(work())
            main.wait_stream(stream)
        return results
