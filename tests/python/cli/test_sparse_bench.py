"""The general sparse suites of `spmul bench`."""

import json

import pytest

import spmul
from spmul._bench import general

SUITES = ["spmv", "spmm", "spgemm", "integers", "first-call", "repeat", "sddmm", "edges"]


@pytest.fixture(autouse=True)
def small_matrices(monkeypatch):
    monkeypatch.setattr(general, "ROWS", {"cpu": [64], "cuda": [64]})


def test_each_suite_races_its_rivals(command, device, tmp_path):
    assert command("bench", *SUITES, "--seconds", 0.001, "--device", device, "-o", tmp_path / "b.json")[0] == 0
    rivals = {row["suite"]: set(row["speedups"]) for row in json.loads((tmp_path / "b.json").read_text())["results"]}
    peers = {"PyTorch", "SciPy"} if device == "cpu" else {"PyTorch"}
    assert [rivals[suite] for suite in SUITES[:5]] == [peers, peers, peers, {"spmul fp32"}, {"a later call", *peers}]
    assert [rivals[suite] for suite in SUITES[5:]] == [{"a first product"}, {"PyTorch"}, {"PyTorch"}]


def test_a_weight_with_no_pattern_races_dense(command, device, tmp_path):
    words = ["--layer", "24x40", "--tokens", 3, "--seconds", 0.001, "--device", device, "-o", tmp_path / "b.json"]
    assert command("bench", "unstructured-few", "unstructured-many", *words)[0] == 0
    assert [set(row["speedups"]) for row in json.loads((tmp_path / "b.json").read_text())["results"]] == [{"dense"}] * 6


def test_other_types_can_be_raced(command):
    types = [word for name in ("bf16", "int8", "complex128") for word in ("--dtype", name)]
    assert command("bench", "spmv", "spgemm", *types, "--seconds", 0.001, "--device", "cpu")[0] == 0


def test_a_wrong_product_is_not_timed(command, monkeypatch):
    monkeypatch.setattr(spmul.SparseMatrix, "__matmul__", lambda a, b: spmul.matmul(a, b, alpha=2))
    status, _, errors = command("bench", "spmv", "spgemm", "--seconds", 0.001, "--device", "cpu")
    assert (status, errors.count("results are wrong")) == (1, 6)
