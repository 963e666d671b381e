"""Threads, streams, graphs and repeatability."""

import contextlib
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import spmul
from places import BF16, CUDA, CUPY, NUMPY, assert_equal, get, integers, pruned
from spmul._core.arrays import Type, library_of

_DELAY_CYCLES = 50_000_000  # long enough that work on the wrong stream would run first


def own_stream(place):
    if not place.is_gpu:
        return contextlib.nullcontext()
    return (
        torch.cuda.stream(torch.cuda.Stream()) if place == CUDA else sys.modules["cupy"].cuda.Stream(non_blocking=True)
    )


def test_eight_threads_share_32_weights(place, rng):
    weights = [pruned(rng, 64 + 8 * (index % 5), 256) for index in range(32)]
    packed = [place.pack(w, np.float16) for w in weights]

    def work(seed):
        own = np.random.default_rng(seed)
        with own_stream(place):
            for index in own.permutation(32):
                x = integers(own, own.choice([1, 7, 150]), 256)
                assert_equal(spmul.linear(place.put(x, np.float16), packed[index]), x @ weights[index].T)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("tokens", [1, 200])
def test_100_calls_give_the_same_bits(machine, rng, tokens):
    depth = 8192 if machine.is_gpu else 256
    w = spmul.compress(spmul.prune(machine.put(rng.standard_normal((128, depth)), BF16)))
    x = machine.put(rng.standard_normal((tokens, depth)), BF16)
    assert len({get(spmul.linear(x, w, out_dtype="fp32")).tobytes() for _ in range(100)}) == 1


def test_other_threads_run_during_a_product(rng):
    """With no forced switches, the main thread can wake during the loop only if a call gives up the lock."""
    x, w = integers(rng, 64, 512), NUMPY.pack(pruned(rng, 512, 512))
    out, woke, calls = spmul.linear(x, w), threading.Event(), []

    def work():
        while not woke.is_set() and len(calls) < 1000:
            calls.append(spmul.linear(x, w, out=out))

    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(1000)
    try:
        worker.start()
        woke.set()
    finally:
        worker.join()
        sys.setswitchinterval(interval)
    assert len(calls) < 1000


def test_calls_keep_no_reference_to_their_operands(place, rng):
    x, w = place.put(integers(rng, 2, 8)), place.pack(pruned(rng, 4, 8))
    references = [weakref.ref(each) for each in (x, w, w._buffer, spmul.linear(x, w))]
    with pytest.raises(spmul.ArgumentError):
        spmul.linear(x, w, x)
    del x, w
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 1000])
def test_a_graph_replays_with_new_inputs(rng, tokens):
    first, second = pruned(rng, 512, 256, most=1), pruned(rng, 128, 512, most=1)
    layers = CUDA.pack(first, np.float16), CUDA.pack(second, np.float16)
    x, graph = CUDA.put(np.zeros((tokens, 256)), np.float16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = spmul.linear(spmul.linear(x, layers[0], 1, activation="relu"), layers[1], out_dtype="fp32")
    for _ in range(3):
        values = integers(rng, tokens, 256)
        x.copy_(CUDA.put(values))
        graph.replay()
        assert_equal(y, np.maximum(values @ first.T + 1, 0) @ second.T)


@pytest.mark.gpu
def test_a_call_that_waits_is_refused_during_a_capture(rng):
    w = CUDA.put(pruned(rng, 8, 8))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        spmul.prune(w)
        with pytest.raises(spmul.ArgumentError, match="before the capture"):
            spmul.compress(w)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [CUDA, CUPY], ids="-".join)
@pytest.mark.parametrize("use", ["linear", "transposed", "with_gradient"])
def test_a_weight_may_be_dropped_while_another_stream_reads_it(rng, weights, use):
    pytest.importorskip(weights.framework)
    w, values = pruned(rng, 256, 512), integers(rng, 8, 512)
    packed, x = weights.pack(w, np.float16), CUDA.put(values, np.float16).requires_grad_(use == "with_gradient")
    library, size, side = library_of(packed._buffer), packed.nbytes, torch.cuda.Stream()
    spmul.linear(x, packed)  # Loading the kernel would wait for the delay.
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(4 * _DELAY_CYCLES)
        y = (x @ packed.T if use == "transposed" else spmul.linear(x, packed)).detach()
    del packed
    reused = [library.empty((size,), Type.uint8, 0) for _ in range(64)]
    for each in reused:
        each[...] = 0
    side.synchronize()
    assert_equal(y, values @ w.T)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [CUDA, CUPY], ids="-".join)
@pytest.mark.parametrize("inputs", [CUDA, CUPY], ids="-".join)
def test_a_product_is_ordered_on_its_inputs_stream(rng, inputs, weights):
    cupy = pytest.importorskip("cupy") if CUPY in (inputs, weights) else None
    w, values = pruned(rng, 64, 64), integers(rng, 8, 64)
    packed, x, late = weights.pack(w, np.float16), inputs.put(values * 0, np.float16), inputs.put(values, np.float16)
    with own_stream(inputs):
        stream = torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr) if inputs == CUPY else None
        with torch.cuda.stream(stream):
            torch.cuda._sleep(_DELAY_CYCLES)
        x[...] = late
        assert_equal(spmul.linear(x, packed), values @ w.T)
