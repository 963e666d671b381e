"""linear and matmul inside PyTorch's autograd."""

import pytest
import torch

import spmul


@pytest.fixture
def draw(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device, requires_grad=True)


def assert_same_gradients(ours, dense, operands):
    torch.testing.assert_close(ours, dense, rtol=1e-4, atol=1e-4)
    direction = torch.randn_like(dense)
    gradients = [torch.autograd.grad(result, operands, direction) for result in (ours, dense)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale_shape", [(6,), (6, 1), (1, 6)])
def test_linear(draw, scale_shape):
    w, x, bias, by_feature, by_token = spmul.prune(draw(6, 8)), draw(2, 6, 8), draw(6), draw(*scale_shape), draw(2, 6)
    ours = spmul.linear(x, spmul.compress(w), bias, activation="gelu", weight_scale=by_feature, input_scale=by_token)
    dense = torch.nn.functional.gelu(x @ w.T * by_feature.flatten() * by_token[..., None] + bias)
    assert_same_gradients(ours, dense, [x, bias, by_feature, by_token])


def test_matmul_on_either_side(draw):
    w, b, c, alpha = spmul.prune(draw(6, 8)), draw(8, 6), draw(6, 6), draw(6)
    packed = spmul.compress(w)
    ours = spmul.matmul(packed, b, alpha=alpha, beta=2, c=c, activation="relu")
    assert_same_gradients(ours, (alpha[:, None] * (w @ b) + 2 * c).relu(), [b, c, alpha])
    assert_same_gradients(b.T @ packed.T, b.T @ w.T, [b])


def test_a_gradient_is_never_dropped_in_silence(draw):
    w, x = spmul.compress(spmul.prune(draw(6, 8))), draw(2, 8)
    with pytest.raises(spmul.GradientError, match="out"):
        spmul.linear(x, w, out=draw(2, 6).detach())
    with torch.no_grad():
        assert not spmul.linear(x, w, out=draw(2, 6).detach()).requires_grad


def test_explain_and_tune_need_no_gradient(draw):
    w, x, bias = spmul.compress(spmul.prune(draw(6, 8))), draw(2, 8), draw(6)
    assert spmul.explain(x, w, bias) == spmul.explain(x.detach(), w, bias.detach())
    assert isinstance(spmul.tune(x, w, bias), spmul.Plan)


def test_writing_to_a_saved_tensor_is_noticed(draw):
    w, x, saved = spmul.compress(spmul.prune(draw(6, 8))), draw(2, 8).detach(), draw(2, 6).detach()
    loss = (draw(2, 6) * saved).sum()
    spmul.linear(x, w, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
