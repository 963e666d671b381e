"""`spmul.models.load`, on checkpoints that are written here by hand."""

import contextlib
import json
import random
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import transformers

import spmul
import tiny_models as tiny
from fuzzing import seeds
from packed_models import config_in, configure, packed, packed_layers, rewrite
from spmul import models
from spmul.models._pruning.blocks import find_blocks, linear_layers, weight_of
from spmul.torch import SparseLinear


def pruned(family, **changes):
    model = tiny.make(family, **changes)
    for block in find_blocks(model).values():
        for layer in linear_layers(block).values():
            weight_of(layer).copy_(spmul.prune(weight_of(layer)))
    return model


def to_bitmask(tensors):
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        weight, stem = tensors.pop(name), name.removesuffix(".weight")
        tensors[f"{stem}.compressed"] = weight[weight != 0].view(len(weight), -1)
        tensors[f"{stem}.bitmask"] = torch.from_numpy(np.packbits((weight != 0).numpy(), axis=1, bitorder="little"))
        tensors[f"{stem}.shape"] = torch.tensor(weight.shape).view(2, 1)


def assert_same(model, expected, tolerance=1e-4):
    assert type(model) is type(expected)
    torch.testing.assert_close(tiny.logits(model), tiny.logits(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("family", "layers"), [("gpt2", 8), ("qwen2", 14), ("bert", 12), ("vit", 12)])
def test_dense_checkpoints_with_zeros(tmp_path, family, layers, device):
    original = pruned(family)
    original.save_pretrained(tmp_path, max_shard_size="40KB")
    model = models.load(tmp_path, device=device)
    assert len(packed_layers(model)) == layers and not model.training
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert_same(model, original, 1e-4 if device == "cpu" else 5e-3)  # cuDNN convolves in TF32.


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
def test_the_published_bitmask_form(tmp_path, key):
    original = pruned("llama")
    rewrite(tiny.save(original, tmp_path), to_bitmask)
    sparsity = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4", "global_sparsity": 48.05}
    configure(tmp_path, **{key: {"quant_method": "compressed-tensors", "sparsity_config": sparsity}})
    model = models.load(tmp_path)
    assert len(packed_layers(model)) == 14
    assert_same(model, original)
    assert models.load(tmp_path, dtype="bfloat16").model.layers[0].mlp.up_proj.to_dense().dtype == torch.bfloat16


@pytest.mark.parametrize("is_pruned", [True, False])
def test_published_int8_weights_with_scales(tmp_path, is_pruned):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 127
            tensors[name] = (tensors[name] / tensors[f"{name}_scale"]).round().to(torch.int8)

    original = pruned("llama") if is_pruned else tiny.make("llama")
    rewrite(tiny.save(original, tmp_path), quantize)
    model = models.load(tmp_path)
    assert len(packed_layers(model)) == (14 if is_pruned else 0)
    assert tiny.error(model, original) < 0.06
    rewrite(tmp_path, lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.weight_zero_point": torch.ones(1)}))
    with pytest.raises(spmul.FormatError, match="symmetric"):
        models.load(tmp_path)


def test_tensors_that_the_model_does_not_use(tmp_path):
    original = pruned("llama")
    extra = {"model.layers.0.mlp.up_proj.weight_scale": torch.tensor([3.0]), "spare.weight": torch.zeros(4, 4)}
    rewrite(tiny.save(original, tmp_path), lambda tensors: tensors.update(extra))
    with pytest.warns(UserWarning, match=r"no use for 1 tensors .* 'spare.weight'"):
        assert_same(models.load(tmp_path), original)


def test_names_without_the_base_models_prefix(tmp_path):
    original = pruned("gpt2")
    rewrite(tiny.save(original, tmp_path), lambda t: t.update({n.partition(".")[2]: t.pop(n) for n in list(t)}))
    model = models.load(tmp_path)
    assert len(packed_layers(model)) == 8
    assert_same(model, original)


def test_a_tied_embedding_with_zeros_stays_dense_and_tied(tmp_path):
    original = pruned("qwen2")
    original.lm_head.weight.copy_(spmul.prune(original.lm_head.weight))
    model = models.load(tiny.save(original, tmp_path))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model, original)


def test_pickled_weights(tmp_path):
    original = pruned("llama")
    (tiny.save(original, tmp_path) / "model.safetensors").unlink()
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    model = models.load(tmp_path)
    assert len(packed_layers(model)) == 14
    assert_same(model, original)


def test_a_loaded_model_generates_and_saves_as_usual(tmp_path):
    original = pruned("gpt2")
    original.generation_config.max_new_tokens = 5
    model = models.load(tiny.save(original, tmp_path / "first"))
    prompt = tiny.inputs(model)[:1, :8]
    assert torch.equal(model.generate(prompt), original.generate(prompt))
    model.save_pretrained(tmp_path / "second")
    assert_same(models.load(tmp_path / "second"), original)


def test_the_dense_weights_are_never_all_in_memory(tmp_path, monkeypatch):
    tiny.save(pruned("llama", num_hidden_layers=4, hidden_size=128, intermediate_size=1024), tmp_path)
    models.load(tmp_path)  # Imports what it needs.
    monkeypatch.setattr(SparseLinear, "to_dense", None)
    tracemalloc.start()  # It sees NumPy's arrays, which the files are read into.
    model = models.load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(packed_layers(model)) == 28
    assert 128 * 1024 * 4 < peak < (tmp_path / "model.safetensors").stat().st_size / 2


UP = "model.layers.0.mlp.up_proj"
DAMAGE = {
    "lacks 1 of": lambda folder: rewrite(folder, lambda tensors: tensors.pop("model.norm.weight")),
    "up_proj.bitmask": lambda folder: rewrite(folder, lambda tensors: tensors.pop(f"{UP}.bitmask")),
    "up_proj": lambda folder: rewrite(folder, lambda tensors: tensors[f"{UP}.bitmask"].fill_(255)),
    "the config asks for": lambda folder: configure(folder, intermediate_size=64),
    "architectures": lambda folder: configure(folder, architectures=["pipeline"]),
    "cannot read the config": lambda folder: (folder / "config.json").write_text("{"),
    "'gptq'": lambda folder: configure(folder, quantization_config={"quant_method": "gptq"}),
    "'marlin-24'": lambda folder: configure(folder, quantization_config={"format": "marlin-24"}),
    "model.safetensors": lambda folder: (folder / "model.safetensors").write_bytes(b"\x10" + bytes(20)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    rewrite(tiny.save(pruned("llama"), tmp_path), to_bitmask)
    DAMAGE[message](tmp_path)
    with pytest.raises(spmul.FormatError, match=message):
        models.load(tmp_path)


def test_random_damage_to_the_config_loads_or_is_refused(tmp_path):
    rewrite(tiny.save(pruned("llama"), tmp_path), to_bitmask)
    sound, draw = config_in(tmp_path), random.Random(0)
    keys = [*sound, "quantization_config"]
    values = [None, -1, 0, 3, 0.5, "", "bert", [], [1], {}, {"format": []}, {"sparsity_config": 1}, True]
    for _ in seeds(20):
        (tmp_path / "config.json").write_text(json.dumps(sound | {draw.choice(keys): draw.choice(values)}))
        with contextlib.suppress(spmul.FormatError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert isinstance(models.load(tmp_path), torch.nn.Module)


def test_an_unknown_hub_name():
    with pytest.raises(spmul.Error, match="nobody/nothing"):
        models.load("nobody/nothing")


def test_an_early_spelling_of_the_class_is_found_without_listing_the_module(tmp_path, monkeypatch):
    packed("llama").save_pretrained(tmp_path)
    configure(tmp_path, architectures=["LLaMAForCausalLM"])
    monkeypatch.setattr(type(transformers), "__dir__", lambda _: pytest.fail("that takes a large part of a second"))
    assert type(models.load(tmp_path)) is transformers.LlamaForCausalLM
