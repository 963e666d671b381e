"""transformers' own `from_pretrained` and `save_pretrained`, on models with packed layers."""

import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import spmul
import tiny_models as tiny
from packed_models import FORMS, assert_identical, config_in, configure, packed, packed_layers, rewrite, tensors_in
from spmul import models
from spmul._io import model_folder
from spmul.torch import sparsify

UP = "model.layers.0.mlp.up_proj"
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}


def reopened(model, folder, **options):
    model.save_pretrained(folder, max_shard_size="20KB")
    again, notes = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(notes.values())
    return again


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_sharded_folder_gives_the_same_model(tmp_path, family, form, device):
    model = packed(family, form).to(torch.bfloat16)
    again = reopened(model, tmp_path / "first", device_map=device)
    assert len(list((tmp_path / "first").glob("*.safetensors"))) > 1
    assert model_folder.read(tmp_path / "first").keys() == packed_layers(model).keys()
    assert {tensor.device.type for tensor in (*again.parameters(), *again.buffers())} == {device}
    assert again.get_output_embeddings().weight is again.get_input_embeddings().weight
    assert not any(module.training for module in again.modules())
    assert_identical(reopened(again, tmp_path / "first"), model)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_without_spmul_loading_raises(tmp_path, monkeypatch, family, form):
    packed(family, form).save_pretrained(tmp_path)
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "spmul")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_sparsify_alone_is_enough_to_save_a_folder(tmp_path):
    script = (
        "import sys, transformers, spmul.torch\n"
        "model = transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=8))\n"
        "spmul.torch.sparsify(model, prune=True)\n"
        "model.save_pretrained(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)
    assert len(model_folder.read(tmp_path)) == 4


def test_tensors_keep_the_names_of_published_checkpoints(tmp_path):
    for family in ("vit", "mixtral"):
        tiny.make(family).save_pretrained(tmp_path / "dense")
        model = packed(family)
        again = reopened(model, tmp_path / family, dtype=torch.bfloat16)
        names = {name for name in tensors_in(tmp_path / family) if not name.endswith(".bitmask")}
        assert names == tensors_in(tmp_path / "dense").keys()
        assert_identical(again, model.to(torch.bfloat16))


@pytest.mark.parametrize("skip", [(), "up_proj"])
def test_layers_that_published_checkpoints_fuse(tmp_path, skip):
    model = transformers.Dinov2Model(transformers.Dinov2Config(**SMALL, use_swiglu_ffn=True, image_size=28))
    if skip and not any(skip in name for name in model.state_dict()):
        pytest.skip("this release of transformers keeps DINOv2's gate and up projection in one layer")
    sparsify(model, prune=True, skip=skip)
    assert_identical(reopened(model, tmp_path), model)


def test_a_base_model_and_its_heads_share_folders(tmp_path):
    model = packed("llama", "int8")
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "base")
    assert_identical(AutoModel.from_pretrained(tmp_path / "whole"), model.model)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    assert_identical(classifier.model, model.model)


def test_a_part_of_a_composite_model(tmp_path):
    config = transformers.CLIPConfig(text_config=SMALL | {"vocab_size": 9}, vision_config=SMALL | {"image_size": 32})
    model = transformers.CLIPModel(config)
    sparsify(model, prune=True)
    assert_identical(reopened(model, tmp_path), model)
    part = transformers.CLIPVisionModel.from_pretrained(tmp_path)
    pixels = torch.rand(1, 3, 32, 32)
    assert len(packed_layers(part)) == 6
    assert torch.equal(part(pixels).pooler_output, model.vision_model(pixels).pooler_output)


def test_layers_that_a_model_keeps_in_float32(tmp_path):
    model = transformers.T5Model(transformers.T5Config(d_model=16, d_ff=32, d_kv=8, num_layers=1, vocab_size=9))
    sparsify(model, prune=True)
    layers = packed_layers(reopened(model, tmp_path, dtype=torch.float16))
    assert {name.endswith(".wo") == (layer.to_dense().dtype == torch.float32) for name, layer in layers.items()} == {1}


def test_options_of_from_pretrained(tmp_path):
    model = packed("llama")
    model.save_pretrained(tmp_path / "inner", variant="small")
    options = {"subfolder": "inner", "variant": "small", "attn_implementation": "eager", "device_map": "auto"}
    again = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert again.config._attn_implementation == "eager"
    assert_identical(again.half(), model.half())


