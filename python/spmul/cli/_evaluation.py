"""How `spmul eval` shows its results."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from spmul._core.errors import ArgumentError
from spmul._core.extras import require
from spmul._io.atomic import replacing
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


def _by_role(errors: Mapping[str, float]) -> dict[str, dict[int, float]]:
    """Each block's error for every kind of layer: `h.3.mlp.c_fc` is `mlp.c_fc` in block 3."""
    roles: dict[str, dict[int, float]] = defaultdict(dict)
    for name, error in errors.items():
        match = re.search(r"(?:^|\.)(\d+)\.(.+)", name)
        roles[match[2] if match else name][int(match[1]) if match else 0] = error
    return roles


def plot(found: Evaluation, path: Path) -> None:
    if not found.layer_errors:
        raise ArgumentError("there is nothing to plot; expected a model with 2:4 layers, and its original")
    figure = require("matplotlib.figure", "--plot").Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for role, errors in _by_role(found.layer_errors).items():
        axes.plot(list(errors), [100 * error for error in errors.values()], marker="o", markersize=4, label=role)
    axes.set(xlabel="Block", ylabel="Error of the layer's output, %", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
