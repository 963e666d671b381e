"""Whole folders through vLLM's own configs, loaders and models, on two ranks."""

import pytest
import torch
import transformers
import vllm_ranks
from safetensors.torch import load_file

import spmul.models
import tiny_models
from packed_models import configure, rewrite
from spmul.torch import SparseLinear, save_model, sparsify

IDS = torch.arange(3, 243, 10)
WIDE = {"hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = WIDE | {"vocab_size": 257, "max_position_embeddings": 64, "initializer_range": 0.08}
DECODER |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GROUPED = DECODER | {"num_key_value_heads": 1}
FAMILIES = {
    "LlamaForCausalLM": GROUPED,
    "Qwen2ForCausalLM": GROUPED | {"tie_word_embeddings": True},  # It has biases.
    "Phi3ForCausalLM": GROUPED,  # Its files have fused layers.
    "BloomForCausalLM": DECODER,  # vLLM reorders the rows of all its tensors.
    "GPT2LMHeadModel": {key: value for key, value in DECODER.items() if key != "intermediate_size"},
    "BertModel": DECODER,
    "Llama4ForCausalLM": GROUPED | {"head_dim": 32, "intermediate_size_mlp": 200, "interleave_moe_layer_step": 9},
}


def make(family="LlamaForCausalLM", skip=("lm_head", "pooler"), **options):
    model_class = getattr(transformers, family)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**FAMILIES[family])).eval().requires_grad_(False).bfloat16()
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.normal_(0, 0.1)
    skip = [name for name in skip if any(name in module for module, _ in model.named_modules())]
    sparsify(model, prune="strip", skip=skip, **options)
    return model


def served(folder, **options):
    """The model's output, and how many of its layers the plug-in runs."""
    model = vllm_ranks.load(folder, **options)
    methods = [type(getattr(module, "quant_method", None)).__name__ for module in model.modules()]
    return vllm_ranks.forward(model, IDS), methods.count("SparseLinearMethod")


def distance(got, want):
    return (got.float() - want.float()).norm() / want.float().norm()


def assert_served(ranks, folder, model, layers, tolerance=0.03):
    (got, count), _ = ranks(served, folder)
    assert count == layers
    assert distance(got, model(IDS[None])[0][0]) < tolerance


@pytest.mark.parametrize("family", ["LlamaForCausalLM", "Qwen2ForCausalLM", "Phi3ForCausalLM", "BertModel"])
def test_families(ranks, tmp_path, family):
    model = make(family)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_served(ranks, tmp_path, model, 8)


def test_gpt2_whose_four_bit_weights_are_square(ranks, tmp_path):
    model = make("GPT2LMHeadModel", bits=4)
    model.save_pretrained(tmp_path)
    assert_served(ranks, tmp_path, model, 8)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({"bits": 4}, 0.03), ({"quantize": "int8"}, 0.05), ({"quantize": "float8_e4m3fn"}, 0.15)]
)
def test_layers_left_dense_and_a_pruned_head(ranks, tmp_path, options, tolerance):
    model = make(skip=["k_proj", "layers.0.mlp.up_proj", "layers.1.mlp"], **options)
    assert isinstance(model.lm_head, SparseLinear)
    model.save_pretrained(tmp_path)
    assert_served(ranks, tmp_path, model, 7, tolerance)


def test_dummy_weights_need_no_file(ranks, tmp_path):
    make(skip=["k_proj"], bits=4).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (logits, count), _ = ranks(served, tmp_path, load_format="dummy")
    assert count == 9 and logits.isfinite().all() and logits.any()


def reloaded(first, second):
    return vllm_ranks.forward(vllm_ranks.reload(first, second), IDS)


def test_reloading_writes_where_cuda_graphs_read(ranks, tmp_path):
    model = make(skip=["k_proj", "lm_head"], quantize="int8")
    model.save_pretrained(tmp_path / "first")
    for name, module in model.named_modules():
        if name.endswith("up_proj"):
            module.weight_scale.neg_()
    model.save_pretrained(tmp_path / "second")
    assert distance(ranks(reloaded, tmp_path / "first", tmp_path / "second")[0], model(IDS[None]).logits[0]) < 0.05


def test_a_missing_part_is_refused(ranks, tmp_path):
    make().save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "1.self_attn.v" in name])
    with pytest.raises(RuntimeError, match=r"lack the tensor 'model.layers.1.self_attn.qkv_proj.bitmask' \(part 2\)"):
        ranks(served, tmp_path)


def test_a_model_whose_values_vllm_reorders_without_their_mask_is_refused(ranks, tmp_path):
    make("Llama4ForCausalLM").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"rearranges .*qkv_proj.weight' but not its bitmask"):
        ranks(served, tmp_path)


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_a_bitmask_checkpoint_is_served_after_the_conversion_that_its_error_names(ranks, tmp_path, key):
    model, published = make(), tmp_path / "published"
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.bfloat16
    model.config.save_pretrained(published)
    save_model(model, published / "model.safetensors")
    assert "model.layers.0.mlp.up_proj.compressed" in load_file(published / "model.safetensors")
    sparsity = {
        "format": "sparse-24-bitmask",
        "sparsity_structure": "2:4",
        "targets": ["Linear"],
        "ignore": ["lm_head"],
    }
    configure(published, **{key: {"quant_method": "compressed-tensors", "sparsity_config": sparsity}})

    with pytest.raises(RuntimeError, match="spmul convert MODEL --out DIR --format packed"):
        ranks(served, published)
    spmul.models.convert(published, tmp_path / "converted", format="packed")
    assert_served(ranks, tmp_path / "converted", model, 8)


def test_asking_for_spmul_with_a_dense_folder_says_what_to_do(ranks, tmp_path):
    tiny_models.make("llama").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="names no 2:4 layers"):
        ranks(served, tmp_path, quantization="spmul")


def cache_key(folder, release):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spmul, "__version__", release)
        config = vllm_ranks.engine_config(folder).model_config
        return config.compute_hash() if hasattr(config, "compute_hash") else repr(config.compile_factors())


def test_the_compile_cache_tells_forms_and_releases_apart(ranks, tmp_path):
    make().save_pretrained(tmp_path)
    keys = [ranks(cache_key, tmp_path, release)[0] for release in ("1.0", "1.0", "1.1")]
    make(bits=4).save_pretrained(tmp_path)
    assert keys[0] == keys[1] and len({*keys, ranks(cache_key, tmp_path, "1.0")[0]}) == 3


def quantization_under(release, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.__version__", release)
        return vllm_ranks.engine_config(folder).quant_config.get_name()


def test_an_old_vllm_refuses_our_folders_and_serves_others(ranks, tmp_path):
    make().save_pretrained(tmp_path / "ours")
    with pytest.raises(RuntimeError, match=r"vLLM 0.25.1 \(it is too old\).*pip install 'vllm>=0.26"):
        ranks(quantization_under, "0.25.1", tmp_path / "ours")
    assert ranks(quantization_under, "0.1.dev1+g123", tmp_path / "ours")[0] == "spmul"

    config = transformers.LlamaConfig(**GROUPED, architectures=["LlamaForCausalLM"])
    config.quantization_config = {"quant_method": "compressed-tensors", "format": "dense", "sparsity_config": {}}
    config.save_pretrained(tmp_path / "other")
    assert ranks(quantization_under, "0.25.1", tmp_path / "other")[0] == "compressed-tensors"
