"""The suites for pruned weights with no pattern, against the dense product."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

import spmul
from spmul._bench.structured import Shape, check_product, clock, random_matrix
from spmul._bench.suite import OURS, Case, Options
from spmul._bench.timing import cold_copies, race
from spmul._core.arrays import Type

_LAYERS = {"cuda": [(14336, 4096)], "cpu": [(1024, 1024)]}
_PERCENT_ZEROS = (50, 70, 90)
_MOST_COPIES = 16


def _measure(options: Options, element: Type, shape: Shape, percent_zeros: int, tokens: int) -> dict[str, float]:
    w, x = random_matrix(shape, element, options.device), random_matrix((tokens, shape[1]), element, options.device)
    w *= torch.rand(shape, device=options.device) >= percent_zeros / 100
    copies = range(min(_MOST_COPIES, cold_copies(w.nbytes * (100 - percent_zeros) // 100)))
    ours = [partial(spmul.matmul, x, spmul.as_sparse(w).T) for _ in copies]
    for call in ours:  # A matrix's first product cannot be captured.
        check_product(call(), x, w)
    dense = [partial(torch.nn.functional.linear, x, w.clone()) for _ in copies]
    return race({OURS: ours, "dense": dense}, clock(options, counts_host=False), options.seconds)


def _cases(options: Options, token_counts: list[int]) -> Iterator[Case]:
    layers, types = options.layers or _LAYERS[options.device], options.types or [Type.bfloat16]
    for element, shape, tokens, zeros in itertools.product(
        types, layers, options.tokens or token_counts, _PERCENT_ZEROS
    ):
        label = f"{element} {shape[0]}x{shape[1]} {zeros}% zeros n={tokens}"
        yield Case(label, partial(_measure, options, element, shape, zeros, tokens))


def few(options: Options) -> Iterator[Case]:
    return _cases(options, [1, 16])


def many(options: Options) -> Iterator[Case]:
    return _cases(options, [256, 2048])
