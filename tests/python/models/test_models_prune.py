"""`spmul.models.prune` and its command, on tiny models."""

import gzip
import itertools

import PIL.Image
import pytest
import safetensors
import torch
import transformers

import spmul
import tiny_models as tiny
from packed_models import config_in, files_in, packed_layers
from spmul import models
from spmul.models._pruning import blocks as _blocks
from spmul.models._pruning import pipeline


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "text.gz").write_bytes(gzip.compress(tiny.text(0, lines=80).encode()))
    (folder / "images").mkdir()
    for index in range(16):
        pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(index))
        PIL.Image.fromarray(pixels.numpy()).save(folder / "images" / f"{index}.png")
    for family in ("gpt2", "llama", "bert", "vit"):
        tiny.save(tiny.make(family), folder / family)
    return folder


@pytest.fixture
def run(data, tmp_path):
    """Prunes a family or a folder into a new folder, and gives that and the report."""
    numbers = itertools.count()

    def prune(model="llama", out=None, **options):
        out = out or tmp_path / f"out{next(numbers)}"
        calibration = {"images": data / "images"} if model == "vit" else {"text": data / "text.gz"}
        return out, models.prune(data / model, out, **{"device": "cpu"} | calibration | options)

    return prune


@pytest.mark.parametrize(("family", "layers"), [("gpt2", 8), ("llama", 14), ("bert", 12), ("vit", 12)])
def test_the_default_beats_sparsegpt_which_beats_magnitude(run, family, layers, device):
    errors = []
    for method in ("refine", "sparsegpt", "magnitude"):
        out, report = run(family, method=method, device=device)
        model = models.load(out)
        assert len(report.pruned) == layers and tuple(packed_layers(model)) == report.pruned
        errors.append(tiny.error(model, tiny.make(family)))
    assert errors == sorted(set(errors)), errors


