"""The suites for 4-bit weights under 16-bit tokens."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import torch

import spmul
from spmul._bench.structured import Shape, check_product, clock, random_matrix, weights
from spmul._bench.suite import OURS, Case, Options
from spmul._bench.timing import Calls, cold_copies, race
from spmul._core.arrays import Type

_GROUP_SIZE = 128


def _int4_product(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    multiply = torch.ops.aten._weight_int4pack_mm if x.is_cuda else torch.ops.aten._weight_int4pack_mm_for_cpu
    y: torch.Tensor = multiply(x, packed, _GROUP_SIZE, scales)
    return y


def _as_int4(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For PyTorch's dense kernel, in which a weight is (level - 8) * scale + offset."""
    groups = w.float().unflatten(1, (-1, _GROUP_SIZE))
    scales = groups.abs().amax(2, keepdim=True) / 7
    levels = (groups / scales).nan_to_num_().round_().add_(8).flatten(1).int()
    if w.is_cuda:
        packed = torch.ops.aten._convert_weight_to_int4pack((levels[:, 0::2] << 4 | levels[:, 1::2]).byte(), 8)
    else:
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1)
    return packed, torch.cat([scales, torch.zeros_like(scales)], 2).transpose(0, 1).to(w.dtype).contiguous()


class _Layer:
    """One random weight in each entrant's form, in enough copies that none is read from a cache."""

    def __init__(self, options: Options, element: Type, shape: Shape) -> None:
        packed = spmul.quantize(spmul.prune(random_matrix(shape, element, options.device)), group_size=_GROUP_SIZE)
        w = packed.to_dense()
        self.options, self.element = options, element
        self.packed = [copy.deepcopy(packed) for _ in range(cold_copies(packed.nbytes))]
        self.dense = [w.clone() for _ in range(cold_copies(w.nbytes))]
        self.int4: list[tuple[torch.Tensor, torch.Tensor]] = []
        # That kernel takes only whole tiles, and on a GPU only bf16.
        if shape[0] % 16 == 0 and shape[1] % _GROUP_SIZE == 0 and (element is Type.bfloat16 or not w.is_cuda):
            rival = _as_int4(w)
            self.int4 = [copy.deepcopy(rival) for _ in range(cold_copies(w.nbytes // 4))]

    def race(self, tokens: int) -> dict[str, float]:
        w = self.dense[0]
        x = random_matrix((tokens, w.shape[1]), self.element, self.options.device)
        check_product(spmul.linear(x, self.packed[0]), x, w)
        used = slice(None if tokens <= 1024 else 2)  # With many tokens the arithmetic hides the weight's reading.
        ways: dict[str, Calls] = {
            OURS: [partial(spmul.linear, x, packed) for packed in self.packed[used]],
            "dense": [partial(torch.nn.functional.linear, x, dense) for dense in self.dense[used]],
        }
        if self.int4 and tokens <= 64:  # It is a kernel for decoding.
            check_product(_int4_product(x, *self.int4[0]), x, w)
            ways["dense int4"] = [partial(_int4_product, x, *rival) for rival in self.int4]
        return race(ways, clock(self.options, counts_host=False), self.options.seconds)


def _products(options: Options, tokens: Sequence[int]) -> Iterator[Case]:
    layer = lru_cache(maxsize=1)(partial(_Layer, options))

    def measure(element: Type, shape: Shape, count: int) -> dict[str, float]:
        return layer(element, shape).race(count)

    for (element, shape), count in itertools.product(weights(options, [Type.bfloat16]), options.tokens or tokens):
        yield Case(f"{element} {shape[0]}x{shape[1]} n={count}", partial(measure, element, shape, count))


decode = partial(_products, tokens=[1, 16])
prefill = partial(_products, tokens=[256, 4096])
