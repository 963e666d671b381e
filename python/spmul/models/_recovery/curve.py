"""Draws how the held-out divergence fell."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from spmul._core.extras import require
from spmul._io.plots import save_plot


def draw(curve: Sequence[tuple[int, float]], path: Path) -> None:
    figure = require("matplotlib.figure", "recover").Figure(figsize=(7, 4))
    axes = figure.subplots(gridspec_kw={"left": 0.12, "right": 0.97, "bottom": 0.13, "top": 0.96})
    axes.plot(*zip(*curve, strict=True), marker="o", markersize=4)
    axes.set(xlabel="Tokens trained on", ylabel="Divergence from the teacher, held out", ylim=(0, None))
    axes.xaxis.set_major_formatter(require("matplotlib.ticker", "recover").EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    save_plot(figure, path)
