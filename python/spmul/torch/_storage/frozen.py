"""Weights that are held packed, in the buffer `_packed`: plain, in 8 bits, or as levels with scales."""

import math

import torch
from torch import Tensor

import spmul
from spmul import Sparse24
from spmul._core.arrays import library_of
from spmul._core.errors import ArgumentError
from spmul._structured.formats.base import Unpacked
from spmul._structured.weight import from_unpacked, packed_bytes
from spmul.torch import _ops, _packing
from spmul.torch._options import require_pruned
from spmul.torch._storage.base import Held, Storage, Stored


class Frozen(Storage):
    def from_dense(self, weight: Tensor) -> Held:
        if weight.is_meta:
            size = packed_bytes(self.shape, self.values, format=self.options.format)
            return {"_packed": weight.new_empty(size, dtype=torch.uint8)}
        return {"_packed": self._compress(weight.to(self.values))._buffer}

    def _compress(self, weight: Tensor) -> Sparse24:
        return spmul.compress(weight)

    def _load(self, stored: Stored) -> Held:
        weight = stored.weight
        if isinstance(weight, Sparse24):
            form = weight._format, weight.dtype, weight.pattern, weight._is_transposed
            if form == (self.options.format, self.values, "2:4", False):
                return {"_packed": weight._buffer.clone()}
            return Frozen.from_dense(self, weight.to_dense())
        return Frozen.from_dense(self, weight if stored.mask is None else torch.where(stored.mask, weight, 0))

    def _expand(self, held: Held) -> Tensor:
        format, (*batches, rows, cols) = self.options.format, self.shape
        return _ops.expand(held["_packed"], rows, cols, self.values, format.bits, format.group_size, batches=batches)

    def to_dense(self, held: Held) -> Tensor:
        return self._expand(held).to(self.dtype)

    def to_sparse24(self, held: Held) -> Sparse24:
        return Sparse24._wrap(held["_packed"].as_subclass(Tensor), self.shape, self.values, format=self.options.format)

    def _repacked(self, arrays: Unpacked) -> Sparse24:
        library = library_of(arrays[0])
        return from_unpacked(self.options.format, arrays, library, library.gpu(arrays[0]))

    def sliced(self, held: Held, rows: slice, cols: slice) -> Stored:
        weight = self._repacked(self.options.format.sliced(self.to_sparse24(held)._unpack(), rows, cols))
        return Stored(weight, held["weight_scale"][rows] if self.options.quantize else None)

    def linear(self, held: Held, x: Tensor, bias: Tensor | None, is_autocast: bool) -> Tensor:
        packed, values = held["_packed"], self.values
        if is_autocast and x.dtype != values and type(self) is Frozen:  # The others convert x instead.
            packed, values = _packing.pack(self._expand(held).to(x.dtype)), x.dtype
        rows, cols = self.shape
        return _ops.linear(x, packed, rows, cols, values, bias, held["weight_scale"], self.bits, self.group_size)


class EightBit(Frozen):
    """int8 or fp8, with a float32 `weight_scale` for each output. Each token is converted to the same type."""

    def from_dense(self, weight: Tensor) -> Held:
        require_pruned(weight)  # Rounding might hide a small third value.
        return self._load(Stored(*_ops.quantize_rows(weight, self.values)))

    def _load(self, stored: Stored) -> Held:
        scale, rows = torch.as_tensor(stored.scale), self.shape[:-1]
        if scale.numel() != 1 and scale.shape not in (rows, (*rows, 1)):
            raise ArgumentError(f"weight_scale has shape {tuple(scale.shape)}; expected {(*rows, 1)} or a single value")
        scale = scale.detach().to(stored.weight.device, torch.float32).flatten().expand(math.prod(rows))
        scale = scale.reshape(*rows, 1).clone(memory_format=torch.contiguous_format)
        return {**super()._load(stored), "weight_scale": scale}

    def to_dense(self, held: Held) -> Tensor:
        dense: Tensor = self._expand(held).float() * held["weight_scale"]
        return dense.to(self.dtype)


class LowBits(Frozen):
    """What `spmul.quantize` makes. `values` is the 16-bit type of its scales, to which each token is converted."""

    def _compress(self, weight: Tensor) -> Sparse24:
        format = self.options.format
        return spmul.quantize(weight, bits=format.bits, group_size=format.group_size or None)

    def _load(self, stored: Stored) -> Held:
        weight = stored.weight
        if isinstance(weight, Sparse24) and weight.bits:
            if weight._is_transposed:
                raise ArgumentError("the weight is a transposed view, so its scales do not run along the inputs")
            if weight.dtype != self.values:
                levels, scales = weight._unpack()
                return {"_packed": self._repacked((levels, scales.to(self.values)))._buffer}
        return super()._load(stored)
