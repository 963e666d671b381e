"""The suite for a whole feed-forward block in PyTorch: `nn.Linear` against `SparseLinear`, run in the same way."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import spmul
from spmul._bench.structured import Shape, check_product, clock
from spmul._bench.suite import OURS, Case, Options
from spmul._bench.timing import Calls, cold_copies, race
from spmul._core.arrays import Type, library_named
from spmul.torch import SparseLinear, _ops, sparsify

_LLAMA_3_8B = (14336, 4096)


class _Block(nn.Module):
    """Llama's, with random 2:4 weights. `shape` is that of the two layers that widen."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(inputs, outputs, False, device, dtype) for outputs, inputs in (shape, shape, shape[::-1])
        )
        for weight in self.parameters():
            weight.data = spmul.prune(weight)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(nn.functional.silu(self.gate(x)) * self.up(x))
        return y


def _check_layer(layer: SparseLinear, inputs: tuple[Tensor], y: Tensor) -> None:
    (x,) = inputs
    if layer.quantized is not None:
        levels, scales = _ops.quantize_rows(x, layer.quantized)
        x = levels.float() * scales
    check_product(y, x, layer.to_dense())


def _check(block: _Block, x: Tensor) -> None:
    checked = copy.deepcopy(block)
    for layer in checked.children():
        layer.register_forward_hook(_check_layer)
    checked(x)


@torch.no_grad()
def _measure(options: Options, element: Type, shape: Shape, tokens: int, is_eager: bool) -> dict[str, float]:
    """8-bit layers take bf16 and give it, so their rival is the bf16 block."""
    given = library_named("torch").dtype(element)
    dtype, quantize = (torch.bfloat16, given) if element.itemsize == 1 else (given, None)
    dense, x = _Block(shape, dtype, options.device), torch.randn(tokens, shape[1], dtype=dtype, device=options.device)
    sparse = copy.deepcopy(dense)
    if left := [layer for layer in sparsify(sparse, quantize=quantize) if not layer.converted]:
        raise spmul.DTypeError(f"the layer {left[0].name} was not converted: {left[0].reason}")
    _check(sparse, x)
    copies = cold_copies(sum(buffer.nbytes for buffer in sparse.buffers()))
    ways: dict[str, Calls] = {
        name: [partial(copy.deepcopy(block), x) for _ in range(copies)]
        for name, block in ((OURS, sparse), ("dense", dense))
    }
    return race(ways, clock(options, counts_host=is_eager), options.seconds)


def blocks(options: Options) -> Iterator[Case]:
    for element, shape, mode, tokens in itertools.product(
        options.types or [Type.bfloat16],
        options.layers or [_LLAMA_3_8B],
        ["graph", "eager"] if options.device == "cuda" else ["eager"],
        options.tokens or ([1, 16, 4096] if options.device == "cuda" else [1, 16]),
    ):
        label = f"{element} {shape[0]}x{shape[1]} n={tokens} {mode}"
        yield Case(label, partial(_measure, options, element, shape, tokens, mode == "eager"))
