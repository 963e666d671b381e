"""What a benchmark suite is, and the list of them."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spmul._core.arrays import Type

OURS = "spmul"


@dataclass(frozen=True)
class Options:
    """What the command line asked for. An empty choice leaves it to the suite."""

    device: str
    seconds: float  # for each way in each case
    layers: Sequence[tuple[int, int]] = ()
    tokens: Sequence[int] = ()
    types: Sequence[Type] = ()
    uses_cusparselt: bool = True


class Point(NamedTuple):
    """A case's place in a sweep, which is drawn as curves."""

    model: str
    layer: str
    tokens: int


@dataclass(frozen=True)
class Case:
    label: str
    measure: Callable[[], dict[str, float]]
    """Checks spmul's result, and then gives microseconds a call for OURS and for each rival."""
    point: Point | None = None


@dataclass(frozen=True)
class Suite:
    summary: str
    cases: str  # "module:function", where the function takes Options and gives Cases
    default_on: Sequence[str] = ("cuda",)  # the devices on which a bare `spmul bench` runs it

    def load(self, options: Options) -> list[Case]:
        module, function = self.cases.split(":")
        make: Callable[[Options], Iterable[Case]] = getattr(importlib.import_module(f"spmul._bench.{module}"), function)
        return list(make(options))


SUITES = {
    "decode": Suite("1 to 64 tokens", "structured:decode", default_on=("cuda", "cpu")),
    "middle": Suite("128 to 512 tokens", "structured:middle", default_on=("cuda", "cpu")),
    "prefill": Suite("1024 tokens and more", "structured:prefill"),
    "decode8": Suite("int8 and fp8, few tokens", "structured:decode8"),
    "prefill8": Suite("int8 and fp8, many tokens", "structured:prefill8"),
    "decode4": Suite("4-bit weights, few tokens", "quantized:decode"),
    "prefill4": Suite("4-bit weights, many tokens", "quantized:prefill"),
    "eager": Suite("plain calls by the wall clock", "structured:eager"),
    "mlp": Suite("a feed-forward block of PyTorch layers", "mlp:blocks"),
    "encoder": Suite("encoders' layers, with a bias, GELU or a residual", "workloads:encoder"),
    "gated": Suite("a gated feed-forward block, fused", "workloads:gated"),
    "unaligned": Suite("inputs whose rows are not aligned", "workloads:unaligned"),
    "fp32": Suite("float32 layers", "workloads:fp32"),
    "training": Suite("a trainable layer, forward and backward", "workloads:training"),
    "model": Suite("four BERT blocks by the wall clock, eager and compiled", "workloads:model", default_on=()),
    "experts": Suite("a grouped product of a mixture's experts", "experts:products"),
    "compress": Suite("packing a weight", "structured:compress"),
    "spmv": Suite("a general sparse matrix times a vector", "general:spmv", default_on=("cuda", "cpu")),
    "spmm": Suite("a general sparse matrix times a dense one", "general:spmm", default_on=("cuda", "cpu")),
    "spgemm": Suite("a general sparse matrix squared", "general:spgemm"),
    "repeat": Suite("that square again, on the pattern that it keeps", "general:repeat", default_on=()),
    "sddmm": Suite("a dense product at the entries of a sparse matrix", "general:sddmm"),
    "edges": Suite("a general product and its gradients, for each entry too", "general:edges"),
    "unstructured-few": Suite("a pruned weight with no pattern, few tokens", "unstructured:few"),
    "unstructured-many": Suite("a pruned weight with no pattern, many tokens", "unstructured:many"),
    "integers": Suite("general products in int32 and bool, against fp32", "general:integers", default_on=()),
    "first-call": Suite("as_sparse and a first product with a vector", "general:first_call", default_on=()),
    "sweep": Suite("1 to 8192 tokens on three models' layers", "structured:sweep", default_on=()),
}
