"""The suites for 2:4 linear layers."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TypeAlias

import torch

import spmul
from spmul._bench import cusparselt
from spmul._bench.suite import OURS, Case, Options, Point
from spmul._bench.timing import Calls, Stopwatch, cold_copies, gpu_clock, race, wall_clock
from spmul._core.arrays import Type, library_named

Shape: TypeAlias = tuple[int, int]

# Each model's attention output, joined QKV, joined gate and up, and down projections, as (out, in).
_MODELS = {
    "Llama-3.2-1B": [(2048, 2048), (3072, 2048), (16384, 2048), (2048, 8192)],
    "Qwen2.5-7B": [(3584, 3584), (4608, 3584), (37888, 3584), (3584, 18944)],
    "Llama-3-8B": [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)],
}
_LAYERS = {"cuda": _MODELS["Llama-3-8B"], "cpu": [(4096, 4096)]}

# One token past a power of two starts a new tile, so a cliff would show there.
_AT_TILES = [2**power + past for power in range(4, 11) for past in (0, 1)]
_SWEEP = sorted([1, 3, 8, 100, 191, 384, 777, 2048, 3001, 8192, *_AT_TILES])
_EIGHT_BIT = [Type.int8, Type.float8_e4m3fn]


def random_matrix(shape: Shape, element: Type, device: str) -> torch.Tensor:
    values = torch.randn(shape, device=device)
    if element is Type.int8:
        values.mul_(32).clamp_(-127, 127)
    return values.to(library_named("torch").dtype(element))


def check_product(y: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> None:
    """Each element may differ from the fp32 product by a few of its own roundings, and of a typical sum's."""
    expected = x.float() @ w.float().T
    typical = x.float().norm(dim=1, keepdim=True) * w.float().norm(dim=1) / x.shape[1] ** 0.5
    tolerance = 1e-4 if y.dtype == torch.float32 else 2**-5
    is_right = (y.float() - expected).abs_() <= expected.abs_().add_(typical).mul_(tolerance)
    if not is_right.all():
        raise spmul.InternalError(f"{int((~is_right).sum())} of {y.numel()} results are wrong")


def _dense_product(x: torch.Tensor, w: torch.Tensor) -> Callable[[], torch.Tensor]:
    if w.itemsize > 1:
        return partial(torch.nn.functional.linear, x, w)
    if w.dtype == torch.int8:
        return partial(torch._int_mm, x, w.T)
    unit = torch.ones((), device=x.device)
    return partial(torch._scaled_mm, x, w.T, unit, unit, out_dtype=torch.bfloat16, use_fast_accum=True)


def _has_dense_product(x: torch.Tensor, w: torch.Tensor) -> bool:
    """PyTorch takes 8-bit operands only in some shapes, and on some devices."""
    try:
        _dense_product(x, w)()
    except RuntimeError:
        return False
    return True


def clock(options: Options, counts_host: bool) -> Callable[[Calls], Stopwatch]:
    if options.device == "cpu":
        return wall_clock
    return partial(wall_clock, wait=torch.cuda.synchronize) if counts_host else gpu_clock


def _races_cusparselt(options: Options) -> bool:
    return options.uses_cusparselt and options.device == "cuda" and cusparselt.version() is not None


