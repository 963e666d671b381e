"""The tables that `spmul eval` prints."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from spmul.cli._terminal import results, size_text, table

if TYPE_CHECKING:
    from rich.table import Table

    from spmul.models import Comparison, Evaluation

_BAR_WIDTH = 24


def show(found: Evaluation) -> None:
    if found.layer_errors:
        errors = table("Layer", "", "Output error", labels=2)
        largest = max(filter(math.isfinite, found.layer_errors.values()), default=0) or 1
        for name, error in found.layer_errors.items():
            errors.add_row(name, "#" * round(_BAR_WIDTH * min(1, error / largest)), f"{error:.1%}")
        results.print(errors)
    if found.model.answers:
        models = {"This model": found.model, **({"Original": found.original} if found.original else {})}
        answers = table("Prompt", *models, labels=3)
        for prompt in found.model.answers:
            answers.add_row(
                prompt, *(" ".join(each.answers[prompt].split()) or "(nothing)" for each in models.values())
            )
        results.print(answers)

    rows: list[tuple[str, str, Callable[[float], str]]] = [
        (f"Perplexity on {found.tokens} tokens", "perplexity", "{:.2f}".format),
        ("Size of the weights", "nbytes", size_text),
        ("Prompt, tokens a second", "prompt_speed", "{:.0f}".format),
        ("Batch 1, tokens a second", "decode_speed", "{:.1f}".format),
    ]
    figures = table(f"{found.device}, {found.dtype}", "This model", *(("Original", "Ratio") if found.original else ()))
    for label, field, text in rows:
        if (ours := getattr(found.model, field)) is not None:
            theirs = getattr(found.original, field, None)
            figures.add_row(label, text(ours), *((text(theirs), f"{ours / theirs:.2f}") if theirs else ()))
    results.print(figures)
    if found.comparison is not None:
        results.print(_comparison_table(found.comparison, found.tokens, is_language=bool(found.model.decode_speed)))


def _comparison_table(comparison: Comparison, tokens: int, *, is_language: bool) -> Table:
    made = table(f"Against the original, on {tokens} tokens", "")
    if comparison.cosine is None:
        made.add_row("Divergence", f"{comparison.divergence:.4f}")
        made.add_row(
            "Same top token" if is_language else "Same class, or order of scores", f"{comparison.agreement:.1%}"
        )
    else:
        made.add_row("Mean cosine of the embeddings", f"{comparison.cosine:.4f}")
        made.add_row("Same nearest neighbour", f"{comparison.agreement:.1%}")
    return made
