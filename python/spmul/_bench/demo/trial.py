"""Prunes, compresses and multiplies some layers, beside their dense forms."""

import copy
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import spmul
from spmul._bench.timing import Calls, cold_copies, gpu_clock, race, wall_clock
from spmul._core.arrays import Gpu, Library, Type, move

_SECONDS = 0.05


@dataclass(frozen=True)
class Trial:
    """Sizes and times are of one layer. Errors are relative to the result's norm, and the worst of all the layers."""

    dense_bytes: int
    packed_bytes: int
    pruning_error: float
    kernel_error: float
    dense_microseconds: float
    microseconds: float


def _relative_error(value: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(value - expected) / max(np.linalg.norm(expected), np.finfo(np.float64).tiny))


def run_trial(weights: Sequence[NDArray[Any]], tokens: int, element: Type, library: Library, gpu: Gpu) -> Trial:
    def exact(array: Any) -> NDArray[np.float64]:
        return np.asarray(library.to_numpy(array), np.float64)

    inputs = np.random.default_rng(0).standard_normal((tokens, weights[0].shape[1]), np.float32)
    x = move(inputs.astype(element.numpy), library, gpu)
    layers, pruning_errors, kernel_errors = [], [], []
    for weight in weights:
        dense = move(weight.astype(element.numpy, order="C"), library, gpu)
        pruned = spmul.prune(dense)
        packed = spmul.compress(pruned)
        expected = exact(x) @ exact(pruned).T
        pruning_errors.append(_relative_error(expected, exact(x) @ exact(dense).T))
        kernel_errors.append(_relative_error(exact(spmul.linear(x, packed)), expected))
        layers.append((dense, packed))

    copies = list(itertools.islice(itertools.cycle(layers), cold_copies(packed.nbytes)))
    ways: dict[str, Calls] = {
        "dense": [partial(operator.matmul, x, library.copy(dense, gpu).T) for dense, _ in copies],
        "spmul": [partial(spmul.linear, x, copy.deepcopy(packed)) for _, packed in copies],
    }
    times = race(ways, wall_clock if gpu is None else gpu_clock, _SECONDS)
    worst = float(np.max(pruning_errors)), float(np.max(kernel_errors))
    return Trial(dense.nbytes, packed.nbytes, *worst, times["dense"], times["spmul"])
