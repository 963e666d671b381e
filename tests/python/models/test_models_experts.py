"""Mixtures of experts: pruning, recovery and folders."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import auto

import spmul
import tiny_models as tiny
from packed_models import assert_identical, config_in, packed, packed_layers, rewrite, tensors_in
from spmul import models
from spmul.models._pruning import pipeline
from spmul.torch import sparsify

TEXT = [tiny.text(0, lines=20)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixtures")
    return {family: tiny.save(tiny.make(family), root / family) for family in ("qwen3_moe", "gpt_oss")}


def opened(folder, **options):
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(notes.values())
    return model


@pytest.mark.parametrize(
    ("family", "form"), [("mixtral", "int8"), ("deepseek_v3", "plain"), ("gpt_oss", "4-bit"), ("granite_moe", "fp8")]
)
def test_a_folder_opens_as_it_was_saved(tmp_path, family, form):
    model = packed(family, form)
    model.save_pretrained(tmp_path / "first", max_shard_size="40KB")
    opened(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert tensors_in(tmp_path / "first").keys() == tensors_in(tmp_path / "second").keys()
    assert_identical(again := opened(tmp_path / "second"), model)
    assert torch.equal(tiny.logits(again), tiny.logits(model))


@pytest.mark.parametrize(
    ("family", "skip"), [("qwen3_moe", "self_attn"), ("gpt_oss", "self_attn"), ("granite_moe", "down_proj")]
)
def test_converting_both_ways_and_opening_without_spmul(tmp_path, monkeypatch, family, skip):
    model = tiny.make(family, num_hidden_layers=1)
    model.save_pretrained(tmp_path / "published")
    sparsify(model.model, prune=True, skip=skip)
    model.save_pretrained(tmp_path / "packed")
    models.convert(tmp_path / "packed", tmp_path / "dense", format="dense")
    models.convert(tmp_path / "dense", tmp_path / "again", format="packed")
    assert tensors_in(tmp_path / "dense").keys() == tensors_in(tmp_path / "published").keys()
    assert tensors_in(tmp_path / "again").keys() == tensors_in(tmp_path / "packed").keys()
    torch.testing.assert_close(tiny.logits(opened(tmp_path / "dense")), tiny.logits(model), rtol=1e-3, atol=1e-3)
    for name in ("dense", "again"):
        assert_identical(models.load(tmp_path / name), model)
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "spmul")
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "spmul")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        opened(tmp_path / "packed")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_missing_expert_is_refused(tmp_path, family):
    packed(family).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "1.mlp.experts.2." in name])
    with pytest.raises(spmul.FormatError, match=r"1\.mlp\.experts\.2\."):
        opened(tmp_path)


def test_experts_that_cannot_be_packed_are_not_left_random(tmp_path, monkeypatch):
    packed("gpt_oss").save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts, "forward", lambda *_: None)
    with pytest.raises(spmul.FormatError, match="stored packed, but its experts have a forward method"):
        opened(tmp_path)


def test_a_renaming_for_other_layers_does_not_hide_the_experts(tmp_path):
    model = packed("granite_moe")
    model._weight_conversions = [WeightRenaming(r"\.linear_gate", ".gate_proj"), WeightRenaming(r"\.linear_w", ".w1")]
    model.save_pretrained(tmp_path)
    assert_identical(opened(tmp_path), model)


@pytest.mark.parametrize("name", ["mlp.experts.down_proj", "self_attn.o_proj"])
def test_a_weight_under_an_overfull_mask_is_not_saved(tmp_path, name):
    sparsify((model := tiny.make("qwen3_moe")).model, prune=True, trainable=True)
    layer = model.model.layers[0].get_submodule(name)
    layer.mask.fill_(True)
    layer.weight.normal_()
    with pytest.raises(spmul.PatternError):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize(("family", "skip"), [("mixtral", "down_proj"), ("gpt_oss", "self_attn")])
def test_trainer_can_resume_from_a_folder(tmp_path, family, skip):
    model, other = (tiny.make(family, initializer_range=size) for size in (0.1, 0.2))
    for each in (model, other):
        sparsify(each.model, prune=True, skip=skip, trainable=True)
    model.save_pretrained(tmp_path)
    other.load_state_dict(tensors_in(tmp_path))
    assert_identical(other, model)


def test_blocks_may_be_offloaded(tmp_path):
    pytest.importorskip("accelerate")
    (model := packed("gpt_oss")).save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "disk"}
    assert torch.equal(tiny.logits(opened(tmp_path / "model", **options)), tiny.logits(model))


def test_the_stored_sample_opens():
    folder = Path(__file__).parents[1] / "data" / "version-2-experts"
    expected = safetensors.torch.load_file(folder.with_suffix(".safetensors"))
    assert torch.allclose(opened(folder)(expected["ids"]).logits, expected["logits"], rtol=1e-3, atol=1e-3)


def test_inspect_has_a_row_for_each_projection(tmp_path, command):
    packed("qwen3_moe").save_pretrained(tmp_path)
    rows = [line.split() for line in command("inspect", tmp_path)[1].splitlines() if "layers.1.mlp.experts" in line]
    assert [row[:2] for row in rows] == [
        ["model.layers.1.mlp.experts.*.down_proj", "6x32x48"],
        ["model.layers.1.mlp.experts.*.gate_proj", "6x48x32"],
        ["model.layers.1.mlp.experts.*.up_proj", "6x48x32"],
    ]


@pytest.mark.filterwarnings("ignore:.*(singular Hessian|dead inputs)")
class TestPruning:
    @pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
    def test_calibration_beats_magnitude(self, device, family):
        errors = {}
        for method in ("magnitude", "refine"):
            model, options = tiny.make(family), {"text": TEXT, "skip": "self_attn", "device": device}
            report = models.prune(model, tokenizer=tiny.tokenizer(), method=method, **options)
            assert report.pruned == tuple(packed_layers(model)) and len(report.pruned) == 4
            errors[method] = tiny.error(model, tiny.make(family))
        assert errors["refine"] < 0.85 * errors["magnitude"]

    def test_each_expert_sees_its_own_tokens_and_a_rare_one_is_reported(self, tmp_path, monkeypatch):
        model, seen, routed = tiny.make("gpt_oss", num_hidden_layers=1), [], []
        model.model.layers[0].mlp.router.bias[3] = -100
        prune_layer = pipeline._prune_layer
        monkeypatch.setattr(pipeline, "_prune_layer", lambda *given: (seen.append(given[1]), prune_layer(*given)))
        options = {"tokenizer": tiny.tokenizer(), "text": [tiny.text(0, lines=40)], "skip": "self_attn"}
        monkeypatch.setattr(pipeline, "make_feed", recording(pipeline.make_feed, model, routed))
        report = models.prune(model, tmp_path / "out", method="sparsegpt", device="cpu", **options)
        assert report.rare_experts == {"model.layers.0.mlp.experts.3": 0}
        tokens, choices = (torch.cat(part) for part in zip(*routed, strict=True))
        for expert, inputs in enumerate(seen[:3]):
            own = tokens[(choices == expert).any(1)]
            assert inputs.count == pytest.approx(len(own), rel=0.02)
            torch.testing.assert_close(inputs.mean(), own.mean(0), rtol=0, atol=0.03)
        assert [seen[index].count for index in (3, 7)] == [96, 96] and seen[7].width == 48

    @pytest.mark.parametrize("options", [{"bits": 4, "keep_dense": 0.3}, {"dtype": "int8", "skip": "down_proj"}])
    def test_options_cover_experts(self, folders, tmp_path, options):
        report = models.prune(folders["qwen3_moe"], tmp_path, method="wanda", text=TEXT, device="cpu", **options)
        layers = packed_layers(models.load(tmp_path))
        assert tuple(layers) == report.pruned and report.kept_dense and any("experts" in name for name in layers)
        assert all(layer.bits == 4 or layer.quantized == torch.int8 for layer in layers.values())
        assert not any("down_proj" in name for name in layers) or "skip" not in options

    def test_recovery_trains_the_experts(self, folders, tmp_path, device):
        models.prune(folders["gpt_oss"], tmp_path / "pruned", method="magnitude", skip="self_attn", dtype="int8")
        report = models.recover(tmp_path / "pruned", tmp_path / "out", tokens=6000, context=32, device=device)
        assert report.after < report.before
        before, after = (tensors_in(tmp_path / name) for name in ("pruned", "out"))
        assert before.keys() == after.keys()
        assert (
            config_in(tmp_path / "out")["quantization_config"] == config_in(tmp_path / "pruned")["quantization_config"]
        )
        assert not any(torch.equal(before[name], after[name]) for name in before if name.endswith(".w2.weight"))
        errors = models.evaluate(tmp_path / "out", text=TEXT, tokens=128, prompts=[], device=device).layer_errors
        assert list(errors) == [f"model.layers.{index}.mlp.experts" for index in range(2)]


def recording(make_feed, model, routed):
    """Runs the dense model on the calibration data, and notes what its experts are given."""

    def make(network, batches, device):
        with model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, given: routed.append(given[:2])):
            for batch in batches:
                model(**batch)
        return make_feed(network, batches, device)

    return make
