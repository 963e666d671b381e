"""PEFT's adapters on sparse layers."""

import copy

import peft
import pytest
import torch
import transformers

import spmul
from spmul.torch import SparseLinear, sparsify
from torch_support import assert_same

KINDS = {"16-bit": {}, "int8": {"quantize": torch.int8}, "fp8": {"quantize": torch.float8_e4m3fn}}
KINDS |= {"4-bit": {"bits": 4, "group_size": 32}, "trainable": {"trainable": True}}
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 1}
TOKENS = torch.arange(2, 16).reshape(2, 7)
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config")


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=48, **SIZES)).eval()


def gpt2():
    """Its Conv1D layers hold their weights as [in, out], and one of them is square."""
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, **SIZES)).eval()


def sparse(model, **kind):
    sparsify(model, "strip", skip=["lm_head"], **kind)
    return model


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config).eval()


def logits(model):
    return model(TOKENS.to(model.device)).logits


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_lora_trains_saves_and_loads(device, kind, tmp_path):
    base = sparse(llama().to(device, torch.bfloat16), **kind)
    model, tokens, losses = with_lora(copy.deepcopy(base)), TOKENS.to(device), []
    assert len(model.targeted_module_names) == 7
    assert all(("lora_" in name) == each.requires_grad for name, each in model.named_parameters())
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(4):
        optimiser.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] - 0.05
    model.save_pretrained(tmp_path)
    assert_same(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)), logits(model))
    assert_same(logits(model.unload()), logits(base))


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_outputs_and_gradients_are_those_over_the_dense_layers(make, trainable, use_dora):
    base, dense, results = sparse(make(), trainable=trainable), make(), []
    for name, layer in base.named_modules():
        if isinstance(layer, SparseLinear):
            dense.get_submodule(name).weight.data.copy_(layer.weight)
    options = {"use_dora": use_dora, "init_lora_weights": False}
    sparsified_later = sparse(with_lora(copy.deepcopy(dense), **options), trainable=trainable)
    for model in (with_lora(dense, **options), with_lora(base, **options), sparsified_later):
        y = logits(model)
        results.append((y, torch.autograd.grad(y.square().sum(), [p for p in model.parameters() if p.requires_grad])))
    torch.testing.assert_close(results[1:], [results[0]] * 2, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_dense_update_is_not_merged(make, kind):
    options = {"init_lora_weights": False}
    for model in (with_lora(sparse(make(), **kind), **options), sparse(with_lora(make(), **options), **kind)):
        before = logits(model)
        for safe_merge in (False, True):
            with pytest.raises(spmul.PatternError, match="adapter's update is dense"):
                model.requires_grad_(safe_merge).merge_and_unload(safe_merge=safe_merge)
        assert_same(logits(model), before)


@pytest.mark.parametrize("trainable", [False, True])
def test_an_update_that_keeps_the_zeros_is_merged(trainable):
    config = peft.IA3Config(target_modules=["c_proj", "c_fc"], feedforward_modules=["c_fc"], init_ia3_weights=False)
    model = peft.get_peft_model(sparse(gpt2(), trainable=trainable), config).eval()
    before, merged = logits(model), model.merge_and_unload()
    torch.testing.assert_close(logits(merged), before)
    assert merged.transformer.h[0].mlp.c_fc.weight.shape == (32, 128)


@pytest.mark.parametrize("trainable", [False, True])
def test_an_initialisation_that_rewrites_the_base_weight_is_refused(trainable):
    with pytest.raises(spmul.PatternError, match="adapter's update is dense"):
        with_lora(sparse(llama(), trainable=trainable), init_lora_weights="pissa")


def test_a_trainable_weight_under_an_adapter_can_be_trained_too():
    model = with_lora(sparse(llama(), trainable=True))
    layer = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj.base_layer")
    before, layer.weight.requires_grad = layer.to_dense(), True
    logits(model).sum().backward()
    torch.optim.SGD([layer.weight], 1.0).step()
    assert_same(layer.to_dense(), before - layer.weight.grad)
    assert layer.weight.grad.any()


def test_modules_to_save_must_be_able_to_learn():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"])
    with pytest.raises(spmul.ArgumentError, match="modules_to_save names a packed layer"):
        peft.get_peft_model(sparse(llama()), config)
    left = [entry.name for entry in sparsify(peft.get_peft_model(llama(), config), "strip") if not entry.converted]
    assert sum(".mlp." in name for name in left) == 6
