"""The picture that `spmul eval --plot` draws."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from spmul._core.errors import ArgumentError
from spmul._core.extras import require
from spmul._io.plots import save_plot


def _by_role(errors: Mapping[str, float]) -> dict[str, dict[int, float]]:
    """Each block's error for every kind of layer: `h.3.mlp.c_fc` is `mlp.c_fc` in block 3."""
    roles: dict[str, dict[int, float]] = defaultdict(dict)
    for name, error in errors.items():
        match = re.search(r"(?:^|\.)(\d+)\.(.+)", name)
        roles[match[2] if match else name][int(match[1]) if match else 0] = error
    return roles


def plot_errors(layer_errors: Mapping[str, float], path: Path) -> None:
    if not layer_errors:
        raise ArgumentError("there is nothing to plot; expected a model with 2:4 layers, and its original")
    figure = require("matplotlib.figure", "--plot").Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for role, errors in _by_role(layer_errors).items():
        axes.plot(list(errors), [100 * error for error in errors.values()], marker="o", markersize=4, label=role)
    axes.set(xlabel="Block", ylabel="Error of the layer's output, %", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    save_plot(figure, path)
