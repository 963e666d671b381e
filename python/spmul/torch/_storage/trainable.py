"""A weight that is held as the dense parameter `weight` and the buffer `mask`, and packed at each call."""

import torch
from torch import Tensor

import spmul
from spmul import Sparse24
from spmul._core.errors import PatternError
from spmul.torch import _tracing, _training
from spmul.torch._options import require_pruned
from spmul.torch._storage.base import Held, Storage, Stored


def _masked(held: Held) -> Tensor:
    return torch.where(held["mask"], held["weight"], 0)


def _check_mask(mask: Tensor) -> None:
    try:
        require_pruned(mask.to(torch.int8))
    except PatternError as error:
        where = f"at row {error.row}, column {error.column}"
        raise PatternError(f"the mask keeps more than two of four weights {where}", error.row, error.column) from None


class Trainable(Storage):
    _checked: tuple[int, int] | None = None  # The address and version of the last mask that was checked.
    _transposes = True  # Whether that mask's transpose was 2:4.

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
            *_, row, column = strays.nonzero()[0].tolist()
            raise PatternError(f"the weight is not zero outside its mask, at row {row}, column {column}", row, column)
        return {"weight": weight}

    def to_dense(self, held: Held) -> Tensor:
        return _masked(held).detach().contiguous()

    def to_sparse24(self, held: Held) -> Sparse24:
        return spmul.compress(self.to_dense(held))

    def sliced(self, held: Held, rows: slice, cols: slice) -> Stored:
        return Stored(self.to_dense(held)[rows, cols], mask=held["mask"][rows, cols])

    def linear(self, held: Held, x: Tensor, bias: Tensor | None, is_autocast: bool) -> Tensor:
        mask, weight = held["mask"], held["weight"]
        self._check(mask)  # Where the host cannot look, a third weight of four makes the outputs NaN.
        dtype = x.dtype if is_autocast else weight.dtype
        if weight.dtype != torch.float32:  # Packing rounds only that type.
            weight = weight.to(dtype)
        # The weight is masked at each call, since some optimisers move entries whose gradient is zero.
        transposes = torch.compiler.is_compiling() or self._transposes  # One graph serves every mask.
        return _training.masked_linear(x, weight, bias, mask, dtype, transposes=transposes)

    def masked(self, held: Held) -> Tensor:
        """The weight for a dense product."""
        self._check(held["mask"])
        return _masked(held)

    def _check(self, mask: Tensor) -> None:
        if self._needs_check(mask):
            _check_mask(mask)
            if not mask.is_inference() and self._checked != (stamp := (mask.data_ptr(), mask._version)):
                self._checked, self._transposes = stamp, spmul.is_pruned(mask.view(torch.int8).mT)

    def _needs_check(self, mask: Tensor) -> bool:
        """The check waits for a GPU, so there it is made only after a change that PyTorch has counted."""
        if _tracing.needs_operator(mask) or _tracing.is_transformed():
            return False
        if mask.is_cpu:
            return True
        is_new = not mask.is_inference() and self._checked != (mask.data_ptr(), mask._version)
        return is_new and not torch.cuda.is_current_stream_capturing()