class _Layer:
    """A random pruned weight, in enough copies for each entrant that none is read from a cache."""

    def __init__(self, options: Options, element: Type, shape: Shape) -> None:
        w = spmul.prune(random_matrix(shape, element, options.device))
        packed = spmul.compress(w)
        count = cold_copies(packed.nbytes)
        self.options, self.element = options, element
        self.packed = [copy.deepcopy(packed) for _ in range(count)]
        self.dense = [w.clone() for _ in range(count)]
        self.cusparselt = cusparselt.packed_copies(w, count) if _races_cusparselt(options) else []

    def race(self, tokens: int, is_eager: bool) -> dict[str, float]:
        w = self.dense[0]
        x = random_matrix((tokens, w.shape[1]), self.element, self.options.device)
        out_dtype = torch.bfloat16 if self.element.itemsize == 1 else None
        ours = partial(spmul.linear, x, out_dtype=out_dtype, fast=True)  # Both rivals use fp8's short accumulator.
        check_product(ours(self.packed[0]), x, w)

        used = slice(None if tokens <= 1024 else 2)  # With many tokens the arithmetic hides the weight's reading.
        ways: dict[str, Calls] = {OURS: [partial(ours, packed) for packed in self.packed[used]]}
        if _has_dense_product(x, w):
            ways["dense"] = [_dense_product(x, dense) for dense in self.dense[used]]
        ways |= cusparselt.products(x, len(w), self.cusparselt[used], out_dtype, searches=not is_eager)
        return race(ways, clock(self.options, is_eager), self.options.seconds)


def _product_cases(options: Options, is_eager: bool = False) -> Callable[[Type, Shape, int], Case]:
    """Makes cases that share a layer for as long as its type and shape stay the same."""
    layer = lru_cache(maxsize=1)(partial(_Layer, options))

    def make(element: Type, shape: Shape, tokens: int) -> Case:
        return Case(f"{element} {shape[0]}x{shape[1]} n={tokens}", lambda: layer(element, shape).race(tokens, is_eager))

    return make


def _measure_compress(options: Options, element: Type, shape: Shape) -> dict[str, float]:
    w = spmul.prune(random_matrix(shape, element, options.device))
    if not torch.equal(spmul.compress(w).to_dense().float(), w.float()):
        raise spmul.InternalError("the weight does not survive compress and to_dense")
    ways: dict[str, Calls] = {OURS: [partial(spmul.compress, w)], "copy": [w.clone]}
    if _races_cusparselt(options):
        ways["cuSPARSELt"] = [partial(cusparselt.compress, w)]
    return race(ways, clock(options, counts_host=True), options.seconds)


def weights(options: Options, types: Sequence[Type]) -> Iterator[tuple[Type, Shape]]:
    return itertools.product(options.types or types, options.layers or _LAYERS[options.device])


def _products(options: Options, types: Sequence[Type], tokens: Sequence[int], is_eager: bool = False) -> Iterator[Case]:
    case = _product_cases(options, is_eager)
    for (element, shape), count in itertools.product(weights(options, types), options.tokens or tokens):
        yield case(element, shape, count)


decode = partial(_products, types=[Type.bfloat16], tokens=[1, 16, 64])
middle = partial(_products, types=[Type.bfloat16], tokens=[128, 256, 512])
prefill = partial(_products, types=[Type.bfloat16], tokens=[1024, 8192])
decode8 = partial(_products, types=_EIGHT_BIT, tokens=[32])
prefill8 = partial(_products, types=_EIGHT_BIT, tokens=[4096])
eager = partial(_products, types=[Type.float16], tokens=[1, 1024], is_eager=True)


def compress(options: Options) -> Iterator[Case]:
    for element, shape in weights(options, [Type.bfloat16]):
        yield Case(f"{element} {shape[0]}x{shape[1]}", partial(_measure_compress, options, element, shape))


def sweep(options: Options) -> Iterator[Case]:
    models: dict[str, Sequence[Shape]] = dict(_MODELS)
    counts = _SWEEP
    if options.device == "cpu":
        models, counts = dict(itertools.islice(_MODELS.items(), 1)), [count for count in _SWEEP if count <= 256]
    if options.layers:
        models = {"chosen layers": options.layers}
    case = _product_cases(options)
    for element, (model, shapes) in itertools.product(options.types or [Type.bfloat16], models.items()):
        for shape, count in itertools.product(shapes, options.tokens or counts):
            yield replace(
                case(element, shape, count), point=Point(f"{model}, {element}", "{}x{}".format(*shape), count)
            )
