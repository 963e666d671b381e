"""Mixtures of experts through vLLM's own loaders and layers, on two ranks."""

import pytest
import torch
import vllm_ranks

import tiny_models as tiny
from packed_models import rewrite
from spmul.torch import sparsify

# A rank's 100 features end inside a byte of the bitmask, and inside a group that shares a scale.
SIZES = {"hidden_size": 128, "intermediate_size": 200, "head_dim": 32, "initializer_range": 0.08}
SIZES |= {"moe_intermediate_size": 200, "num_hidden_layers": 1}
CHANGES = {"deepseek_v3": {"first_k_dense_replace": 0, "head_dim": 8, "topk_method": "noaux_tc"}}
CHANGES["gpt_oss"] = {
    "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
    | {"beta_fast": 32.0, "beta_slow": 1.0}
}


def saved(folder, family, **options):
    model = tiny.make(family, **SIZES | CHANGES.get(family, {})).bfloat16()
    sparsify(model.model, prune="strip", **options)
    model.save_pretrained(folder)
    return model


def routing():
    draw = torch.Generator().manual_seed(0)
    weights, choices = torch.rand(24, 4, generator=draw, dtype=torch.float32).topk(2)
    return torch.randn(24, 128, generator=draw, dtype=torch.bfloat16), choices, weights


def routed(model):
    """This rank's term of the experts' output."""
    (layer,) = (each for each in model.modules() if type(each).__name__.endswith("RoutedExperts"))
    assert type(layer.quant_method).__name__ == "SparseExpertsMethod"
    x, choices, weights = routing()
    return layer.forward_modular(x, weights, choices.int()).float()


def served(folder, **options):
    return routed(vllm_ranks.load(folder, **options))


def assert_sum_is_right(terms, model, tolerance=0.02):
    (experts,) = (each for name, each in model.named_modules() if name.endswith(".experts"))
    want = experts(*routing()).float()
    assert (sum(terms) - want).norm() < tolerance * want.norm()


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3", "granite_moe", "gpt_oss"])
def test_families(ranks, tmp_path, family, by_expert):
    model = saved(tmp_path, family, skip=["self_attn"] if by_expert else [])
    assert_sum_is_right(ranks(served, tmp_path, enable_expert_parallel=by_expert), model)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"bits": 4, "group_size": 32}, 0.02),
        ({"quantize": "int8"}, 0.03),
        ({"quantize": "float8_e4m3fn"}, 0.08),
        ({"skip": "down_proj"}, 0.02),
        ({"skip": "gate_up_proj"}, 0.02),
    ],
    ids=str,
)
def test_forms(ranks, tmp_path, options, tolerance):
    model = saved(tmp_path, "qwen3_moe", **options)
    assert_sum_is_right(ranks(served, tmp_path), model, tolerance)


def test_dummy_weights_need_no_file(ranks, tmp_path):
    saved(tmp_path, "qwen3_moe", bits=4)
    (tmp_path / "model.safetensors").unlink()
    assert all(term.isfinite().all() and term.any() for term in ranks(served, tmp_path, load_format="dummy"))


def reloaded(first, second):
    return routed(vllm_ranks.reload(first, second))


def test_reloading_writes_where_cuda_graphs_read(ranks, tmp_path):
    model = saved(tmp_path / "first", "qwen3_moe", quantize="int8")
    model.model.layers[0].mlp.experts.down_proj.weight_scale.neg_()
    model.save_pretrained(tmp_path / "second")
    assert_sum_is_right(ranks(reloaded, tmp_path / "first", tmp_path / "second"), model, 0.03)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_missing_expert_is_refused(ranks, tmp_path, family):
    saved(tmp_path, family)
    rewrite(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "experts.2.w3.bit" in name])
    with pytest.raises(RuntimeError, match=r"lack the tensor '.*experts.2.w3.bitmask'"):
        ranks(served, tmp_path)
