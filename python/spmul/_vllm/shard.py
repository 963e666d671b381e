"""The part of a layer that one rank holds."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from spmul._io.model_folder import BITMASK, SCALE, WEIGHT, Form

_ALIGNMENT = 16  # Whole bytes of the bitmask, and rows of 8-bit tokens that the fast kernels can address.


@dataclass(frozen=True)
class Span:
    """Neighbouring parts of a fused layer that have one form, and so share a product. A dense span has no form."""

    form: Form | None
    parts: range
    rows: slice


def spans_of(forms: Sequence[Form | None], sizes: Sequence[int]) -> list[Span]:
    """`sizes` are the rows of vLLM's parts. It may cut a checkpoint's first layer into several: q, k and v."""
    each = [forms[0]] * (len(sizes) - len(forms)) + list(forms[: len(sizes)])
    starts = [0, *itertools.accumulate(sizes)]
    spans = []
    for form, members in itertools.groupby(range(len(sizes)), each.__getitem__):
        parts = list(members)
        first, end = parts[0], parts[-1] + 1
        spans.append(Span(form, range(first, end), slice(starts[first], starts[end])))
    return spans


@dataclass(frozen=True)
class Window:
    """The inputs whose weights a rank keeps.

    A rank's own inputs may start or end inside a group of four, a byte of the bitmask, or a group that shares a scale.
    It then keeps those whole, and pads its tokens with zeros where the inputs are another rank's:

        groups   |-------|-------|-------|-------|
        tokens           0000xxxxxxxxxxxxxxxx0000
        window           [                       )
    """

    start: int
    width: int
    padding: tuple[int, int] = (0, 0)

    @classmethod
    def around(cls, first: int, count: int, form: Form) -> "Window":
        step = form.group_size or _ALIGNMENT
        start, end = first // step * step, min(-(-(first + count) // step) * step, form.in_features)
        return cls(start, end - start, (first - start, end - first - count))

    def form_of(self, form: Form) -> Form:
        return dataclasses.replace(form, in_features=self.width)

    def first_column(self, tensor: str, form: Form | None) -> int:
        """Where the window starts in one of a layer's stored tensors."""
        if form is None:
            return self.start
        inputs_a_column = {WEIGHT: 4 if form.bits == 4 else 2, BITMASK: 8, SCALE: form.group_size or form.in_features}
        return self.start // inputs_a_column[tensor]
