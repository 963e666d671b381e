"""Runs a language model one token at a time, over a cache that grows in place."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# Families of models have different names for it.
_CACHE_NAMES = ("past_key_values", "cache_params", "state")


class CachedForward:
    """Gives the logits of the token after a text that has grown by one token since the last call."""

    def __init__(self, model: Any, length: int) -> None:
        arguments = inspect.signature(model.forward).parameters
        self._model, self._length = model, length
        self._name = next((name for name in _CACHE_NAMES if name in arguments), None)
        self._cache: Any = None

    def __call__(self, text: Tensor) -> Tensor:
        if self._name is None:
            output = self._model(text)
        else:
            output = self._model(text[:, -1:], use_cache=True, **{self._name: self._cache})
            if self._cache is None:  # The model has made the kind of cache that its family needs.
                _preallocate(getattr(output[self._name], "layers", []), self._length)
            self._cache = output[self._name]
        logits: Tensor = output.logits[:, -1]
        return logits


def _preallocate(layers: list[Any], length: int) -> None:
    for index, layer in enumerate(layers):
        never_slides = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window > length
        if (type(layer) is DynamicLayer or never_slides) and layer.is_initialized:
            layers[index] = _PreallocatedLayer(layer.keys, layer.values, length)


class _PreallocatedLayer(DynamicLayer):
    """Keys and values that grow in place.

    transformers' dynamic layer copies itself at each step. Its static one needs a mask, which rules out flash
    attention and makes it copy the heads that several queries share.
    """

    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self._stores = [part.new_empty(*part.shape[:2], length, part.shape[3]) for part in (keys, values)]
        self.update(keys, values)

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[2]
        for store, part in zip(self._stores, (keys, values), strict=True):
            store[:, :, start:end] = part
        self.keys, self.values = (store[:, :, :end] for store in self._stores)
        return self.keys, self.values
