"""The suites for layers as models run them: with their epilogues, in odd shapes, in fp32, in training and whole."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import spmul
from spmul._bench.structured import Shape, clock, random_matrix
from spmul._bench.suite import OURS, Case, Options
from spmul._bench.timing import Calls, cold_copies, race
from spmul._core.arrays import Type, library_named
from spmul.torch import SparseLinear, sparsify

# The widths and usual token counts of MiniLM, BERT, ViT-L and a diffusion transformer.
_ENCODERS = {384: 32768, 768: 16384, 1024: 12608, 3072: 4608}


def _check(y: Tensor, expected: Tensor, steps: int = 1) -> None:
    """Each row may differ by a few roundings for each step that led to it."""
    tolerance = steps * (1e-5 if y.dtype == torch.float32 else 1e-2)
    norms = expected.double().norm(dim=-1)
    if not ((y.double() - expected).norm(dim=-1) <= tolerance * (norms + norms.mean()) / 2).all():
        raise spmul.InternalError("the result is wrong")


def _weight(options: Options, element: Type, shape: Shape) -> Tensor:
    w: Tensor = spmul.prune(random_matrix(shape, element, options.device) / shape[1] ** 0.5)
    return w


def _layer(options: Options, element: Type, shape: Shape, tokens: int, ending: str = "bias") -> dict[str, float]:
    """Dense fuses the same ending. It has no kernel for both a bias and a residual, so it goes without that bias."""
    w = _weight(options, element, shape)
    x, r = (random_matrix((tokens, width), element, options.device) for width in shape[::-1])
    bias, total = r[0].clone(), r.clone()
    z = x.double() @ w.double().T + bias
    endings: dict[str, tuple[dict[str, Any], Tensor, Callable[[Tensor], Tensor]]] = {
        "bias": ({}, z, lambda w: functional.linear(x, w, bias)),
        "residual": ({"residual": r}, z + r, lambda w: total.addmm_(x, w.T)),
        "gelu": (
            {"activation": "gelu_tanh"},
            functional.gelu(z, approximate="tanh"),
            lambda w: torch._addmm_activation(bias, x, w.T, use_gelu=True),
        ),
    }
    named, expected, dense = endings[ending]
    copies = range(cold_copies(w.nbytes // 2) if tokens < 1024 else 2)
    ours = [partial(spmul.linear, x, spmul.compress(w), bias, **named) for _ in copies]
    _check(ours[0](), expected)
    ways: dict[str, Calls] = {OURS: ours, "dense": [partial(dense, w.clone()) for _ in copies]}
    return race(ways, clock(options, counts_host=False), options.seconds)


def _gate(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, -1)
    return functional.silu(gate) * up


def _compiled(options: Options, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """On a CPU, the C++ compiler would take far longer than the race."""
    return torch.compile(function, dynamic=False) if options.device == "cuda" else function


def _gated(options: Options, element: Type, shape: Shape, tokens: int) -> dict[str, float]:
    """x + down(silu(gate(x)) * up(x)). Dense has one product for gate and up, and one compiled kernel after it."""
    hidden, width = shape
    gate_up, down = _weight(options, element, (2 * hidden, width)), _weight(options, element, (width, hidden))
    first, second = spmul.compress(gate_up), spmul.compress(down)
    x = random_matrix((tokens, width), element, options.device)
    torch.compiler.reset()
    gate, total = _compiled(options, _gate), x.clone()

    def ours() -> Any:
        return spmul.linear(spmul.linear(x, first, activation="silu", gated=True), second, residual=x)

    _check(ours(), x + _gate(x.float() @ gate_up.float().T) @ down.float().T)
    ways: dict[str, Calls] = {OURS: [ours] * 2, "dense": [lambda: total.addmm_(gate(x @ gate_up.T), down.T)] * 2}
    return race(ways, clock(options, counts_host=False), options.seconds)


def _training(options: Options, element: Type, shape: Shape, tokens: int) -> dict[str, float]:
    dense = nn.Linear(shape[1], shape[0], False, options.device, library_named("torch").dtype(element))
    sparse = SparseLinear.from_dense(dense, prune="tile", trainable=True)
    x, dy = (random_matrix((tokens, width), element, options.device) for width in shape[::-1])
    x.requires_grad_()

    def step(layer: nn.Linear) -> Sequence[Tensor]:
        return torch.autograd.grad(layer(x), (x, layer.weight), dy)

    _check(step(sparse)[0], dy.double() @ sparse.to_dense().double())
    ways: dict[str, Calls] = {OURS: [partial(step, sparse)], "dense": [partial(step, dense)]}
    return race(ways, clock(options, counts_host=True), options.seconds)


class _EncoderBlock(nn.Module):
    """BERT's, with heads of 64 features."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.heads = width // 64 if width % 64 == 0 else 1
        self.qkv = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.out, self.up, self.down = nn.Linear(width, width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for layer in self.qkv)
        x = self.first_norm(self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)) + x)
        y: Tensor = self.second_norm(self.down(functional.gelu(self.up(x))) + x)
        return y