@pytest.mark.parametrize("product_type", [torch.float32, torch.bfloat16])
def test_training_the_blocks_helps(run, product_type, monkeypatch):
    monkeypatch.setattr(_blocks, "fast_product_type", lambda _: product_type)
    untrained, trained = (tiny.error(models.load(run(epochs=epochs)[0]), tiny.make("llama")) for epochs in (0, 4))
    assert trained < 0.98 * untrained


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_dense_format_loads_in_transformers_and_equals_the_packed(run, family):
    dense, packed = (run(family, method="wanda", format=form)[0] for form in ("dense", "packed"))
    plain = transformers.AutoModelForCausalLM.from_pretrained(dense)
    torch.testing.assert_close(tiny.logits(models.load(packed)), tiny.logits(plain), rtol=1e-4, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(dense)("ab")["input_ids"] == tiny.tokenizer()("ab")["input_ids"]
    note = config_in(packed)["quantization_config"]
    assert (note["quant_method"], note["version"]) == ("spmul", 2)
    assert (packed / "model.safetensors").stat().st_size < 0.85 * (dense / "model.safetensors").stat().st_size


def test_a_packed_model_can_be_turned_into_a_dense_one(run):
    packed, _ = run("gpt2", method="wanda")
    dense, _ = run(packed, method="magnitude", format="dense")
    plain = transformers.AutoModelForCausalLM.from_pretrained(dense)
    torch.testing.assert_close(tiny.logits(plain), tiny.logits(models.load(packed)), rtol=1e-4, atol=1e-4)


def stop_after(blocks):
    def progress(done, total):
        if done == blocks:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("is_damaged", [False, True])
def test_an_interrupted_run_resumes_to_the_same_bytes(run, tmp_path, monkeypatch, is_damaged):
    whole, _ = run(dtype="bfloat16")
    out = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        run(out=out, dtype="bfloat16", progress=stop_after(1))
    with pytest.raises(spmul.ArgumentError, match=r"config\.json"):
        models.load(out)
    with pytest.raises(spmul.ArgumentError, match="differs in method"):
        run(out=out, dtype="bfloat16", method="wanda")
    if is_damaged:
        next(out.glob("*/*.safetensors")).write_bytes(b"cut")
    refined, refine = [], pipeline.refine
    monkeypatch.setattr(pipeline, "refine", lambda *arguments: refined.append(refine(*arguments)))
    run(out=out, dtype="bfloat16")
    assert len(refined) == (2 if is_damaged else 1)
    assert files_in(out) == files_in(whole)


def test_a_full_disk_loses_no_finished_block(run, tmp_path, monkeypatch):
    def fail(*_):
        raise safetensors.SafetensorError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", fail)
        run(out=tmp_path / "out")
    monkeypatch.setattr(pipeline, "refine", None)
    assert len(packed_layers(models.load(run(out=tmp_path / "out")[0]))) == 14


def test_the_input_is_never_written(run, data, tmp_path):
    before = files_in(data / "llama")
    (tmp_path / "link").symlink_to(data / "llama")
    for out in (data / "llama", tmp_path / "link", data / "text.gz"):
        with pytest.raises(spmul.ArgumentError, match="already holds"):
            run(out=out)
    run(method="sparsegpt")
    assert files_in(data / "llama") == before


def test_skip_leaves_layers_as_they_were(run):
    out, report = run(skip=["down_proj", "layers.0.self_attn", "*.1.mlp.g*"])
    model, original = models.load(out), tiny.make("llama")
    assert len(report.kept_dense) == 7 and tuple(packed_layers(model)) == report.pruned
    for name in report.kept_dense:
        assert torch.equal(model.get_submodule(name).weight, original.get_submodule(name).weight)


def test_keep_dense_picks_the_layer_that_matters(run, tmp_path):
    model = tiny.make("llama")
    for name, parameter in model.named_parameters():
        if "proj" in name and name != "model.layers.1.self_attn.o_proj.weight":
            parameter.copy_(spmul.prune(parameter))
    _, report = run(tiny.save(model, tmp_path / "model"), method="magnitude", keep_dense=0.07)
    assert report.kept_dense == ("model.layers.1.self_attn.o_proj",)


@pytest.mark.parametrize(("dtype", "stored"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_eight_bit_layers(run, dtype, stored):
    model, wide = (models.load(run(method="wanda", dtype=name)[0]) for name in (dtype, None))
    assert {model.get_submodule(name).quantized for name in packed_layers(wide)} == {stored}
    assert 0 < tiny.error(model, wide) < 0.25


@pytest.mark.parametrize("method", ["refine", "magnitude"])
def test_four_bits(run, method, device):
    narrow, wide = (models.load(run(method=method, bits=b, dtype="float16", device=device)[0]) for b in (4, None))
    assert list(packed_layers(narrow)) == list(packed_layers(wide))
    for name in packed_layers(narrow):
        assert narrow.get_submodule(name).bits == 4
        weight = narrow.get_submodule(name).to_dense().float()
        levels = 7 * weight / weight.abs().amax(1, keepdim=True)
        assert torch.equal(levels, levels.round())
    assert tiny.error(narrow, tiny.make("llama")) < 1.15 * tiny.error(wide, tiny.make("llama"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_packing_four_bits_rounds_nothing_again(run, dtype):
    packed, dense = (
        models.load(run(method="magnitude", bits=4, dtype=dtype, format=form)[0]) for form in ("packed", "dense")
    )
    assert list(packed_layers(packed)) == list(packed_layers(dense))
    for name in packed_layers(packed):
        assert (packed.get_submodule(name).bits, dense.get_submodule(name).bits) == (4, None)
        assert torch.equal(packed.get_submodule(name).to_dense(), dense.get_submodule(name).to_dense())


@pytest.mark.parametrize("method", ["refine", "sparsegpt"])
def test_too_little_text_warns_and_gives_a_working_model(run, tmp_path, method):
    (tmp_path / "short.txt").write_text("aaaa")
    with pytest.warns(UserWarning) as caught:
        out, _ = run("gpt2", method=method, text=tmp_path / "short.txt")
    said = " ".join(str(warning.message) for warning in caught)
    assert "too little text" in said and "singular Hessian" in said
    assert tiny.logits(models.load(out)).isfinite().all()


def test_a_dead_input_and_an_odd_width(run, tmp_path):
    model = tiny.make("llama", intermediate_size=45)
    model.model.layers[0].input_layernorm.weight[3] = 0
    with pytest.warns(UserWarning, match="dead inputs in self_attn.q_proj"):
        out, report = run(tiny.save(model, tmp_path / "model"))
    assert len(report.pruned) == 14
    assert tiny.error(models.load(out), model) < 0.8


def test_a_model_that_holds_nan_is_refused(run, tmp_path):
    model = tiny.make("llama")
    model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.nan
    for method in ("refine", "magnitude"):
        with pytest.raises(spmul.ArgumentError, match="NaN"):
            run(tiny.save(model, tmp_path / "model"), method=method)


def test_without_text_a_language_model_writes_its_own(run, device):
    (first, report), (second, _) = (
        run(text=None, tokens=512, method="wanda", dtype="bfloat16", device=device) for _ in range(2)
    )
    assert report.tokens == 512
    assert files_in(first) == files_in(second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method is 'best'"),
        ({"format": "gguf"}, "format is 'gguf'"),
        ({"tokens": 0}, "tokens is 0"),
        ({"epochs": -1}, "epochs is -1"),
        ({"context": 65}, "expected 2 to 64"),
        ({"keep_dense": 1.0}, "keep_dense is 1.0"),
        ({"dtype": "int4"}, "dtype is 'int4'"),
        ({"dtype": "int8", "format": "dense"}, "format is 'dense'"),
        ({"dtype": "fp8", "bits": 4}, "bits is 4"),
        ({"dtype": "fp8_e4m3", "bits": 4}, "bits is 4"),
        ({"bits": 3}, "bits is 3"),
        ({"skip": "dwn_proj"}, "skip names 'dwn_proj'"),
        ({"skip": "layers"}, "no layer is left"),
        ({"text": "missing.txt"}, "does not exist"),
        ({"model": "missing"}, "no file or folder"),
        ({"model": "bert", "text": None}, "reads text"),
        ({"model": "vit", "images": None}, "reads images"),
    ],
)
def test_bad_options_are_named_before_anything_is_written(run, tmp_path, options, message):
    with pytest.raises(spmul.ArgumentError, match=message):
        run(**options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00", gzip.compress(b"words" * 99)[:-9]], ids=["0", "bin", "cut"])
def test_unusable_text(run, tmp_path, content):
    (path := tmp_path / ("text.gz" if content.startswith(b"\x1f") else "text")).write_bytes(content)
    with pytest.raises(spmul.Error, match=r"empty|not UTF-8"):
        run(text=path)


def test_many_dense_layers_are_counted_by_kind(command, data, tmp_path):
    said = command("prune", data / "llama", "--out", tmp_path, "--method", "magnitude", "--skip", "mlp")[1]
    assert "Left dense: 2 of model.layers.*.mlp.gate_proj, 2 of" in said


def test_ctrl_c_says_how_to_resume(command, data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("spmul.models._pruning.pipeline._round", interrupt)
    status, _, notes = command("prune", data / "llama", "-o", tmp_path, "--method", "magnitude")
    assert status == 130 and "same command" in notes
