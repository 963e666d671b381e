"""A benchmark's results, and their JSON."""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from spmul._bench.suite import OURS, Point
from spmul._io.atomic import replacing


@dataclasses.dataclass(frozen=True)
class Result:
    suite: str
    case: str
    microseconds: Mapping[str, float]
    error: str | None = None
    point: Point | None = None

    @property
    def speedups(self) -> dict[str, float]:
        """Over each rival. Above 1, spmul is faster."""
        return {name: time / self.microseconds[OURS] for name, time in self.microseconds.items() if name != OURS}


def rivals(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.speedups))


def summary(results: Sequence[Result], rival: str) -> tuple[float, float]:
    """The geometric mean and the worst of the speed-ups over one rival."""
    speedups = [result.speedups[rival] for result in results if rival in result.speedups]
    return statistics.geometric_mean(speedups), min(speedups)


def write_json(path: Path, machine: Mapping[str, str], results: Sequence[Result]) -> None:
    rows = [{**dataclasses.asdict(result), "speedups": result.speedups} for result in results]
    with replacing(path) as file:
        file.write(json.dumps({"machine": machine, "results": rows}, indent=2).encode() + b"\n")
