"""A tuned choice of kernel."""

import dataclasses

from spmul import _native
from spmul._core.errors import ArgumentError, DTypeError


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """A kernel and its configuration, as `tune` found them for one release and one model of card.

    Anywhere else a call ignores it, with a PlanWarning. The two times are what `tune` measured for this plan and for
    the default one. They are None on the CPU, which has one plan, and in a plan that was loaded.
    """

    __module__ = "spmul"  # What pickles record must last.

    _json: str
    microseconds: float | None = dataclasses.field(default=None, compare=False)
    default_microseconds: float | None = dataclasses.field(default=None, compare=False)

    def to_json(self) -> str:
        return self._json

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        if not isinstance(text, str):
            raise DTypeError(f"text is a {type(text).__name__}; expected the string that to_json gave")
        if "\0" in text or not text.isascii():
            raise ArgumentError("the text is not a plan: it has characters that no plan has")
        _native.check_plan_text(text)
        return cls(text)

    def __repr__(self) -> str:
        return f"Plan.from_json({self._json!r})"


def text_of(plan: object) -> str:
    """Empty for None."""
    if plan is not None and not isinstance(plan, Plan):
        raise DTypeError(f"plan is a {type(plan).__name__}; expected a Plan from spmul.tune or Plan.from_json")
    return "" if plan is None else plan.to_json()
