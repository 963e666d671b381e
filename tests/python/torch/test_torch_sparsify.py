"""Whole models: sparsify, save_model and load_model."""

import copy
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations
from transformers.models.falcon.modeling_falcon import FalconLinear

import spmul
from spmul.torch import SparseLinear, load_model, save_model, sparsify
from torch_support import assert_same, held_bytes, pruned_linear, pruned_mlp, whole_numbers

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **SIZES)
    return transformers.GPT2LMHeadModel(config).eval()


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, intermediate_size=48, **SIZES)).eval()


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, intermediate_size=48, **SIZES)
    return transformers.ViTForImageClassification(config).eval()


def logits(model):
    is_vision = model.main_input_name == "pixel_values"
    given = whole_numbers(2, 3, 8, 8) if is_vision else torch.arange(1, 15).reshape(2, 7)
    return model(given.to(model.device)).logits


def write_zeros(model):
    """As pruning tools do."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = spmul.prune(module.weight)
        elif isinstance(module, transformers.Conv1D):
            module.weight.data = spmul.prune(module.weight.T).T.contiguous()
    return model


def reasons(report):
    return {layer.name: layer.reason for layer in report if not layer.converted}


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(("make", "converted", "tied"), [(gpt2, 4, 1), (bert, 7, 1), (vit, 7, 0)])
def test_pruned_transformers_give_the_same_outputs(device, make, converted, tied, trainable):
    model = write_zeros(make()).to(device)
    before, dense_state = logits(model), copy.deepcopy(model.state_dict())
    report = sparsify(model, trainable=trainable)
    assert sum(isinstance(module, SparseLinear) for module in model.modules()) == converted == len(report) - tied
    assert ["tied to" in reason for reason in reasons(report).values()] == [True] * tied
    torch.testing.assert_close(logits(model), before)
    model.load_state_dict(dense_state)
    torch.testing.assert_close(logits(model), before)


def test_parameters_mapped_from_a_file_may_be_unaligned():
    model, x = pruned_mlp(), whole_numbers(3, 16)
    before = model(x)
    for parameter in model.parameters():
        content = bytearray(b"\0" + parameter.detach().numpy().tobytes())
        parameter.data = torch.frombuffer(content, dtype=torch.float32, offset=1).view_as(parameter)
    assert reasons(sparsify(model)) == {}
    assert_same(model(x), before)


def test_neither_a_two_class_head_nor_an_odd_vocabulary_stops_it(device):
    model = nn.ModuleList(pruned_linear(16, size, dtype=torch.float16, device=device) for size in (2, 30522))
    x = whole_numbers(3, 16, dtype=torch.float16, device=device)
    before = [head(x) for head in model]
    assert reasons(sparsify(model)) == {}
    assert_same([head(x) for head in model], before)


def test_it_prunes_only_when_asked_and_reports_the_price():
    model = nn.Sequential(pruned_linear(256, 128), nn.Linear(128, 128, bias=False))
    model[1].weight.data = torch.tensor([1.0, 2, 2, 4]).repeat(128, 32)
    size = held_bytes(model)
    first = sparsify(model)
    assert reasons(first) == {"1": "it is not 2:4 (first at row 0, column 0), and prune was not given"}
    assert (first[0].error, first.bytes_saved) == (0, size - held_bytes(model))
    second = sparsify(model, prune="strip")
    assert reasons(second) == {"0": "it is a SparseLinear already"}
    assert second[1].error == pytest.approx((5 / 25) ** 0.5)
    assert str(second).splitlines()[1:] == [
        "1  converted, 30,720 bytes saved, pruning error 0.447",
        "1 of 2 layers converted, 30,720 bytes saved",
    ]


def test_each_dense_layer_is_freed_before_the_next_is_packed(monkeypatch):
    model = nn.Sequential(*(pruned_linear(8, 8) for _ in range(3)))
    weights, alive = [weakref.ref(layer.weight) for layer in model], []

    def compress(weight, original=spmul.compress):
        alive.append(sum(reference() is not None for reference in weights))
        return original(weight)

    monkeypatch.setattr(spmul, "compress", compress)
    sparsify(model)
    assert alive == [3, 2, 1]


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("a", ["a.0", "a.2"]),
        (["a.0", "ab.2"], ["a.0", "ab.2"]),
        (["*.2"], ["a.2", "ab.2"]),
        (["2"], ["a.2", "ab.2"]),
    ],
)
def test_skip(skip, left):
    assert list(reasons(sparsify(nn.ModuleDict({"a": pruned_mlp(), "ab": pruned_mlp()}), skip=skip))) == left


def test_a_misspelt_skip_gets_a_warning():
    with pytest.warns(UserWarning, match="'haed', which matches no module"):
        sparsify(pruned_mlp(), skip=["haed"])


def test_layers_that_do_more_than_multiply_are_left():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = {
        "forward method": Doubling(8, 8),
        "computed": parametrizations.weight_norm(nn.Linear(8, 8)),
        "float64": nn.Linear(8, 8).double(),
        "meta device": nn.Linear(8, 8, device="meta"),
        "Uninitialized": nn.LazyLinear(8),
    }
    left = reasons(sparsify(nn.ModuleDict(layers), prune="strip"))
    assert [name for name, reason in left.items() if name in reason] == list(layers)
    assert "from_dense" in sparsify(pruned_linear(8, 8))[0].reason


def subclass(forward):
    torch.manual_seed(0)
    layer = type("Custom", (nn.Linear,), {"forward": forward})(8, 8)
    layer.weight.data = spmul.prune(layer.weight)
    return nn.Sequential(layer)


@pytest.mark.parametrize(
    "forward",
    [
        FalconLinear.forward,
        lambda self, x: nn.Linear.forward(self, x),
        lambda self, x: self.bias + torch.einsum("...i,oi->...o", x, self.weight),
        lambda self, x: torch.addmm(self.bias, x.reshape(-1, self.in_features), self.weight.t()).view(
            *x.shape[:-1], -1
        ),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_subclass_that_is_a_plain_linear_map_is_swapped(forward, mode):
    model, x = subclass(forward), whole_numbers(2, 3, 8)
    before = model(x)
    with mode():
        assert reasons(sparsify(model)) == {}
        torch.testing.assert_close(model(x), before)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: nn.Linear.forward(self, x).clamp(max=1e30),
        lambda self, x: nn.Linear.forward(self, x) + self.bias,
        lambda self, x: nn.Linear.forward(self, x) + x,
        lambda self, x: x @ self.weight + self.bias,
        lambda self, x: nn.Linear.forward(self, x).float(),
        lambda self, x: nn.Linear.forward(self, x.detach()),
        lambda self, x: (nn.Linear.forward(self, x),),
        lambda self, x: nn.Linear.forward(self, nn.functional.dropout(x, 1e-9, self.training)),
        lambda self, x: x if x.isnan().any() else nn.Linear.forward(self, x),
        lambda self, x, shift=None: nn.Linear.forward(self, x if shift is None else x + shift),
        lambda self, x: setattr(self, "last", x) or nn.Linear.forward(self, x),
    ],
)
def test_a_subclass_that_does_anything_else_is_left(forward):
    model = subclass(forward).eval()
    state = torch.get_rng_state()
    assert "not a plain linear map" in sparsify(model)[0].reason
    assert_same(torch.get_rng_state(), state)


def test_new_adapters_are_not_frozen_at_zero():
    model = nn.ModuleDict({"lora_B": nn.ModuleDict({"default": nn.Linear(4, 8)}), "gate": nn.Linear(4, 8)})
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert list(reasons(sparsify(model, trainable=True))) == ["lora_B.default", "gate"]
    assert list(reasons(sparsify(model))) == ["lora_B.default"]


def test_a_layer_used_twice_stays_one_layer_with_its_hooks_and_bias():
    shared = pruned_linear(8, 8)
    hook = shared.register_forward_hook(lambda layer, inputs, y: -y)
    model, x = nn.Sequential(shared, shared), whole_numbers(2, 8)
    before = model(x)
    assert len(sparsify(model)) == 1
    assert isinstance(model[0], SparseLinear)
    assert model[0] is model[1]
    assert model[0].bias is shared.bias
    assert_same(model(x), before)
    hook.remove()
    assert_same(model[0](x), shared(x))


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_owners_that_read_the_weight_keep_working(device, trainable):
    block = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    dense = write_zeros(nn.TransformerEncoder(block, 1)).to(device)
    sparse, x = copy.deepcopy(dense), whole_numbers(2, 5, 16, device=device)
    assert list(reasons(sparsify(sparse, trainable=trainable))) == ["layers.0.self_attn.out_proj"]
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    for is_training in (True, False):  # PyTorch has a fused path for inference.
        with torch.set_grad_enabled(is_training):
            results = [each.train(is_training)(x, src_key_padding_mask=padding)[~padding] for each in (sparse, dense)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [{}, {"trainable": True}, {"quantize": torch.int8}], ids=str)
@pytest.mark.parametrize("target", ["dense", "sparse", "meta"])
def test_a_saved_model_loads(device, tmp_path, kind, target):
    model, path = gpt2().to(device), tmp_path / "model.safetensors"
    sparsify(model, "strip", **kind)
    save_model(model, path)
    with torch.device("meta" if target == "meta" else "cpu"):
        loaded = gpt2()
    if target == "sparse":
        sparsify(loaded, "strip")
    load_model(loaded, path)
    assert isinstance(loaded.transformer.h[0].mlp.c_fc, SparseLinear)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(logits(loaded.to(device)), logits(model))


def test_a_meta_buffer_that_no_file_holds_is_refused(tmp_path):
    save_model(bert(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = bert()
    with pytest.raises(spmul.ArgumentError, match="position_ids' is on the meta device"):
        load_model(model, tmp_path / "model.safetensors")


def test_what_save_pretrained_writes_loads_too(tmp_path):
    model, loaded = gpt2(), gpt2()
    sparsify(model, "strip")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    load_model(loaded, tmp_path)
    assert_same(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (nn.Linear(24, 11), r"'2\.\w+' has shape"),
        (nn.Linear(24, 10, bias=False), r"adds '2\.bias'"),
        (nn.Sequential(nn.Linear(24, 10)), r"lacks '2\.0\.weight'"),
    ],
)
def test_a_file_for_another_model_changes_nothing(tmp_path, last, message):
    model, other = pruned_mlp(), nn.Sequential(nn.Linear(16, 24), nn.ReLU(), last)
    sparsify(model)
    save_model(model, tmp_path / "model.safetensors")
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(spmul.ArgumentError, match=message):
        load_model(other, tmp_path / "model.safetensors")
    assert_same(other.state_dict(), before)
