"""The suites of `spmul bench` that race whole layers and quantized weights."""

import pytest


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_the_benchmark_races_a_block(command, device, dtype):
    options = ["--layer", "512x256", "--tokens", 3, "--dtype", dtype, "--device", device, "--seconds", 0.001]
    status, out, errors = command("bench", "mlp", *options)
    assert (status, errors) == (0, "")
    assert "dense" in out


def test_the_benchmark_races_layers_as_models_run_them(command, device):
    suites = ["encoder", "gated", "unaligned", "fp32", "training", "model"]
    options = ["--layer", "128x64", "--tokens", 1024, "--device", device, "--seconds", 0.001]
    status, out, errors = command("bench", *suites, *options, "--dtype", "fp32" if device == "cpu" else "bf16")
    assert (status, errors) == (0, "")
    assert out.count("speed-up") == len(suites) and "residual" in out and "compiled" in out
    assert "takes float16" in command("bench", "gated", *options, "--dtype", "int8")[2]


def test_bench_races_dense_and_int4(command, device):
    options = ("--seconds", 0.001, "--layer", "64x256", "--tokens", 3, "--device", device)
    status, out, _ = command("bench", "decode4", *options)
    assert status == 0
    assert "int4" in out
