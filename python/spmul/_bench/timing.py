"""Races several ways of doing one job. Every figure is the median of rounds in which the ways take turns."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

Calls: TypeAlias = Sequence[Callable[[], object]]
"""One pass over a job's copies of its data."""

Stopwatch: TypeAlias = Callable[[int], float]
"""Gives the microseconds a call over some number of passes."""

_ROUNDS = 5
_CACHE_BYTES = 200 << 20  # four times an H100's L2
_MOST_COPIES = 96


def cold_copies(nbytes: int) -> int:
    """How many copies of a weight to take in turn, so that each comes from memory as it would in a model."""
    return min(_MOST_COPIES, 1 + math.ceil(_CACHE_BYTES / max(nbytes, 1)))


def wall_clock(calls: Calls, wait: Callable[[], object] = lambda: None) -> Stopwatch:
    """Counts the host's time too. `wait` returns when the device has finished."""

    def run(passes: int) -> float:
        wait()
        begin = time.perf_counter_ns()
        for call in list(calls) * passes:
            call()
        wait()
        return (time.perf_counter_ns() - begin) / 1000 / (passes * len(calls))

    return run


def gpu_clock(calls: Calls) -> Stopwatch:
    """Counts the GPU's time alone, by replaying a CUDA graph."""
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # Rivals set themselves up in their first call on a stream, which a capture forbids.
        graph.capture_begin()  # torch.cuda.graph would empty the allocator's cache, which takes longer than a race.
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()

    def run(passes: int) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        graph.replay()  # Keeps the GPU busy while the host queues what is timed.
        events[0].record()
        for _ in range(passes):
            graph.replay()
        events[1].record()
        events[1].synchronize()
        return float(events[0].elapsed_time(events[1])) * 1000 / (passes * len(calls))

    return run


def race(ways: Mapping[str, Calls], clock: Callable[[Calls], Stopwatch], seconds: float) -> dict[str, float]:
    """Microseconds a call for each way, each of which runs for about `seconds`."""
    watches = {name: clock(calls) for name, calls in ways.items()}
    passes = {}
    for name, watch in watches.items():
        watch(1)
        passes[name] = math.ceil(seconds * 1e6 / _ROUNDS / (watch(1) * len(ways[name])))
    rounds = [{name: watch(passes[name]) for name, watch in watches.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in ways}