@torch.no_grad()
def _model(options: Options, element: Type, shape: Shape, tokens: int, mode: str) -> dict[str, float]:
    """Four blocks, on sequences of at most 512 tokens."""
    dtype = library_named("torch").dtype(element)
    dense = nn.Sequential(*(_EncoderBlock(*shape) for _ in range(4))).to(options.device, dtype)
    for weight in dense.parameters():
        weight.data = spmul.prune(weight) if weight.ndim == 2 else weight.data
    sparse = copy.deepcopy(dense)
    sparsify(sparse)
    x = torch.randn(-(-tokens // 512), min(tokens, 512), shape[1], dtype=dtype, device=options.device)
    torch.compiler.reset()
    ours, theirs = (partial(_compiled(options, each) if mode == "compiled" else each, x) for each in (sparse, dense))
    _check(ours(), theirs(), steps=4)
    return race({OURS: [ours], "dense": [theirs]}, clock(options, counts_host=True), options.seconds)


def _cases(
    measure: Callable[..., dict[str, float]],
    usual: Sequence[tuple[Any, ...]],
    options: Options,
    element: Type = Type.bfloat16,
) -> Iterator[Case]:
    """`usual` has a shape, a token count and perhaps a variant for each case. The options replace the first two."""

    def checked(element: Type, *case: Any) -> dict[str, float]:
        if element not in (Type.float16, Type.bfloat16, Type.float32):
            raise spmul.DTypeError(f"--dtype is {element}; this suite takes float16, bfloat16 or float32")
        return measure(options, element, *case)

    chosen = (
        itertools.product(options.types or [element], options.layers or [shape], options.tokens or [tokens], [(*rest,)])
        for shape, tokens, *rest in usual
    )
    for element, shape, tokens, rest in dict.fromkeys(itertools.chain(*chosen)):
        label = " ".join((f"{element} {shape[0]}x{shape[1]} n={tokens}", *rest))
        yield Case(label, partial(checked, element, shape, tokens, *rest))


encoder = partial(
    _cases,
    _layer,
    [
        ((rows * width, cols * width), tokens, ending)
        for width, tokens in _ENCODERS.items()
        for rows, cols, ending in [(3, 1, "bias"), (4, 1, "gelu"), (1, 4, "residual")]
    ],
)
gated = partial(_cases, _gated, [((14336, 4096), tokens) for tokens in (1, 16, 256, 4096)])
unaligned = partial(_cases, _layer, [((4096, cols), tokens) for cols in (4100, 4097) for tokens in (16, 2048)])
fp32 = partial(_cases, _layer, [((4096, 4096), tokens) for tokens in (1, 16, 512, 4096)], element=Type.float32)
training = partial(_cases, _training, [((14336, 4096), 4096), ((4096, 1024), 16384)])
model = partial(
    _cases,
    _model,
    [(*case, mode) for mode in ("eager", "compiled") for case in [((3072, 768), 128), ((4096, 1024), 32768)]],
)
