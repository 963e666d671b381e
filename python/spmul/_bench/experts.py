"""The suite for a mixture's experts: one grouped product, against PyTorch's dense one."""

import itertools
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch.nn import functional

import spmul
from spmul._bench.structured import check_product, clock, random_matrix
from spmul._bench.suite import OURS, Case, Options
from spmul._bench.timing import Calls, race
from spmul._core.arrays import Type

_ROUTINGS = 8
_UNEVENNESS = 0.7  # The spread of the logarithms of the experts' popularities.


class _Mixture(NamedTuple):
    experts: int
    outputs: int
    inputs: int
    chosen: int


# Qwen3-30B-A3B's two products, and Mixtral's first. On a CPU, those of Granite's smallest mixture.
_MIXTURES = {
    "cuda": [_Mixture(128, 1536, 2048, 8), _Mixture(128, 2048, 768, 8), _Mixture(8, 28672, 4096, 2)],
    "cpu": [_Mixture(32, 1024, 1024, 8), _Mixture(32, 1024, 512, 8)],
}


def _weights(options: Options, element: Type, mixture: _Mixture) -> tuple[torch.Tensor, spmul.Sparse24]:
    if element.itemsize == 1:
        raise spmul.DTypeError(f"PyTorch's dense grouped product takes no {element}")
    experts, outputs, inputs, _ = mixture
    dense = spmul.prune(random_matrix((experts * outputs, inputs), element, options.device)).view(experts, outputs, -1)
    return dense, spmul.compress(dense)


def _race(
    options: Options, element: Type, dense: torch.Tensor, packed: spmul.Sparse24, tokens: int, chosen: int
) -> dict[str, float]:
    """Each call has another routing, so few tokens do not find their experts in a cache."""
    x = random_matrix((tokens * chosen, dense.shape[2]), element, options.device)
    popularity = torch.randn(len(dense), device=x.device).mul(_UNEVENNESS).exp().expand(tokens, -1)
    choices = (popularity.multinomial(chosen).flatten() for _ in range(_ROUTINGS))
    routings = [each.bincount(minlength=len(dense)).cumsum(0).int() for each in choices]
    y, bounds = spmul.grouped_linear(x, packed, routings[0]), routings[0].tolist()
    for weight, (start, end) in zip(dense, itertools.pairwise([0, *bounds]), strict=True):
        check_product(y[start:end], x[start:end], weight)
    ways: dict[str, Calls] = {
        OURS: [partial(spmul.grouped_linear, x, packed, ends) for ends in routings],
        "dense": [partial(functional.grouped_mm, x, dense.mT, offs=ends) for ends in routings],
    }
    # Only on Hopper and Blackwell, in bfloat16, does the rival not wait for the GPU, which a CUDA graph forbids.
    is_captured = x.is_cuda and element is Type.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    return race(ways, clock(options, counts_host=not is_captured), options.seconds)


def products(options: Options) -> Iterator[Case]:
    weights = lru_cache(maxsize=1)(partial(_weights, options))
    usual = _MIXTURES[options.device]

    def measure(element: Type, mixture: _Mixture, tokens: int) -> dict[str, float]:
        return _race(options, element, *weights(element, mixture), tokens, mixture.chosen)

    for element, mixture, tokens in itertools.product(
        options.types or [Type.bfloat16 if options.device == "cuda" else Type.float32],
        [usual[0]._replace(outputs=outputs, inputs=inputs) for outputs, inputs in options.layers] or usual,
        options.tokens or ([1, 64, 4096] if options.device == "cuda" else [1, 64]),
    ):
        label = f"{element} {mixture.experts}x{mixture.outputs}x{mixture.inputs} n={tokens}"
        yield Case(label, partial(measure, element, mixture, tokens))
