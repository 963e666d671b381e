"""Mixed calls from eight threads, 100,000 of them on a GPU: no result is wrong, and memory does not grow."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import spmul
from places import BF16, CUDA, E4M3, TORCH, integers, pruned

THREADS, ROUNDS = 8, 10


def repack(w):
    return spmul.compress(spmul.prune(w)).to_dense()


def refuse_then_prune(dense):
    with pytest.raises(spmul.PatternError):
        spmul.compress(dense)
    return spmul.prune(dense)


def jobs(place, rng):
    """Calls, each with its exact result."""
    shapes = [(256, 2048), (1000, 520), (70, 37)] if place.is_gpu else [(32, 64), (7, 37)]
    for dtype, shape in itertools.product((np.float16, BF16, np.int8, E4M3, np.float32), shapes):
        w, bias = pruned(rng, *shape, most=1), integers(rng, shape[0])
        packed, options = place.pack(w, dtype), {"bias": place.put(bias), "out_dtype": "fp32"}
        for tokens, kernel in zip((1, 33, 300, 5, 130), (None, None, None, "mma", "wide"), strict=True):
            x = integers(rng, tokens, shape[1], most=1)
            yield (
                partial(spmul.linear, place.put(x, dtype), packed, kernel=kernel, **options),
                place.put(x @ w.T + bias),
            )
        yield partial(spmul.matmul, packed, place.put(x.T, dtype), out_dtype="fp32"), place.put(w @ x.T)
    for shape in shapes:
        w, x = pruned(rng, *shape), integers(rng, shape[1], 8)
        sparse = spmul.as_sparse(place.put(w))
        yield partial(repack, place.put(w, np.float16)), place.put(w, np.float16)
        yield partial(spmul.matmul, sparse, place.put(x)), place.put(w @ x)
    yield lambda: (sparse @ sparse.T).to_dense(), place.put(w @ w.T)
    yield partial(refuse_then_prune, place.put([[1, 2, 3, 4]], BF16)), place.put([[0, 0, 3, 4]], BF16)


def memory_in_use(place):
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return [resident, torch.cuda.memory_allocated(), -torch.cuda.mem_get_info()[0]] if place.is_gpu else [resident]


@pytest.mark.unsanitized
def test_soak(device, rng):
    place, calls = (CUDA, 100_000) if device == "cuda" else (TORCH, 4000)
    mixed = list(jobs(place, rng))
    streams = [torch.cuda.Stream() if place.is_gpu else torch.cpu.Stream() for _ in range(THREADS)]
    backend = getattr(torch, device)

    def count_wrong(stream, seed):
        with backend.stream(stream):
            chosen = random.Random(seed).choices(mixed, k=calls // THREADS // ROUNDS)
            # The verdicts stay on the device, so the streams run ahead of the host and beside one another.
            return int(torch.stack([(call() != expected).any() for call, expected in chosen]).sum())

    used = []
    with ThreadPoolExecutor(THREADS) as pool:
        for first_seed in range(0, ROUNDS * THREADS, THREADS):
            assert sum(pool.map(count_wrong, streams, itertools.count(first_seed))) == 0
            used.append(memory_in_use(place))
    # Caches, pools and other users of the card grow now and then. A leak grows in every round.
    growth = np.diff(used, axis=0).min(axis=0)
    assert (growth <= 128 << 10).all(), used
