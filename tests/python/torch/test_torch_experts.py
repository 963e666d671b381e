"""`sparsify` on mixtures of experts, against the same models with dense, masked experts."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import spmul
import tiny_models as tiny
from packed_models import FORMS, assert_identical
from spmul.torch import SparseExperts, SparseLinear, StackedLinear, load_model, save_model, sparsify

WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}


def stacks(model):
    return {name: each for name, each in model.named_parameters() if each.ndim == 3}


def masked(family, **changes):
    model = tiny.make(family, **changes)
    for stack in stacks(model).values():
        weight = stack.mT if family == "gpt_oss" else stack
        weight.copy_(spmul.prune(weight))
    return model


def with_packed_experts(model, **options):
    model = copy.deepcopy(model)
    sparsify(model, **options)
    return model


def experts_of(model):
    return model.model.layers[1].mlp.experts


def routing(experts, tokens, dtype=torch.float32, device="cpu"):
    torch.manual_seed(1)
    weights, choices = torch.rand(tokens, experts.num_experts, device=device).topk(2)
    return torch.randn(tokens, experts.config.hidden_size, dtype=dtype, device=device), choices, weights.to(dtype)


def distance(got, want):
    return (got.float() - want.float()).norm() / want.float().norm()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_the_logits_of_the_masked_model_in_under_60_percent_of_the_bytes(device, family):
    dense = masked(family, **WIDE, initializer_range=0.05).to(device)
    model = with_packed_experts(dense)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(dense), rtol=1e-3, atol=1e-3)
    packed = {name: each for name, each in model.bfloat16().named_modules() if isinstance(each, StackedLinear)}
    assert packed.keys() == stacks(dense).keys() and not stacks(model)
    assert sum(each._packed.nbytes for each in packed.values()) < 0.6 * 2 * sum(
        map(torch.numel, stacks(dense).values())
    )
    assert torch.equal(tiny.logits(model), tiny.logits(model))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(("form", "tolerance"), [("plain", 0.01), ("4-bit", 0.01), ("int8", 0.03), ("fp8", 0.1)])
def test_each_form_and_its_gradient(device, family, form, tolerance):
    dense = masked(family, **WIDE, initializer_range=0.05).to(device, torch.bfloat16)
    ours, theirs = experts_of(with_packed_experts(dense, **FORMS[form])), experts_of(dense).float()
    for name, stack in stacks(theirs).items():
        stack.copy_(getattr(ours, name).weight)
    x, choices, weights = routing(ours, 37, torch.bfloat16, device)
    want = theirs(wide := x.float().requires_grad_(), choices, weights.float())
    assert distance(ours(x, choices, weights), want) < tolerance
    ours(x.requires_grad_(), choices, weights).sum().backward()
    want.sum().backward()
    assert distance(x.grad, wide.grad) < 2 * tolerance


@pytest.mark.parametrize("skip", ["down_proj", "gate_up_proj"])
def test_one_projection_may_stay_dense(device, skip):
    dense = masked("gpt_oss").to(device)
    model = with_packed_experts(dense, skip=skip)
    assert {name.rpartition(".")[2] for name in stacks(model)} == {skip}
    torch.testing.assert_close(tiny.logits(model), tiny.logits(dense), rtol=1e-3, atol=1e-3)


def test_other_ranks_experts_and_no_tokens_give_nothing():
    experts = experts_of(with_packed_experts(masked("gpt_oss")))
    x, choices, weights = routing(experts, 5)
    assert not experts(x, choices + experts.num_experts, weights).any()
    assert experts(x[:0], choices[:0], weights[:0]).shape == (0, 32)


def test_experts_with_no_gate():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 48, "n_routed_experts": 4}
    kind = transformers.models.nemotron_h.modeling_nemotron_h.NemotronHExperts
    dense = nn.Sequential(kind(transformers.NemotronHConfig(**sizes, experts_implementation="eager")))
    for stack in dense.requires_grad_(False).parameters():
        stack.copy_(spmul.prune(stack.normal_()))
    (ours,), inputs = with_packed_experts(dense), routing(dense[0], 9)
    assert isinstance(ours.up_proj, StackedLinear) and distance(ours(*inputs), dense[0](*inputs)) < 1e-5


def test_routers_and_unusual_experts_stay_dense():
    model = tiny.make("deepseek_v3", first_k_dense_replace=0)
    model.model.layers[0].mlp.gate = nn.Linear(32, 4)
    model.model.layers[0].mlp.experts.norm = nn.LayerNorm(32)
    reasons = {each.name.removeprefix("model.layers."): each.reason for each in sparsify(model, prune=True)}
    assert "routes tokens" in reasons["0.mlp.gate"] and "more than weights" in reasons["0.mlp.experts.down_proj"]
    assert reasons["1.mlp.experts.down_proj"] == reasons["1.mlp.shared_experts.gate_proj"] == ""
    assert isinstance(experts_of(model), SparseExperts)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_trainable_experts_get_the_masked_gradient(device, dtype, tolerance):
    dense = masked("gpt_oss").to(device, dtype).requires_grad_()
    model = with_packed_experts(dense, trainable=True)
    ours, theirs = experts_of(model), copy.deepcopy(experts_of(dense)).float()
    x, choices, weights = routing(ours, 11, dtype, device)
    choices = choices.masked_fill(choices == 1, 2)  # An expert with no tokens.
    ours(x, choices, weights).square().sum().backward()
    theirs(x.float(), choices, weights.float()).square().sum().backward()
    assert distance(ours.gate_up_proj.weight.grad, theirs.gate_up_proj.grad * (theirs.gate_up_proj != 0)) < tolerance
    assert distance(ours.down_proj_bias.grad, theirs.down_proj_bias.grad) < tolerance
    sparsify(model)
    assert_identical(model, with_packed_experts(dense))


@pytest.mark.parametrize("trainable", [False, True])
def test_a_stack_has_the_methods_of_a_layer(trainable):
    stack = experts_of(with_packed_experts(masked("gpt_oss"), trainable=trainable)).down_proj
    before, a, b = stack.to_dense(), torch.randn(2, 48), torch.randn(32, 2)
    stack.merge_lora(a, b, scale=0.5)
    torch.testing.assert_close(stack.to_dense(), (before + b @ a / 2) * (before != 0))
    stack.reset_parameters()
    assert stack.to_dense().abs().max() < 48**-0.5 and not torch.equal(*stack.to_dense()[:2])
    with pytest.raises(spmul.ArgumentError, match=r"is \[4, 32, 48\]; expected \[out, in\]"):
        SparseLinear.from_dense(stack)


def test_a_stacks_mask_may_not_keep_three_of_four(device):
    experts = experts_of(with_packed_experts(masked("gpt_oss").to(device), trainable=True))
    experts(*(inputs := routing(experts, 5, device=device)))
    experts.down_proj.mask[2, :3, 0] = True
    with pytest.raises(spmul.PatternError, match="more than two of four"):
        experts(*inputs)


@pytest.mark.parametrize("form", ["plain", "int8", "4-bit"])
def test_state_dicts_pickles_and_checkpoints(tmp_path, form):
    dense = masked("gpt_oss")
    model = with_packed_experts(dense, **FORMS[form])
    assert_identical(pickle.loads(pickle.dumps(model)), model)
    for state in [model.state_dict(), *([dense.state_dict()] if form == "plain" else [])]:
        other = with_packed_experts(masked("gpt_oss", initializer_range=0.3), **FORMS[form])
        other.load_state_dict(state)
        assert_identical(other, model)
    save_model(model, tmp_path / "model.safetensors")
    load_model(other := tiny.make("gpt_oss"), tmp_path / "model.safetensors")
    assert_identical(other, model)
    assert torch.equal(tiny.logits(other), tiny.logits(model))


def test_experts_compile_whole(device):
    experts = experts_of(with_packed_experts(masked("mixtral").to(device, torch.bfloat16)))
    compiled = torch.compile(experts, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    inputs = routing(experts, 9, torch.bfloat16, device)
    assert distance(compiled(*inputs), experts(*inputs)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantize": torch.int8}, {"bits": 4}, {"skip": "down_proj"}], ids=str)
def test_a_cuda_graph_replays_with_new_routing(options):
    experts = experts_of(with_packed_experts(masked("qwen3_moe", **WIDE).to("cuda", torch.bfloat16), **options))
    inputs, graph = routing(experts, 33, torch.bfloat16, "cuda"), torch.cuda.CUDAGraph()
    experts(*inputs)
    with torch.cuda.graph(graph):
        y = experts(*inputs)
    inputs[1].copy_((inputs[1] + 1) % 3)
    graph.replay()
    assert torch.equal(y, experts(*inputs))
