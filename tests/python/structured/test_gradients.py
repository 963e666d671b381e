"""2:4 products under PyTorch's derivatives, transforms and tracers."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import spmul
from derivatives import DERIVATIVES, TRACES, assert_agree, backward, compiled, dual_numbers, fx_graph, jit_trace, vmap
from spmul.torch import _ops, _packing, _training

RELU = spmul.Activation("relu", threshold=0.1, upper_bound=1.5, scale=2)


def relu(z):
    return 2 * torch.where(z <= 0.1, 0, z.clamp(max=1.5))


def linear_with_every_option(draw):
    w = spmul.compress(d := spmul.prune(draw(3, 8)))
    return (
        lambda x, b, f, t: spmul.linear(x, w, b, activation="gelu", weight_scale=f, input_scale=t),
        lambda x, b, f, t: functional.gelu(x @ d.T * f.T * t[..., None] + b),
        [draw(2, 3, 8), draw(3), draw(3, 1), draw(2, 3)],
    )


def gated_with_a_residual(draw):
    w = spmul.compress(d := spmul.prune(draw(6, 8)))
    return (
        lambda x, b, f, r: spmul.linear(x, w, b, activation="silu", weight_scale=f, gated=True, residual=r),
        lambda x, b, f, r: functional.silu((z := x @ d.T * f + b)[..., :3]) * z[..., 3:] + r,
        [draw(2, 8), draw(6), draw(6), draw(2, 3)],
    )


def a_bare_gate_and_its_input_as_the_residual(draw):
    w = spmul.compress(d := spmul.prune(draw(8, 4)))
    return (
        lambda x: spmul.linear(x, w, gated=True, residual=x),
        lambda x: (x @ d[:4].T) * (x @ d[4:].T) + x,
        [draw(2, 4)],
    )


def matmul_with_every_option(draw):
    w = spmul.compress(d := spmul.prune(draw(3, 8)))
    return (
        lambda b, alpha, beta, c: spmul.matmul(w, b, alpha=alpha, beta=beta, c=c, bias=0.5, activation=RELU),
        lambda b, alpha, beta, c: relu(alpha[:, None] * (d @ b) + beta * c + 0.5),
        [draw(8, 3), draw(3), draw(), draw(3)],
    )


def the_operator_on_either_side(draw):
    w = spmul.compress(d := spmul.prune(draw(8, 8)))
    return lambda x: (w @ x) @ w.T + x, lambda x: d @ (d @ x) + x, [draw(8)]


def a_batch_of_weights_and_a_vector(draw):
    w = spmul.compress(d := spmul.prune(draw(3, 3, 8), pattern="1:2"), pattern="1:2")
    return (
        lambda x, f: spmul.linear(x, w, activation="silu", weight_scale=f, input_scale=3),
        lambda x, f: functional.silu(d @ x * f * 3),
        [draw(8), draw(3, 3)],
    )


def a_batch_on_the_right(draw):
    w = spmul.compress(d := spmul.prune(draw(2, 1, 3, 8)))
    return (
        lambda b, c: spmul.matmul(w, b, alpha=-2, beta=0.5, c=c, activation="gelu_tanh"),
        lambda b, c: functional.gelu(-2 * d @ b + 0.5 * c, approximate="tanh"),
        [draw(3, 8, 2), draw(3, 1)],
    )


def a_frozen_layer(draw):
    packed = _packing.pack(d := spmul.prune(draw(3, 8)))
    return (
        lambda x, b: _ops.linear(x, packed, 3, 8, torch.float32, b),
        lambda x, b: x @ d.T + b,
        [draw(2, 8), draw(3)],
    )


def a_trainable_layer(draw):
    mask = spmul.prune(draw(3, 8), method="tile") != 0
    return (
        lambda x, d, b: _training.masked_linear(x, d, b, mask, d.dtype, transposes=True),
        lambda x, d, b: x @ (d * mask).T + b,
        [draw(2, 8), draw(3, 8), draw(3)],
    )


MAIN = [
    linear_with_every_option,
    gated_with_a_residual,
    matmul_with_every_option,
    the_operator_on_either_side,
    a_trainable_layer,
]
MORE = [
    a_batch_of_weights_and_a_vector,
    a_batch_on_the_right,
    a_frozen_layer,
    a_bare_gate_and_its_input_as_the_residual,
]


@pytest.mark.parametrize("use", DERIVATIVES)
@pytest.mark.parametrize("case", MAIN + MORE)
def test_derivatives_are_the_dense_formulas(draw, case, use):
    assert_agree(use, *case(draw))


@pytest.mark.parametrize("use", TRACES)
@pytest.mark.parametrize("case", MAIN)
def test_traces_and_nested_transforms_are_the_dense_formulas(draw, case, use):
    assert_agree(use, *case(draw))


@pytest.mark.parametrize("use", [backward, dual_numbers, vmap, fx_graph])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_weight_acts_as_its_dense_form(draw, bits, use):
    w = spmul.quantize(spmul.prune(draw(4, 64).half()), bits=bits, group_size=32)
    dense, operands = w.to_dense().float(), (draw(2, 64),)
    found = use(lambda x: spmul.linear(x.half(), w, out_dtype="fp32"), operands)
    torch.testing.assert_close(found, use(lambda x: x.half().float() @ dense.T, operands), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("use", DERIVATIVES)
def test_the_scales_of_an_int8_product_have_derivatives(draw, use):
    d, x = spmul.prune((9 * draw(3, 8)).to(torch.int8)), (9 * draw(2, 8)).to(torch.int8)
    w, sums = spmul.compress(d), x.float() @ d.float().T
    assert_agree(
        use,
        lambda f, t: spmul.linear(x, w, weight_scale=f, input_scale=t, out_dtype=torch.float32),
        lambda f, t: sums * f * t,
        [draw(3) / 4, draw(2, 1) / 4],
    )


@pytest.mark.parametrize("use", [backward, dual_numbers])
def test_an_8_bit_layer_has_derivatives_for_its_input_and_scale(draw, device, use):
    d = spmul.prune((9 * draw(3, 8)).to(torch.int8))
    packed, x = (
        _packing.pack(d),
        torch.tensor([[127.0, -3, 5, 0, 9, 1, 2, 40]], device=device) / 128,
    )  # It rounds exactly.
    ours = use(lambda x, f: _ops.linear(x, packed, 3, 8, torch.int8, None, f), (x, scale := draw(3, 1) / 9))
    torch.testing.assert_close(ours, use(lambda x, f: x @ (d * f).T, (x, scale)), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("use", [backward, fx_graph, jit_trace, compiled])
def test_a_weight_that_numpy_holds_multiplies_tensors(use):
    d = spmul.prune(torch.randn(4, 8))
    w = spmul.compress(d.numpy())
    assert_agree(use, lambda x: x @ w.T, lambda x: x @ d.T, [torch.randn(2, 8)])


def test_wanting_a_gradient_changes_no_bit(draw):
    w, x, bias = spmul.compress(spmul.prune(draw(16, 32).bfloat16())), draw(5, 32).bfloat16(), draw(16)
    plain = spmul.linear(x, w, bias, activation="gelu", weight_scale=0.3)
    assert torch.equal(spmul.linear(x.requires_grad_(), w, bias, activation="gelu", weight_scale=0.3), plain)


def test_one_compiled_graph_serves_other_weights_and_token_counts(draw):
    torch.compiler.reset()
    graphs = []
    run = torch.compile(
        lambda x, w, out: spmul.linear(x, w, 0.5, activation="relu", out=out),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for tokens in (3, 5):
        x, d, out = draw(tokens, 8), spmul.prune(draw(4, 8)), draw(tokens, 4)
        assert run(x, spmul.compress(d), out) is out
        torch.testing.assert_close(out, (x @ d.T + 0.5).relu())
    assert len(graphs) == 1


def test_compiled_code_may_enter_a_dual_level(draw):
    ours, dense, operands = the_operator_on_either_side(draw)

    def tangent(x):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(ours(torch.autograd.forward_ad.make_dual(x, x))).tangent

    torch.testing.assert_close(torch.compile(tangent, fullgraph=True, backend="eager")(*operands), dense(*operands))


def test_an_exported_product_is_saved_and_runs(draw):
    ours, dense, operands = linear_with_every_option(draw)
    module = type("Product", (torch.nn.Module,), {"forward": lambda self, x, b, f, t: ours(x, b, f, t)})()
    torch.export.save(torch.export.export(module, tuple(operands)), file := io.BytesIO())
    operands[0] = draw(2, 3, 8)
    torch.testing.assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(*operands), dense(*operands))


def test_a_trace_holds_the_dense_form_of_a_weight(draw):
    w, x = spmul.compress(d := spmul.prune(draw(4, 8))), draw(4, 8)
    graph = make_fx(lambda x: w.to_dense().add_(x))(x)
    assert torch.equal(graph(x), d + x)
    assert torch.equal(graph(-x), d - x)


@pytest.mark.parametrize("call", [spmul.prune, spmul.is_pruned, spmul.compress, spmul.as_sparse])
@pytest.mark.parametrize("trace", [fx_graph, jit_trace])
def test_a_trace_refuses_a_call_that_it_would_leave_out(call, trace):
    with pytest.raises(spmul.GradientError, match="before the trace"):
        trace(lambda x: (call(x), x)[1], (torch.eye(4),))


def test_a_gradient_is_never_dropped_in_silence(draw):
    w, x = spmul.compress(spmul.prune(draw(6, 8))), draw(2, 8).requires_grad_()
    with pytest.raises(spmul.GradientError, match="out"):
        spmul.linear(x, w, out=draw(2, 6))
    with torch.no_grad():
        assert not spmul.linear(x, w, out=draw(2, 6)).requires_grad
    with pytest.raises(spmul.GradientError, match="int32"):
        spmul.linear(x.to(torch.int8), spmul.compress(w.to_dense().to(torch.int8)), draw(6).requires_grad_())


def test_out_receives_the_tangent(draw):
    w = spmul.compress(d := spmul.prune(draw(6, 8)))
    assert_agree(dual_numbers, lambda x: spmul.linear(x, w, out=draw(2, 6)), lambda x: x @ d.T, [draw(2, 8)])


def test_explain_and_tune_need_no_gradient(draw):
    w, x, bias = spmul.compress(spmul.prune(draw(6, 8))), draw(2, 8).requires_grad_(), draw(6).requires_grad_()
    assert spmul.explain(x, w, bias) == spmul.explain(x.detach(), w, bias.detach())
    assert isinstance(spmul.tune(x, w, bias), spmul.Plan)


def test_writing_to_a_saved_tensor_is_noticed(draw):
    w, x, saved = spmul.compress(spmul.prune(draw(6, 8))), draw(2, 8), draw(2, 6)
    loss = (draw(2, 6).requires_grad_() * saved).sum()
    spmul.linear(x, w, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
