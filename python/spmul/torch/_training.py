"""The product with a dense weight under a 2:4 mask, and its derivatives.

Of a step's three products, the forward one is sparse. That for the gradient of x is too, if the mask's transpose is
2:4. The weight's gradient is a dense product, masked afterwards.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spmul import _native
from spmul._core.operators import define, define_product, skip_dispatcher
from spmul._structured.settings import settings
from spmul.torch import _packing, _tracing, _transposable
from spmul.torch._input_gradient import is_final, times_transposed
from spmul.torch._ops import empty_product, expand, multiply, weight_gradient


def _masked_weight_gradient(dy: Tensor, x: Tensor, mask: Tensor) -> Tensor:
    # A Conv1D's weight and mask lie by columns, and its gradient is best laid out as they are.
    gradient = weight_gradient(dy, x) if mask.is_contiguous() else weight_gradient(x, dy).T
    _native.apply_mask(gradient, mask, gradient)
    return gradient


class _MaskedInputGradient(NamedTuple):
    """dy @ weight. Which product gives it is known only when it runs, so a compiler must not look inside."""

    dy: Tensor
    weight: Tensor
    mask: Tensor
    transposed: Tensor

    def run(self) -> Tensor:
        if _transposable.is_transposable(self.transposed):
            return times_transposed(self.dy, self.transposed, *self.weight.shape)
        masked = torch.empty_like(self.weight, dtype=self.dy.dtype)
        rounded = self.weight if self.weight.dtype == masked.dtype else masked.copy_(self.weight)
        _native.apply_mask(rounded, self.mask, masked)
        with torch.autocast(masked.device.type, enabled=False):
            return (self.dy @ masked).contiguous()

    def describe(self) -> Tensor:
        return self.dy.new_empty((*self.dy.shape[:-1], self.weight.shape[1]))


class _PrunedLinear(NamedTuple):
    """x @ weight.T + bias. With no `mask`, the weight is known to be 2:4."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    mask: Tensor | None = None
    dtype: torch.dtype | None = None  # To which a masked fp32 weight is rounded.
    # What the caller has made of the masked weight already. The backward pass keeps one of the two.
    packed: Tensor | None = None
    transposed: Tensor | None = None

    def run(self) -> Tensor:
        (rows, cols), dtype, packed = self.weight.shape, self.dtype or self.weight.dtype, self.packed
        if self.mask is None:
            packed = _packing.Pack(self.weight).run()
        elif packed is None:
            packed = _packing.pack_masked(self.weight, self.mask, dtype)
        return multiply(self.x, packed, rows, cols, dtype, self.bias, None)

    def describe(self) -> Tensor:
        rows, cols = self.weight.shape
        return empty_product(self.x, rows, cols, self.dtype or self.weight.dtype)

    def saved(self, wanted: Container[str]) -> Container[str]:
        for_x = ("weight", "packed" if self.transposed is None else "transposed") if "x" in wanted else ()
        return "mask", *for_x, *(("x",) if "weight" in wanted else ())

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        found = {"bias": dy} if "bias" in wanted else {}
        if "weight" in wanted:  # First, so that the GPU has work while the host asks about the mask.
            found["weight"] = self._weight_gradient(dy)
        if "x" in wanted:
            found["x"] = self._input_gradient(dy)
        return found

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        if "x" in given:
            yield _pruned_linear(given["x"].to(self.x.dtype), self.weight, None, self.mask, self.dtype)
        if "weight" in given:  # With no mask, it need not be 2:4.
            yield functional.linear(self.x, self._masked(given["weight"].to(self.x.dtype)))
        if "bias" in given:
            yield given["bias"]

    def stacked(self) -> "_PrunedLinear":
        return self

    def _masked(self, dense: Tensor) -> Tensor:
        return dense if self.mask is None else torch.where(self.mask, dense, 0)

    def _weight_gradient(self, dy: Tensor) -> Tensor:
        if self.mask is None or _tracing.needs_operator(dy) or not is_final(dy):
            return self._masked(weight_gradient(dy, self.x))
        return _masked_weight_gradient(dy, self.x, self.mask)

    def _input_gradient(self, dy: Tensor) -> Tensor:
        if self.mask is not None and self.transposed is not None and is_final(dy):
            call = _MaskedInputGradient(dy, self.weight, self.mask, self.transposed)
            return _masked_input_gradient(*call) if _tracing.needs_operator(dy) else call.run()
        if self.packed is not None and is_final(dy):
            return dy @ expand(self.packed, *self.weight.shape, dy.dtype)
        return dy @ self._masked(self.weight.to(dy.dtype))


