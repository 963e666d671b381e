"""A layer's activation, gate and residual, when they are asked for and when the compiler finds them."""

import copy
import math
from traceback import extract_stack

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch.nn import functional

import spmul
from fusing import FACTOR, GATED, PLAIN, RESIDUAL, compiled, steps_of
from spmul._core import operators
from spmul.torch import SparseLinear, _ops, sparsify
from spmul.torch._fusion import tokens
from torch_support import assert_same

KINDS = {"frozen": {}, "trainable": {"trainable": True}, "int8": {"quantize": torch.int8}, "4-bit": {"bits": 4}}


def layer_of(inputs=16, outputs=12, **options):
    layer = SparseLinear(inputs, outputs, **options)
    layer.bias.requires_grad_(False)
    return layer


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with config.patch(post_grad_custom_pre_pass=None):
        yield


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("activation", ["gelu", spmul.Activation("relu", upper_bound=0.25)], ids=["gelu", "clipped"])
def test_a_layer_applies_its_options_with_and_without_gradients(device, kind, activation):
    layer = layer_of(device=device, **kind)
    x, r = (torch.randn(2, 3, width, device=device, requires_grad=True) for width in (16, 6))
    gate, up = layer(x).chunk(2, -1)
    want = (functional.gelu(gate) if activation == "gelu" else gate.clamp(0, 0.25)) * up + r
    got = layer(x, activation=activation, gated=True, residual=r)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), (x, r))) for y in (got, want)))
    assert layer(x.detach(), gated=True, residual=r).requires_grad
    with torch.no_grad():
        torch.testing.assert_close(layer(x, activation=activation, gated=True, residual=r), want)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_layer_refuses_options_that_do_not_fit(is_tracked):
    layer, x = layer_of(outputs=5), torch.randn(3, 16, requires_grad=is_tracked)
    for options, message in [
        ({"gated": True}, "even number"),
        ({"residual": torch.ones(2, 3, 5)}, r"residual is \[2, 3, 5\]"),
        ({"residual": torch.ones(5) * 1j}, "expected a real type"),
        ({"residual": 1.0}, "residual is a float"),
        ({"activation": "mish"}, "activation"),
    ]:
        with pytest.raises(spmul.Error, match=message):
            layer(x, **options)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_a_residual_may_be_fp8(is_tracked):
    layer, x, r = layer_of(), torch.randn(3, 16, requires_grad=is_tracked), torch.randn(12).to(torch.float8_e4m3fn)
    torch.testing.assert_close(layer(x, residual=r), layer(x) + r.float())


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("tokens", [(0,), (2, 0), (0, 2)], ids=str)
def test_no_tokens_give_an_empty_result(device, kind, tokens):
    assert layer_of(device=device, **kind)(torch.empty(*tokens, 16, device=device)).shape == (*tokens, 12)


def test_an_adapter_cannot_add_its_update_after_the_activation():
    peft = pytest.importorskip("peft")
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"]), nn.Sequential(layer_of()))
    with pytest.raises(spmul.ArgumentError, match="adapter"):
        model[0](torch.randn(3, 16), activation="relu")


def fused(function, *operands, tolerance=1e-5, **options):
    got, products = compiled(function, *operands, **options)
    torch.testing.assert_close(got, function(*operands), rtol=tolerance, atol=tolerance)
    return steps_of(products)


def spelt_out_gelu(z):
    return 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))


def gate_of(z, activation=functional.silu, first=0):
    return activation(z.chunk(2, -1)[first]) * z.chunk(2, -1)[1 - first]


def chunked_gate(z):
    gate, up = z.chunk(2, -1)
    return up * functional.gelu(gate)


