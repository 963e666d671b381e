"""A weight that is held as the dense parameter `weight` and the buffer `mask`, and packed at each call."""

import torch
from torch import Tensor, nn

import spmul
from spmul import Sparse24
from spmul._core.errors import PatternError
from spmul.torch import _tracing, _training
from spmul.torch._options import require_pruned
from spmul.torch._storage.base import Held, Storage, Stored


def _masked(held: Held) -> Tensor:
    # Masking here, and not the gradient, also holds under optimisers that move entries whose gradient is zero.
    return torch.where(held["mask"], held["weight"], 0)


def _check_mask(mask: Tensor) -> None:
    try:
        require_pruned(mask.to(torch.int8))
    except PatternError as error:
        where = f"at row {error.row}, column {error.column}"
        raise PatternError(f"the mask keeps more than two of four weights {where}", error.row, error.column) from None


class Trainable(Storage):
    _checked: tuple[int, int] | None = None  # The address and version of the last mask that was checked on a GPU.

    def from_dense(self, weight: Tensor) -> Held:
        require_pruned(weight)
        return {"weight": weight, "mask": weight != 0}

    def _load(self, stored: Stored) -> Held:
        weight = stored.weight.to_dense() if isinstance(stored.weight, Sparse24) else stored.weight
        if stored.mask is None:
            return self.from_dense(weight.to(self.dtype))
        _check_mask(stored.mask)
        return {"weight": weight, "mask": stored.mask}

    def rewritten(self, held: Held, weight: Tensor) -> Held:
        if (strays := (weight != 0) & ~held["mask"]).any():
            row, column = strays.nonzero()[0].tolist()
            raise PatternError(f"the weight is not zero outside its mask, at row {row}, column {column}", row, column)
        return {"weight": weight}

    def to_dense(self, held: Held) -> Tensor:
        return _masked(held).detach().contiguous()

    def to_sparse24(self, held: Held) -> Sparse24:
        return spmul.compress(self.to_dense(held))

    def sliced(self, held: Held, rows: slice, cols: slice) -> Stored:
        return Stored(self.to_dense(held)[rows, cols], mask=held["mask"][rows, cols])

    def linear(self, held: Held, x: Tensor, bias: Tensor | None, is_autocast: bool) -> Tensor:
        mask, weight = held["mask"], _masked(held)
        if self._needs_check(mask):
            _check_mask(mask)
            self._checked = (mask.data_ptr(), mask._version) if mask.is_cuda and not mask.is_inference() else None
        else:
            # Packing would drop a third weight in silence. Where the host cannot look, the outputs become NaN.
            groups = nn.functional.pad(mask, (0, -self.shape[1] % 4)).unflatten(1, (-1, 4))
            poison = torch.where((groups.sum(2, dtype=torch.uint8) > 2).any(), torch.nan, 0.0)
            bias = poison.expand(self.shape[0]) if bias is None else bias + poison
        return _training.pruned_linear(x, weight.to(x.dtype) if is_autocast else weight, bias)

    def _needs_check(self, mask: Tensor) -> bool:
        """The check waits for a GPU, so there it is made only after a change that PyTorch has counted."""
        if _tracing.needs_operator(mask) or _tracing.is_transformed():
            return False
        if mask.is_cpu:
            return True
        is_new = not mask.is_inference() and self._checked != (mask.data_ptr(), mask._version)
        return is_new and not torch.cuda.is_current_stream_capturing()
