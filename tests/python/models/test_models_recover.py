"""`recover` as a user meets it."""

import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import spmul
import tiny_models as tiny
from packed_models import files_in, packed_layers
from spmul import models
from spmul.models._recovery import budget, distiller, training
from spmul.models._recovery.optimizer import Optimizer

LINES = tiny.text(2, lines=60).splitlines()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recover")
    (folder / "text.txt").write_text("\n".join(LINES))
    for family in ("llama", "bert"):
        tiny.save(tiny.make(family), folder / family)
        models.prune(folder / family, folder / f"{family}-2-4", method="magnitude", device="cpu")
    return folder


def recover(model, out, **options):
    return models.recover(model, out, **{"tokens": 6000, "device": "cpu"} | options)


def packed(folder):
    return packed_layers(models.load(folder))


def divergence(folder, original):
    ours, theirs = (tiny.logits(model).log_softmax(-1) for model in (models.load(folder, dtype="float32"), original))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def test_a_language_model_recovers_with_no_text(data, tmp_path, device):
    before, told = files_in(data / "llama-2-4"), []
    report = recover(
        data / "llama-2-4", tmp_path, tokens=20000, device=device, progress=lambda *said: told.append(said)
    )
    assert report.after < 0.75 * report.before and 0 < report.written < report.tokens <= 20000
    assert divergence(tmp_path, tiny.make("llama")) < 0.8 * divergence(data / "llama-2-4", tiny.make("llama"))
    assert [value for *_, value in told if value is not None] == [value for _, value in report.curve]
    assert {stage for stage, *_ in told} == {"writing", "training"}

    old, new = packed(data / "llama-2-4"), packed(tmp_path)
    assert old.keys() == new.keys() and len(new) == 14
    assert any(not torch.equal(old[name].to_dense() != 0, new[name].to_dense() != 0) for name in old)
    assert files_in(data / "llama-2-4") == before and files_in(tmp_path).keys() == before.keys() | {"recovery.png"}
    assert json.loads((tmp_path / "spmul.json").read_text())["original"] == str(data / "llama")


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"dtype": "int8"}), ("qwen2", {"dtype": "fp8"}), ("gpt2", {"bits": 4, "dtype": "bfloat16"})],
)
def test_a_quantized_model_keeps_its_form_and_is_saved_as_it_was_measured(
    family, options, tmp_path, monkeypatch, device
):
    dense, skipped = tiny.save(tiny.make(family), tmp_path / "dense"), "0.mlp"
    models.prune(dense, tmp_path / "a", method="magnitude", skip=skipped, tokens=256, device="cpu", **options)
    held_out, measure = [], distiller.Distiller.measure
    monkeypatch.setattr(distiller.Distiller, "measure", lambda self, rows: held_out.append(rows) or measure(self, rows))
    report = recover(tmp_path / "a", tmp_path / "b", text=LINES, device=device)
    assert report.after < report.before

    def forms(folder):
        return {name: (layer.quantized, layer.bits, layer.group_size) for name, layer in packed(folder).items()}

    assert forms(tmp_path / "b") == forms(tmp_path / "a") and not any(skipped in name for name in forms(tmp_path / "b"))
    monkeypatch.setattr(tiny, "inputs", lambda _: torch.cat([batch["input_ids"] for batch in held_out[0]]))
    for folder, reported in (("a", report.before), ("b", report.after)):
        assert divergence(tmp_path / folder, tiny.make(family)) == pytest.approx(reported, rel=0.02)


def test_a_dense_folder_stays_dense_and_keeps_its_4_bit_levels(data, tmp_path):
    models.prune(data / "llama", tmp_path / "a", method="magnitude", bits=4, format="dense", tokens=256, device="cpu")
    report = recover(tmp_path / "a", tmp_path / "b")
    assert report.after < report.before and "quantization_config" not in (tmp_path / "b/config.json").read_text()
    assert all(len(row.unique()) <= 15 for layer in packed(tmp_path / "b").values() for row in layer.to_dense())