ENDINGS = [
    (lambda z, r: functional.gelu(z), ("gelu", False, False)),
    (lambda z, r: spelt_out_gelu(z), ("gelu_tanh", False, False)),
    (lambda z, r: z * z.sigmoid(), ("silu", False, False)),
    (lambda z, r: r + z.relu_(), ("relu", False, True)),
    (lambda z, r: functional.dropout(z, 0.5, training=False) + r, RESIDUAL),
    (lambda z, r: chunked_gate(z), ("gelu", True, False)),
    (lambda z, r: gate_of(z), GATED),
    (lambda z, r: functional.silu(z[..., :6]) * z[..., 6:], GATED),
    (lambda z, r: gate_of(z, lambda gate: gate), (None, True, False)),
    (lambda z, r: gate_of(z, first=1), PLAIN),
    (lambda z, r: functional.silu(z[..., ::2]) * z[..., 1::2], PLAIN),
    (lambda z, r: gate_of(z.mT).mT, PLAIN),
    (lambda z, r: z * (1.702 * z).sigmoid(), PLAIN),
    (lambda z, r: functional.gelu(z.clamp(max=1e30)), PLAIN),
    (lambda z, r: functional.gelu(z.half().float()), PLAIN),
    (lambda z, r: (p := z.relu() + 1e-20).log() - p.sum(), ("relu", False, False)),
    (lambda z, r: (functional.gelu(z), z), PLAIN),
    (lambda z, r: functional.gelu(z) * r, PLAIN),
    (lambda z, r: z + z, PLAIN),
    (lambda z, r: z.add(r, alpha=2), PLAIN),
    (lambda z, r: z + r.double(), PLAIN),
    (lambda z, r: z + r.expand(2, -1, -1), PLAIN),
    (lambda z, r: z + r.cos(), PLAIN),
    (lambda z, r: (z + r, z.sum()), PLAIN),
]


def test_the_compiler_fuses_what_the_kernel_computes_and_nothing_else():
    layer = layer_of()
    found = fused(lambda x, r: [end(layer(x), r) for end, _ in ENDINGS], torch.randn(4, 16), torch.randn(4, 12))
    assert found == [wanted for _, wanted in ENDINGS]


@pytest.mark.parametrize("kind", [{"quantize": torch.float8_e4m3fn}, {"bits": 4}], ids=["fp8", "4-bit"])
def test_a_layers_own_options_are_fused_for_any_token_count(kind):
    layer, x, r = (
        layer_of(dtype=torch.bfloat16, **kind),
        torch.randn(2, 3, 16).bfloat16(),
        torch.randn(2, 3, 6).bfloat16(),
    )
    found = fused(lambda x, r: layer(x, activation="silu", gated=True, residual=r), x, r, dynamic=True, tolerance=0)
    assert found == [("silu", True, True)]


@pytest.mark.parametrize("kind", [{}, {"bits": 4}], ids=["plain", "4-bit"])
def test_a_gate_with_a_layer_of_its_own_is_fused(device, kind):
    gate, up, single, narrow = (
        layer_of(outputs=outputs, device=device, dtype=torch.float16, **options)
        for outputs, options in [(12, kind), (12, kind), (1, kind), (12, {"quantize": torch.int8})]
    )
    cases = [
        (lambda x: functional.silu(gate(x)) * up(x), [("silu", False, False), FACTOR]),
        (lambda x: up(x) * functional.gelu(gate(x)), [PLAIN, ("gelu", False, "factor")]),
        (lambda x: gate(x) * up(x) + x[:, :12].contiguous(), [PLAIN, FACTOR]),
        (lambda x: (gate(x) * up(x)).relu(), [PLAIN, FACTOR]),
        (lambda x: (z := gate(x)) * z, [PLAIN]),
        (lambda x: single(x) * up(x), [PLAIN, PLAIN]),
        (lambda x: (gate(x) * (z := up(x)), z), [PLAIN, PLAIN]),
        (lambda x: functional.silu(narrow(x)) * narrow(x), [PLAIN, PLAIN]),
    ]
    x = torch.randn(4, 16, device=device).half()
    found = fused(lambda x: [run(x) for run, _ in cases], x, tolerance=3e-3)
    assert found == [step for _, steps in cases for step in steps]


def test_hooks_dropout_and_the_backward_pass_keep_what_they_read():
    model, x, seen = nn.Sequential(layer_of(), nn.Dropout(1.0), nn.GELU()).eval(), torch.randn(4, 16), []
    assert fused(model, x) == [("gelu", False, False)]
    assert fused(model, x.clone().requires_grad_())[0] == PLAIN
    assert fused(model.train(), x) in ([PLAIN], [])
    model[0].register_forward_hook(lambda _layer, _inputs, z: seen.append(z))
    torch.compiler.reset()
    assert fused(model.eval(), x) == [PLAIN]
    assert_same(*seen)


SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("Bert", [PLAIN] * 3 + [RESIDUAL, ("gelu", False, False), RESIDUAL]),
        ("Phi3", [PLAIN, RESIDUAL, GATED, RESIDUAL]),
        ("Llama", [PLAIN] * 3 + [RESIDUAL, ("silu", False, False), FACTOR, RESIDUAL]),
    ],
)
def test_the_blocks_of_transformers_are_fused(family, wanted):
    transformers = pytest.importorskip("transformers")
    settings = getattr(transformers, f"{family}Config")(**SIZES, vocab_size=8, pad_token_id=0, use_cache=False)
    model = transformers.AutoModel.from_config(settings).eval().requires_grad_(False)
    sparsify(model, prune="strip")
    assert fused(lambda ids: model(ids)[0], torch.arange(6)[None]) == wanted


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_an_input_is_quantized_where_it_is_computed_and_once_for_all_its_readers(monkeypatch, dtype):
    monkeypatch.setattr(tokens, "can_convert", lambda device, dtype: True)
    layer, x, shared = layer_of(quantize=dtype), torch.randn(4, 16), torch.randn(4, 16)
    x[1], x[2] = 0, x[2] * 1e-30

    def run(x, shared):
        return layer(x), layer((x * 2).view(2, 2, 16)), layer(shared), layer(shared, activation="relu")

    got, (given, computed, first, second) = compiled(run, x, shared)
    assert_same(got, run(x, shared))
    assert given.input_scale is None and computed.input_scale is not None
    assert first.input_scale is second.input_scale is not None


def test_a_pass_of_the_users_keeps_its_place():
    graphs = []
    config.post_grad_custom_pre_pass = graphs.append
    assert fused(nn.Sequential(layer_of(), nn.ReLU()), torch.randn(4, 16)) == []
    assert len(graphs) == 1


def callers_of_kernels(monkeypatch, run):
    """The Python functions that were at work when a product reached the extension."""
    names, make, outer = set(), _ops._native.Weight, len(extract_stack())  # The test runner has a `run` of its own.

    def noting(*arguments):
        names.update(frame.name for frame in extract_stack()[outer:])
        return make(*arguments)

    monkeypatch.setattr(_ops._native, "Weight", noting)
    run()
    return names


def test_a_fused_product_passes_neither_autograd_nor_the_dispatcher(monkeypatch):
    layer, x = layer_of(), torch.randn(4, 16)
    operands = x, layer._packed, 12, 16, torch.float32
    assert {"dispatch", "run"} <= callers_of_kernels(monkeypatch, lambda: torch.ops.spmul.linear.default(*operands))
    assert not {"dispatch", "run"} & callers_of_kernels(monkeypatch, lambda: _ops.fused_linear(*operands))
    with pytest.raises(spmul.GradientError):
        _ops.fused_linear(x.requires_grad_(), *operands[1:])


@pytest.mark.parametrize("case", ["trainable", "linear", "grouped_linear"])
def test_other_compiled_products_pass_no_autograd_either(monkeypatch, case):
    monkeypatch.setattr(operators._AutogradKernel, "has_seen_dual_level", False)
    w, stack = (spmul.compress(spmul.prune(torch.randn(*shape, 12, 16))) for shape in [(), (2,)])
    x, ends = torch.randn(4, 16), torch.tensor([1, 4])
    run = {
        "trainable": layer_of(trainable=True),
        "linear": lambda x: spmul.linear(x, w),
        "grouped_linear": lambda x: spmul.grouped_linear(x, stack, ends),
    }[case]
    fast = torch.compile(run, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_same(fast(x), run(x))
        callers = callers_of_kernels(monkeypatch, lambda: fast(x))
    assert "run" in callers and "dispatch" not in callers


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate_up, self.down = nn.RMSNorm(256), nn.Linear(256, 2 * 200), nn.Linear(200, 256)

    def forward(self, x):
        return x + self.down(gate_of(self.gate_up(self.norm(x))))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [{}, {"quantize": torch.float8_e4m3fn}, {"quantize": torch.int8}, {"bits": 4}])
@torch.no_grad()
def test_inductor_runs_a_fused_block(monkeypatch, kind):
    model = Block().to("cuda", torch.bfloat16)
    sparsify(model, prune="strip", **kind)
    fast = torch.compile(copy.deepcopy(model), fullgraph=True, dynamic=True)
    for count in (3, 300):
        x = torch.randn(count, 256, device="cuda", dtype=torch.bfloat16) / 8
        torch.testing.assert_close(fast(x), model(x), rtol=0.02, atol=0.02)
    callers = callers_of_kernels(monkeypatch, lambda: fast(x))
    assert "_call_fused" in callers and "dispatch" not in callers
