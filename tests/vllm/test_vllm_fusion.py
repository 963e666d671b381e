"""What the compiler's pass makes of vLLM's layers, and the norm that it puts before them."""

import pytest
import torch
from vllm_layers import assert_near, build, source, tokens

from fusing import GATED, PLAIN, RESIDUAL, compiled, steps_of
from spmul.torch import _ops


def fused_block(form, is_split, has_adapter):
    """Which steps the products of two feed-forward blocks take on."""
    from vllm import ir
    from vllm.model_executor.layers.activation import SiluAndMul

    parts = {"gate_proj": (0, source(form, 128, 96)), "up_proj": (1, source(form, 128, 96, 1))}
    gate_up = build("MergedColumnParallelLinear", (128, [96, 96]), parts, "gate_up_proj", disable_tp=not is_split)
    down = build("RowParallelLinear", (96, 128), {"proj": (None, source(form, 96, 128))}, disable_tp=not is_split)
    weight = tokens(128)[0]

    def run(x, residual):
        for _ in range(2):
            z = gate_up(x)
            if has_adapter:
                z[:, :8] += x[:, :8]
            x, residual = ir.ops.fused_add_rms_norm(down(SiluAndMul.forward_native(z)), residual, weight, 1e-5)
        return x, residual

    torch.compiler.reset()
    operands = tokens(128), -tokens(128)
    results, products = compiled(run, *operands)
    for got, want in zip(results, run(*operands), strict=True):
        assert_near(got, want, 0.1 if form == "fp8" else 0.03)
    return steps_of(products)


@pytest.mark.parametrize("form", ["16-bit", "fp8", "4-bit"])
def test_the_gate_and_the_residual_go_into_the_products(ranks, form):
    assert ranks(fused_block, form, False, False)[0] == [GATED, RESIDUAL] * 2


def test_a_sum_over_ranks_comes_before_the_residual(ranks):
    assert ranks(fused_block, "16-bit", True, False) == [[GATED, PLAIN] * 2] * 2


def test_an_adapters_update_comes_before_the_gate(ranks):
    assert ranks(fused_block, "16-bit", False, True)[0] == [PLAIN, RESIDUAL] * 2


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0), reason="needs Hopper or later"
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("width", [200, 4096])
def test_the_norm_is_pytorchs_and_quantizes_as_the_layers_do(dtype, width):
    from spmul._vllm.norm import rms_norm

    x, weight = (torch.randn(*rows, width, device="cuda", dtype=torch.bfloat16) for rows in ([7], []))
    x[0], x[1, 3], x[2, 5] = 0, torch.inf, torch.nan
    want = torch.nn.functional.rms_norm(x.float(), (width,), weight.float(), 1e-5)
    got, scales = rms_norm(x, weight, 1e-5, dtype)
    if dtype.itemsize == 1:
        levels, wanted_scales = _ops.quantize_rows(want, dtype)
        torch.testing.assert_close(scales, wanted_scales, rtol=1e-5, atol=0, equal_nan=True)
        assert scales[1:3].isnan().all() and (got.float() != levels.float())[[0, 3, 4, 5, 6]].float().mean() < 0.002
    else:
        torch.testing.assert_close(got[[0, 3, 4, 5, 6]], want[[0, 3, 4, 5, 6]].to(dtype))
        assert got[1:3].isnan().any(1).all()
