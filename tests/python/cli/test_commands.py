"""spmul demo, bench, tune and doctor, and how any command ends."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import spmul
from spmul._bench import plot, report, timing
from spmul._bench.demo import layers
from spmul._bench.suite import Point
from spmul._core.machine import build_info

QUICK = "--seconds", 0.001, "--layer", "64x128"


@pytest.fixture(autouse=True)
def few_copies(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)


@pytest.fixture
def checkpoint(tmp_path, rng):
    shapes = {"embed_tokens.weight": (50, 32), "norm.weight": (32,)}
    shapes |= {f"layers.{block}.mlp.up_proj.weight": (96, 32) for block in range(2)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


@pytest.fixture
def wrong_products(monkeypatch):
    linear = spmul.linear
    monkeypatch.setattr(spmul, "linear", lambda *arguments, **options: -linear(*arguments, **options))


def test_demo_runs_a_checkpoints_linear_layers(command, checkpoint, device):
    status, out, _ = command("demo", checkpoint, "--device", device, "--tokens", 3)
    assert status == 0
    assert ["mlp.up_proj", "96x32", "2"] in [line.split()[:3] for line in out.splitlines()]
    assert "embed" not in out


def test_demo_knows_that_gpt2_stores_its_weights_transposed(command, checkpoint):
    (checkpoint / "config.json").write_text('{"model_type": "gpt2"}')
    assert "32x96" in command("demo", checkpoint)[1]


def test_demo_does_not_take_packed_weights_for_dense_ones(command):
    status, _, err = command("demo", Path(__file__).parents[1] / "data/version-2-folders/conv1d")
    assert status == 1 and "no dense linear layer" in err


def test_a_gpu_that_only_pytorch_can_use_is_not_passed_over_in_silence(command, monkeypatch):
    if build_info().cuda_devices:
        pytest.skip("spmul can use this GPU")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    status, _, err = command("tune", "8x8", "--tokens", 1)
    assert status == 0 and "Running on the CPU, although there is a GPU" in err


def test_demo_without_a_network_says_so(command, monkeypatch):
    monkeypatch.setattr(layers, "_DISTILGPT2", {"mlp.c_fc": (32, 16)})
    status, out, err = command("demo", "spmul-tests/not-in-the-cache")
    assert status == 0 and "No network" in err and "random weights" in out


def test_demo_without_pytorch_names_the_extra(checkpoint):
    program = "import sys; sys.modules['torch'] = None; from spmul.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "demo", checkpoint], capture_output=True, text=True)
    assert done.returncode == 0 and "spmul[torch]" in done.stderr and "on CPU" in done.stdout


def test_bench_gives_a_table_json_and_a_plot(command, tmp_path, device):
    files = "--out", tmp_path / "out.json", "--plot", tmp_path / "out.png"
    suites = "decode", "eager", "decode8", "compress", "sweep"
    status, out, _ = command("bench", *suites, *QUICK, "--tokens", 3, "--tokens", 32, "--device", device, *files)
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert status == 0 and "bfloat16 64x128 n=3" in out
    assert {row["suite"] for row in rows} == set(suites)
    assert rows[0]["speedups"]["dense"] == rows[0]["microseconds"]["dense"] / rows[0]["microseconds"]["spmul"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweeps_curve_adds_the_layers_times():
    times = {Point("m", "a", 1): (1, 4), Point("m", "b", 1): (3, 2), Point("m", "a", 2): (2, 1)}
    sweep = {at: report.Result("", "", {"spmul": ours, "dense": dense}) for at, (ours, dense) in times.items()}
    sweep[Point("m", "b", 2)] = report.Result("", "", {}, error="failed")
    assert plot.speedup_curve(sweep, "spmul") == {1: 1.5}


@pytest.mark.usefixtures("wrong_products")
def test_a_wrong_product_fails_each_command(command, checkpoint):
    status, out, err = command("bench", "decode", *QUICK, "--tokens", 2, "--no-cusparselt")
    assert status == 1 and "failed" in out and "results are wrong" in err
    assert command("demo", checkpoint)[0] == 1
    status, out, _ = command("doctor")
    assert status == 1 and "WRONG RESULT" in out


def test_tune_saves_plans_that_load(command, tmp_path, device):
    status, out, _ = command("tune", "64x128", "96x64", "--tokens", 5, "--device", device, "-o", tmp_path / "plans")
    plans = json.loads((tmp_path / "plans").read_text())
    assert status == 0 and "96x64" in out and ("geometric mean" in out) == (device == "cuda")
    assert [(each["shape"], each["tokens"]) for each in plans] == [([64, 128], 5), ([96, 64], 5)]
    assert spmul.Plan.from_json(plans[0]["plan"]).to_json() == plans[0]["plan"]


def test_prefix_names_the_folder_to_build_against(command):
    status, out, _ = command("prefix")
    prefix = Path(out.removesuffix("\n"))
    assert status == 0
    assert (prefix / "include/spmul/spmul.h").exists() and (prefix / "lib/cmake/spmul/spmulConfig.cmake").exists()


def test_doctor_tries_each_device(command, device):
    status, out, _ = command("doctor")
    assert status == 0 and spmul.__version__ in out
    assert any(line.split()[0].startswith(device) and "right, by" in line for line in out.splitlines() if line.strip())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "./nowhere"], "no file or folder"),
        (["demo", "."], "no .safetensors"),
        (["demo", "--dtype", "int8"], "'float16'"),
        (["bench", "everything"], "'decode'"),
        (["bench", "--layer", "4096"], "OUTxIN"),
        (["bench", "--plot", "plot.gif"], "'.png'"),
        (["bench", "--out", "nowhere/out.json"], "cannot write"),
        (["tune", "8x8", "--dtype", "fp64"], "fp64"),
        (["tune", "999999999x999999999", "--device", "cpu"], "allocate"),
    ],
)
def test_a_mistake_gets_one_line(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, _, err = command(*arguments)
    assert status == 1 and "Traceback" not in err
    assert err.splitlines()[-1].startswith("error: ") and message in err.splitlines()[-1]


def test_ctrl_c_stops_a_command_and_keeps_what_it_measured(tmp_path):
    arguments = "compress", "decode", "--layer", "64x64", "--seconds", "0.02", *["--tokens", "1"] * 1000
    with subprocess.Popen(
        [sys.executable, "-um", "spmul", "bench", *arguments, "--device", "cpu", "--out", tmp_path / "out.json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits SIG_IGN.
    ) as process:
        next(line for line in process.stdout if "speed-up" in line)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["suite"] == "compress"
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_a_read_only_output_is_refused_before_the_work(command, tmp_path, monkeypatch):
    (out := tmp_path / "plans.json").write_text("kept")
    out.chmod(0o444)
    monkeypatch.setattr("spmul.tune", None)
    status, _, message = command("tune", "64x64", "--out", out)
    assert (status, out.read_text()) == (1, "kept")
    assert "read-only" in message