_masked_input_gradient = define(
    "masked_input_gradient(Tensor dy, Tensor weight, Tensor mask, Tensor transposed) -> Tensor", _MaskedInputGradient
)
_pruned_linear = define_product(
    "pruned_linear(Tensor x, Tensor weight, Tensor? bias=None, Tensor? mask=None, ScalarType? dtype=None,"
    " Tensor? packed=None, Tensor? transposed=None) -> Tensor",
    _PrunedLinear,
)
skip_dispatcher(_pruned_linear, _PrunedLinear)


class _EagerStep(torch.autograd.function._SingleLevelFunction):
    """`_PrunedLinear` for plain tensors that nothing observes. The general rules would cost the host twice as much."""

    apply: Callable[..., Tensor]

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor, dtype: torch.dtype, transposes: bool
    ) -> Tensor:
        (rows, cols), (wants_x, wants_weight, *_) = weight.shape, ctx.needs_input_grad
        kept = packed = _packing.empty_packed(weight, (rows, cols), dtype)
        forwards, backwards = _packing.as_weight(packed, (rows, cols), dtype), None
        if transposes:
            kept = _packing.empty_packed(weight, (cols, rows), dtype)
            backwards = _packing.as_weight(kept, (cols, rows), dtype)
        overfull = _native.compress_masked(weight, mask, forwards, backwards)
        ctx.dtype, ctx.answer = dtype, _transposable.Answer(overfull) if transposes else None
        y: Tensor = _native.linear(x, forwards, settings(None, dtype, None, False, None), bias, None, None, None)
        ctx.save_for_backward(x if wants_weight else None, mask, *((weight, kept) if wants_x else (None, None)))
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 6
        (x, mask, weight, kept), answer = ctx.saved_tensors, ctx.answer
        wants_x, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        call = _PrunedLinear(x, weight, None, mask, ctx.dtype, *((kept, None) if answer is None else (None, kept)))
        is_plain = not _tracing.needs_operator(dy) and is_final(dy)
        dx = dw = None
        if wants_weight:  # First, so that the GPU has work while the host waits for the answer.
            dw = _masked_weight_gradient(dy, x, mask) if is_plain else call._weight_gradient(dy)
        if is_plain and answer is not None and _transposable.can_ask(kept) and answer.wait():
            dx = times_transposed(dy, kept, *weight.shape)
        elif wants_x:
            dx = call._input_gradient(dy)
        return dx, dw, dy if wants_bias else None, None, None, None


def masked_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor, dtype: torch.dtype, *, transposes: bool
) -> Tensor:
    """`torch.ops.spmul.pruned_linear`, by the cheapest route that gives the same.

    `transposes` is a guess that the mask's transpose is 2:4. A wrong one costs only time. It decides what is saved, so
    it may not change before a checkpoint recomputes the call.
    """
    transposes = transposes and x.requires_grad and torch.is_grad_enabled()
    if _tracing.needs_operator(x):
        # A saved graph may never run backwards, and `torch.func` needs gradients that it can see into.
        # Under the Dynamo of PyTorch 2.11, `is_exporting` is always true.
        is_exported = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if transposes and not (is_exported or torch._C._get_tracing_state() or _tracing.is_transformed()):
            both = _packing.traced_pack_both_ways(weight.detach(), mask, dtype)
            return _pruned_linear(x, weight, bias, mask, dtype, *both)
        return _pruned_linear(x, weight, bias, mask, dtype)
    return _EagerStep.apply(x, weight, bias, mask, dtype, transposes and _transposable.can_ask(mask))