def test_encoders_and_vision_models_follow_their_teachers(tmp_path, device):
    (tmp_path / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(24, 32, 32, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.png")
    for name, model, given in (
        ("embedder", tiny.make("bert").bert, {"text": LINES}),
        ("vit", tiny.make("vit"), {"images": tmp_path / "images"}),
    ):
        models.prune(tiny.save(model, tmp_path / name), tmp_path / f"{name}-a", method="magnitude", device="cpu")
        report = recover(tmp_path / f"{name}-a", tmp_path / f"{name}-b", tokens=10000, device=device, **given)
        before, after = (tiny.error(models.load(tmp_path / f"{name}-{end}"), model) for end in "ab")
        assert report.after < report.before and report.written == 0 and after < 0.9 * before


def test_a_teacher_of_another_shape(data, tmp_path):
    teacher = tiny.save(tiny.make("gpt2", n_embd=16, n_layer=1), tmp_path / "teacher")
    report = recover(data / "llama-2-4", tmp_path / "out", teacher=teacher, format="dense")
    assert report.after < report.before and len(packed(tmp_path / "out")) == 14


def test_a_run_that_does_harm_hands_back_its_input(data, tmp_path):
    shutil.copytree(data / "llama-2-4", tmp_path / "teacher")
    with pytest.warns(UserWarning, match="written unchanged"):
        report = recover(data / "llama-2-4", tmp_path / "out", teacher=tmp_path / "teacher", learning_rate=0.003)
    assert report.after == report.before < report.curve[-1][1]
    assert files_in(tmp_path / "out")["model.safetensors"] == files_in(data / "llama-2-4")["model.safetensors"]


def test_the_best_weights_are_kept_and_not_the_last(data, tmp_path, monkeypatch):
    step = Optimizer.step
    monkeypatch.setattr(
        Optimizer, "step", lambda self, rate, at, **move: step(self, 0.2 if at > 11 else rate, at, **move)
    )
    report = recover(data / "llama-2-4", tmp_path)
    assert report.after < 0.9 * min(report.before, report.curve[-1][1])
    assert divergence(tmp_path, tiny.make("llama")) < divergence(data / "llama-2-4", tiny.make("llama"))


@pytest.fixture(scope="module")
def unbroken(data):
    return recover(data / "llama-2-4", data / "unbroken", text=LINES)


@pytest.mark.parametrize(
    ("fault", "error", "remedy"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (torch.OutOfMemoryError(), spmul.OutOfMemoryError, "smaller --batch"),
        (None, spmul.Error, "diverged at step 10.*--learning-rate 0.004"),
    ],
)
def test_a_broken_run_resumes_to_the_same_bits(data, unbroken, tmp_path, monkeypatch, fault, error, remedy):
    one_pass, calls = distiller.Distiller._pass, iter(range(100))

    def failing(*arguments):
        if next(calls) < 10:
            return one_pass(*arguments)
        if fault is None:
            return math.nan
        raise fault

    with monkeypatch.context() as patch, pytest.raises(error, match=remedy):
        patch.setattr(distiller.Distiller, "_pass", failing)
        recover(data / "llama-2-4", tmp_path, text=LINES)
    assert [path.name for path in tmp_path.iterdir()] == ["unfinished"]
    with pytest.raises(spmul.ArgumentError, match="differs in data"):
        recover(data / "llama-2-4", tmp_path, text=LINES[1:])
    told = []
    report = recover(data / "llama-2-4", tmp_path, text=LINES, progress=lambda *said: told.append(said))
    assert told[0][0] == "training" and told[0][1] > 0 and report.curve == unbroken.curve
    assert files_in(tmp_path) == files_in(data / "unbroken")


def test_a_large_learning_rate_is_called_divergence(data, tmp_path):
    with pytest.raises(spmul.Error, match="divergence rose from"):
        recover(data / "llama-2-4", tmp_path, learning_rate=100)


def test_a_full_device_gets_smaller_passes_with_the_same_result(data, unbroken, tmp_path, monkeypatch):
    one_pass = distiller.Distiller._pass

    def cramped(self, *arguments):
        divergence = one_pass(self, *arguments)
        if not self._recomputes:
            raise torch.OutOfMemoryError
        return divergence

    monkeypatch.setattr(distiller.Distiller, "_pass", cramped)
    assert recover(data / "llama-2-4", tmp_path, text=LINES).after == pytest.approx(unbroken.after, rel=1e-3)


def test_minutes_cover_writing_and_training(data, tmp_path, monkeypatch):
    now = [0.0]

    def tick(stage, *_):
        now[0] += 0.1 if stage == "writing" else 2

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(budget, "_THREAD_FLOPS", 1e8)
    report = recover(data / "llama-2-4", tmp_path, tokens=None, minutes=1, progress=tick)
    assert 50 < now[0] <= 60 and report.written > 0 and report.after < report.before


def test_two_processes_train_as_one_does(data, tmp_path):
    options = ["--text", data / "text.txt", "--tokens", 4000, "--context", 32, "--batch", 16]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "--no-python"]
    script = f"""
import atexit, spmul.cli, spmul.models, torch.distributed
torch.distributed.init_process_group("gloo")
atexit.register(torch.distributed.destroy_process_group)  # Gloo's threads may abort a Python that is shutting down.
spmul.models.recover({str(data / "llama-2-4")!r}, {str(tmp_path / "llama")!r}, tokens=4000, device="cpu")
spmul.cli.main()
"""
    arguments = ["recover", data / "bert-2-4", "--out", tmp_path / "two", "--device", "cpu", *options]
    command = list(map(str, [*launch, sys.executable, "-c", script, *arguments]))
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 0 and done.stdout.count("Wrote") == 1, done.stderr
    assert divergence(tmp_path / "llama", tiny.make("llama")) < divergence(data / "llama-2-4", tiny.make("llama"))

    recover(data / "bert-2-4", tmp_path / "one", text=data / "text.txt", tokens=4000, context=32)
    start, one, two = (packed(folder) for folder in (data / "bert-2-4", tmp_path / "one", tmp_path / "two"))
    for name, layer in one.items():
        trained = layer.to_dense()
        assert (two[name].to_dense() - trained).norm() < 0.02 * (start[name].to_dense() - trained).norm()


@pytest.mark.gpu
def test_a_compiled_step_learns_as_a_plain_one_does(data, tmp_path, monkeypatch):
    plain = recover(data / "llama-2-4", tmp_path / "plain", device="cuda")
    monkeypatch.setattr(training, "_SECONDS_WORTH_COMPILING", 0)
    assert recover(data / "llama-2-4", tmp_path / "compiled", device="cuda").after == pytest.approx(
        plain.after, rel=0.05
    )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("llama-2-4", {"minutes": 1}, "at most one of them"),
        ("llama-2-4", {"tokens": None, "minutes": math.nan}, "minutes is nan"),
        ("llama-2-4", {"learning_rate": 0}, "learning_rate is 0"),
        ("llama-2-4", {"format": "gguf"}, "format is 'gguf'"),
        ("llama-2-4", {"plot": "curve.doc"}, "plot's ending"),
        ("llama-2-4", {"context": 65}, "context is 65"),
        ("llama-2-4", {"images": "."}, "no images"),
        ("llama-2-4", {"teacher": "bert"}, "teacher is a Bert"),
        ("llama-2-4", {"teacher": "llama-2-4"}, "itself"),
        ("llama", {}, "--teacher"),
        ("llama", {"teacher": "llama-2-4"}, "no 2:4 layer"),
        ("bert-2-4", {}, "reads text"),
        ("bert-2-4", {"text": ["one", "one"]}, "one line"),
    ],
)
def test_bad_requests_write_nothing(data, tmp_path, monkeypatch, model, options, message):
    monkeypatch.chdir(data)
    with pytest.raises(spmul.ArgumentError, match=message):
        recover(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_input_is_never_the_output(data, tmp_path):
    model = shutil.copytree(data / "llama-2-4", tmp_path / "model")
    for out in (model, model / "inner", data / "llama"):
        with pytest.raises(spmul.ArgumentError, match="out is"):
            recover(model, out)
    assert files_in(model) == files_in(data / "llama-2-4")


def test_the_command(command, data, tmp_path):
    options = ("--tokens", 4000, "--plot", tmp_path / "curve.svg", "--device", "cpu")
    status, said, notes = command("recover", data / "llama-2-4", "--out", tmp_path / "out", *options)
    assert status == 0 and "####" in said and "went from" in said and "divergence" in notes
    assert "Divergence from the teacher" in (tmp_path / "curve.svg").read_text()


def test_a_recovered_model_that_is_read_only_can_be_recovered_again(data, unbroken, tmp_path):
    for path in shutil.copytree(data / "unbroken", tmp_path / "model").iterdir():
        path.chmod(0o444)
    recover(tmp_path / "model", tmp_path / "out", tokens=2000, plot=tmp_path / "out/curve.svg")
    assert files_in(tmp_path / "out")["recovery.png"] != files_in(tmp_path / "model")["recovery.png"]


def test_the_teacher_becomes_the_original_of_a_model_that_had_none(data, tmp_path):
    models.prune(tiny.make("llama"), tmp_path / "a", tokenizer=tiny.tokenizer(), method="magnitude", device="cpu")
    recover(tmp_path / "a", tmp_path / "b", teacher=data / "llama", tokens=2000)
    assert json.loads((tmp_path / "b/spmul.json").read_text())["original"] == str(data / "llama")
