"""int8 and fp8 layers, and the kernel that converts their inputs."""

import pytest
import torch
from torch import nn

import spmul
from spmul.torch import SparseLinear
from spmul.torch._ops import quantize_rows
from torch_support import FLOAT_TYPES, QUANTIZED_TYPES, assert_same, held_bytes, whole_numbers

each_type = pytest.mark.parametrize("narrow", QUANTIZED_TYPES)


def uneven_rows(*shape):
    """Their sizes differ so much that one scale could not serve them all."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * (2 * torch.randn(*shape[:-1], 1, generator=generator)).exp()


def by_formula(x, narrow):
    """The rounded values in fp32, and the scales."""
    x = x.cpu().float()
    scale = x.abs().amax(-1, keepdim=True) / (127 if narrow == torch.int8 else torch.finfo(narrow).max)
    scaled = x * (1 / scale)
    return (scaled.round() if narrow == torch.int8 else scaled).to(narrow).float(), scale


@each_type
@pytest.mark.parametrize("wide", FLOAT_TYPES)
def test_rows_are_converted_by_the_formula(device, wide, narrow):
    x = uneven_rows(2, 150, 72).to(device, wide)
    long_rows = uneven_rows(2, 9000).to(device, wide)
    for view in (x, x[0, 0], x[..., :1], x[..., :67], x[..., 1:], x[..., ::2], x[:, :9], x.mT, long_rows):
        values, scale = quantize_rows(view, narrow)
        assert_same((values.cpu().float(), scale.cpu()), by_formula(view, narrow))


@each_type
def test_rows_of_extreme_values(device, narrow):
    x = torch.tensor([[0, -0.0], [1e-44, 0], [3e38, -3e38], [1, torch.inf], [torch.nan, 1]], device=device)
    values, scale = quantize_rows(x, narrow)
    restored = values.float() * scale
    assert scale[0] == 1
    torch.testing.assert_close(restored[:3], x[:3], rtol=1e-6, atol=1e-38)
    assert restored[3:].isnan().all()


@each_type
@pytest.mark.parametrize("wide", FLOAT_TYPES)
def test_a_layer_multiplies_the_rounded_operands(device, wide, narrow):
    dense = nn.Linear(136, 70, device=device, dtype=wide)
    dense.weight.data = spmul.prune(uneven_rows(70, 136) / 1000).to(device, wide)
    layer, x = SparseLinear.from_dense(dense, quantize=narrow), uneven_rows(3, 7, 136).to(device, wide)
    rounded_x, rounded_w = (torch.mul(*by_formula(each.detach(), narrow)).double() for each in (x, dense.weight))
    expected = rounded_x @ rounded_w.T + dense.bias.cpu()
    sums = 2**-11 if device == "cuda" and narrow != torch.int8 else 2**-20  # fp8 tensor cores keep fewer bits.
    bound = sums * rounded_x.abs() @ rounded_w.abs().T + torch.finfo(wide).eps * expected.abs() + 1e-7
    y = layer(x)
    assert y.dtype == wide
    assert ((y.cpu() - expected).abs() <= bound).all()
    assert layer.weight_scale.shape == (70, 1)


@each_type
def test_a_layer_takes_five_sixteenths_of_the_16_bit_size(narrow):
    layer = SparseLinear(256, 128, bias=False, dtype=torch.bfloat16, quantize=narrow)
    assert held_bytes(layer) - layer.weight_scale.nbytes == 2 * 256 * 128 * 5 // 16


@each_type
def test_gradients_pass_through_the_rounding(device, narrow):
    layer = SparseLinear(16, 8, device=device, quantize=narrow)
    x = whole_numbers(3, 16, device=device).requires_grad_()
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.to_dense().sum(0).expand(3, 16))


def test_rounding_does_not_hide_an_unpruned_weight():
    dense = nn.Linear(4, 1)
    dense.weight.data = torch.tensor([[1, 1, 1e-9, 0]])
    with pytest.raises(spmul.PatternError):
        SparseLinear.from_dense(dense, quantize=torch.int8)


def test_from_packed_takes_scales_as_checkpoints_hold_them():
    values = spmul.prune(whole_numbers(3, 8, dtype=torch.int8))
    weight = spmul.compress(values)
    for scale in (torch.tensor(0.5), torch.tensor([1.0, 2, 4]), torch.tensor([[1.0], [2], [4]]).bfloat16()):
        layer = SparseLinear.from_packed(weight, weight_scale=scale, dtype=torch.float32)
        assert_same(layer.to_dense(), values * scale.float().reshape(-1, 1))
    with pytest.raises(spmul.ArgumentError, match="needs a weight_scale"):
        SparseLinear.from_packed(weight)
    with pytest.raises(spmul.ArgumentError, match=r"weight_scale has shape \(3, 2\)"):
        SparseLinear.from_packed(weight, weight_scale=torch.ones(3, 2))
