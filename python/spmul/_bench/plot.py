"""A benchmark's picture: curves for a sweep, and a dot for each other case."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from spmul._bench.report import Result, rivals
from spmul._bench.suite import OURS, Point
from spmul._io.plots import save_plot

Sweep = dict[Point, Result]


def _draw_dots(figure: Any, results: Sequence[Result]) -> None:
    """The scale is logarithmic, so that a win and a loss of one size look alike."""
    axes = figure.subplots()
    for rival in rivals(results):
        dots = [(result.speedups[rival], row) for row, result in enumerate(results) if rival in result.speedups]
        axes.scatter(*zip(*dots, strict=True), label=f"over {rival}", zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlim(min(0.5, axes.get_xlim()[0]), max(2, axes.get_xlim()[1]))
    axes.set_yticks(range(len(results)), [f"{result.suite}: {result.case}" for result in results], fontsize=8)
    axes.set(xlabel="spmul's speed-up", ylim=(len(results), -1))
    axes.grid(alpha=0.3)
    if rivals(results):
        figure.legend(loc="outside lower center", ncols=4)


def speedup_curve(sweep: Sweep, entrant: str) -> dict[int, float]:
    """For each token count that every layer has a time for: their dense time together over the entrant's."""
    by_tokens = defaultdict(list)
    for point, result in sweep.items():
        by_tokens[point.tokens].append(result.microseconds)
    return {
        tokens: sum(times["dense"] for times in layers) / sum(times[entrant] for times in layers)
        for tokens, layers in sorted(by_tokens.items())
        if all(entrant in times and "dense" in times for times in layers)
    }


def _draw_model(axes: Any, sweep: Sweep, entrants: Sequence[str]) -> None:
    for index, entrant in enumerate(entrants):
        for layer in dict.fromkeys(point.layer for point in sweep):
            curve = speedup_curve({point: result for point, result in sweep.items() if point.layer == layer}, entrant)
            axes.plot(list(curve), list(curve.values()), color=f"C{index}", linewidth=0.7, alpha=0.4)
        curve = speedup_curve(sweep, entrant)
        axes.plot(list(curve), list(curve.values()), ".-", color=f"C{index}", linewidth=2, label=entrant)
    axes.axhline(1, color="black", linewidth=1, label="dense")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("tokens")
    axes.grid(alpha=0.3)


def _draw_curves(figure: Any, sweep: Sweep) -> None:
    models = list(dict.fromkeys(point.model for point in sweep))
    entrants = [OURS, *(rival for rival in rivals(list(sweep.values())) if rival != "dense")]
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, model in zip(panels, models, strict=True):
        _draw_model(axes, {point: result for point, result in sweep.items() if point.model == model}, entrants)
        axes.set_title(model, fontsize=10)
    panels[0].set(ylabel="speed-up over dense", ylim=(0, None))
    key = "thick: a block's layers together; thin: each layer"
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, title=key, frameon=False)


def write_plot(path: Path, title: str, results: Sequence[Result]) -> None:
    sweep = {result.point: result for result in results if result.point}
    others = [result for result in results if not result.point]
    parts: list[tuple[Any, Any, float]] = [(_draw_curves, sweep, 4)] if sweep else []
    if others or not sweep:
        parts.append((_draw_dots, others, 1.8 + 0.22 * len(others)))
    heights = [height for *_, height in parts]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    places = figure.subfigures(len(parts), height_ratios=heights, squeeze=False)[:, 0]
    for place, (draw, data, _) in zip(places, parts, strict=True):
        draw(place, data)
    figure.suptitle(title, fontsize=10)
    save_plot(figure, path)
