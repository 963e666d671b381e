"""A layer's weight in state dicts and pickles."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import spmul
from spmul._core.errors import ArgumentError, DTypeError, Error
from spmul._structured.formats import quantized as _levels
from spmul._structured.formats import two_four
from spmul._structured.formats.quantized import Quantization
from spmul.torch import _low_bits, _ops
from spmul.torch._holder import WeightHolder
from spmul.torch._options import float_type

_WEIGHT_KEYS = (*two_four.PARTS, *_levels.PARTS, "weight", "mask", "weight_scale")


class PackedState(OrderedDict[str, Any]):
    """As the destination of `state_dict`, this gets each sparse weight as a `Sparse24`, with no copy."""


def _bitmask_form(weight: Tensor, prefix: str) -> dict[str, Tensor]:
    sizes = torch.tensor(weight.shape, device="cpu").reshape(2, 1)
    return {
        prefix + part: tensor for part, tensor in zip(two_four.PARTS, (*two_four.encode(weight), sizes), strict=True)
    }


def _read_weight(
    state: Mapping[str, Any], prefix: str, device: torch.device | None, is_transposed: bool
) -> tuple[Tensor, Tensor | None]:
    """The dense [out, in] weight from whichever form the state has, and its mask if that is given too."""
    if prefix + "weight" not in state:
        compressed, bitmask, cols = two_four.checked_parts(prefix, state)
        device = device or compressed.device
        return two_four.decode(compressed.to(device), bitmask.to(device), cols), None

    weight, mask = state[prefix + "weight"], state.get(prefix + "mask")
    if isinstance(weight, spmul.Sparse24):
        return weight.to(device or weight.device, framework="torch").to_dense(), None
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        raise DTypeError(f"'{prefix}weight' is not a matrix; expected a tensor of two dimensions")
    weight = weight.detach().to(device)
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != weight.shape:
            raise ArgumentError(f"'{prefix}mask' is not a bool tensor of the weight's shape, {tuple(weight.shape)}")
        mask = mask.to(weight.device)
        weight = torch.where(mask, weight, 0)
    if is_transposed:
        return weight.T, None if mask is None else mask.T
    return weight, mask


class SavedWeight(WeightHolder):
    """Saves a weight in the form that files have, and loads it from that form or a dense one."""

    def _weight_state(self, prefix: str) -> dict[str, Tensor]:
        if not self.bits:
            return _bitmask_form(self._stored(), prefix)
        if self._packed.is_meta:
            shape = (self.out_features, self.in_features)
            return _low_bits.meta_state(shape, self._weight_type(), self._levels, prefix)
        return _low_bits.state_of(self._as_sparse24(), prefix)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._clear_pruned()
        wants_packed = isinstance(destination, PackedState)
        if not self.trainable and not wants_packed:
            destination.update(self._weight_state(prefix))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if wants_packed:
            destination.pop(prefix + "mask", None)
            is_meta = self._device().type == "meta"
            destination[prefix + "weight"] = self._oriented(self._stored()) if is_meta else self._as_sparse24()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes the weight in either form, whichever this layer would save. PyTorch loads the bias and runs hooks."""
        missing: list[str] = []
        unexpected: list[str] = []
        weight_keys = {prefix + name for name in _WEIGHT_KEYS}
        given = {key: state_dict[key] for key in weight_keys if key in state_dict}
        rest = {key: value for key, value in state_dict.items() if key not in weight_keys}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing, unexpected, error_msgs)
        missing_keys.extend(key for key in missing if key not in weight_keys)
        unexpected_keys.extend(unexpected)
        if not given:
            missing_keys.append(prefix + ("weight" if self.trainable else "levels" if self.bits else "compressed"))
            return
        try:
            with torch.no_grad():
                self._load_weight(given, prefix, assign=local_metadata.get("assign_to_params_buffers", False))
        except Error as error:
            error_msgs.append(f"while loading the weight of '{prefix.rstrip('.') or 'the layer'}': {error}")

    def _load_weight(self, state: Mapping[str, Any], prefix: str, *, assign: bool) -> None:
        if (quantized := _low_bits.find_weight(state, prefix)) is not None:
            self._take_levels(quantized.to(quantized.device, framework="torch"), assign=assign)
            return
        weight, kept = _read_weight(state, prefix, None if assign else self._device(), self._is_transposed)
        if weight.shape != (self.out_features, self.in_features):
            raise ArgumentError(f"it is {tuple(weight.shape)}; expected ({self.out_features}, {self.in_features})")
        if (weight.dtype if weight.element_size() == 1 else None) != self.quantized:
            raise DTypeError(f"it has type {weight.dtype}, but the layer was made with quantize={self.quantized}")
        scale = self._checked_scale(state.get(prefix + "weight_scale"), weight)
        if self.trainable:
            kept = weight != 0 if kept is None else kept
            _ops.require_pruned(kept.view(torch.int8))
        if assign and self.quantized is None:
            _ops.require_pruned(weight)
            self._dtype = float_type(weight.dtype)
            self._scale_type = _low_bits.scale_type(weight.dtype) if self.bits else None
        if assign:
            self._adopt(weight, scale)
        elif self.trainable:
            self._parameter().copy_(self._oriented(weight))
        else:
            self._store(weight, scale)
        if self.trainable and kept is not None:
            self.mask.copy_(self._oriented(kept))
            self._is_tiled = _ops.is_tiled(kept.view(torch.int8))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the bitmask form, since the packed bytes may change between releases."""
        state: dict[str, Any] = super().__getstate__()
        state["_levels"] = tuple(self._levels)  # Its class is private.
        if not self.trainable and not self._packed.is_meta:
            state["_buffers"] = {**self._buffers, "_packed": self._as_sparse24()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._levels = Quantization(*self._levels)
        if isinstance(weight := state["_buffers"].get("_packed"), spmul.Sparse24):
            self._buffers["_packed"] = weight._buffer

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavedWeight":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return twin