def test_a_revision_from_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, form, commit in (("main", "plain", "a" * 40), ("small", "int8", "b" * 40)):
        packed("llama", form).save_pretrained(repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    expected = packed("llama", "int8")
    assert_identical(
        AutoModelForCausalLM.from_pretrained("someone/tiny", revision="small", cache_dir=tmp_path), expected
    )
    assert_identical(models.load("someone/tiny", revision="small"), expected)


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_a_block_that_is_offloaded(tmp_path, device):
    model = packed("qwen2", "int8")
    places = dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), device
    )
    again = reopened(model, tmp_path / "first", device_map=places | {"model.layers.1": "disk"}, offload_folder=tmp_path)
    assert again.model.layers[1].self_attn.q_proj.bias.is_meta
    torch.testing.assert_close(tiny.logits(again), tiny.logits(model.to(device)))
    assert_identical(reopened(again, tmp_path / "second"), model.cpu())


def test_a_device_map_counts_the_packed_size(tmp_path):
    model = packed("llama", num_hidden_layers=8, intermediate_size=512)
    model.save_pretrained(tmp_path)
    room = int(0.8 * sum(t.nbytes for t in tiny.make("llama", num_hidden_layers=8, intermediate_size=512).parameters()))
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": room}), model)


def test_a_pipeline(tmp_path):
    model = packed("llama")
    writers = [
        transformers.pipeline("text-generation", m, tokenizer=tiny.tokenizer(), device="cpu")
        for m in (str(tiny.save(model, tmp_path)), model)
    ]
    assert packed_layers(writers[0].model)
    assert len({writer("Hello", max_new_tokens=6, do_sample=False)[0]["generated_text"] for writer in writers}) == 1


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model, tokenizer = packed("bert").bert, tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    model.save_pretrained(tmp_path / "first")
    tokenizer.save_pretrained(tmp_path / "first")
    library.SentenceTransformer(str(tmp_path / "first"), device="cpu").save(
        str(tmp_path / "second"), create_model_card=False
    )
    encoder = library.SentenceTransformer(str(tmp_path / "second"), device="cpu")
    expected = model(torch.tensor([tokenizer("Hello")["input_ids"]])).last_hidden_state.mean(1)[0]
    assert len(packed_layers(encoder)) == 13
    torch.testing.assert_close(encoder.encode("Hello", convert_to_tensor=True), expected)


def test_the_note_follows_the_layers(tmp_path):
    model = reopened(packed("llama"), tmp_path)
    sparsify(model, bits=4, skip=UP)
    assert_identical(reopened(model, tmp_path), model)
    type(model)(model.config).save_pretrained(tmp_path)
    assert "quantization_config" not in config_in(tmp_path)


def test_a_layer_that_is_used_twice_and_one_with_two_inputs(tmp_path):
    model = packed("llama", "int8", intermediate_size=2)
    model.model.layers[1].self_attn.q_proj = model.model.layers[0].self_attn.q_proj
    again = reopened(model, tmp_path)
    assert len(packed_layers(again)) == 12
    for name, layer in packed_layers(model).items():
        assert torch.equal(again.get_submodule(name).weight + 0, layer.to_dense())


DAMAGE = {
    "up_proj.bitmask' is missing": lambda folder: rewrite(folder, lambda tensors: tensors.pop(f"{UP}.bitmask")),
    "up_proj.weight_scale' is missing": lambda folder: rewrite(folder, lambda t: t.pop(f"{UP}.weight_scale")),
    "two bits in each group": lambda folder: rewrite(folder, lambda tensors: tensors[f"{UP}.bitmask"].fill_(7)),
    "the config asks for": lambda folder: configure(folder, intermediate_size=64),
    "install a later one": lambda folder: configure(
        folder, quantization_config={"quant_method": "spmul", "version": 3}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    packed("llama", "int8").save_pretrained(tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises(spmul.FormatError, match=message):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_dense_tensor_of_the_wrong_shape_is_refused(tmp_path):
    packed("llama").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: tensors.update({"model.norm.weight": torch.ones(1)}))
    with pytest.raises((spmul.FormatError, RuntimeError), match=r"the config asks for|mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
