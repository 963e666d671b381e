"""Marks, fixtures and the rule for a missing GPU: its tests are skipped, unless SPMUL_REQUIRE_GPU=1 fails them."""

import functools
import os
import sys

import numpy as np
import pytest

import spmul
from places import CUDA, CUPY, NUMPY, TORCH
from spmul._core.arrays import destination, library_named

os.environ["HF_HUB_OFFLINE"] = "1"


@functools.cache
def missing_for_gpu():
    try:
        destination(library_named("numpy"), "cuda", "torch")
    except spmul.Error as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (missing := missing_for_gpu()):
        if os.environ.get("SPMUL_REQUIRE_GPU") == "1":
            pytest.fail(f"SPMUL_REQUIRE_GPU=1, but {missing}", pytrace=False)
        pytest.skip(f"needs a GPU: {missing}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[NUMPY, TORCH, pytest.param(CUDA, marks=pytest.mark.gpu), pytest.param(CUPY, marks=pytest.mark.gpu)],
    ids="-".join,
)
def place(request):
    """Each array library, on each device that it has."""
    pytest.importorskip(request.param.framework)
    return request.param


@pytest.fixture
def machine(device):
    """One place on each device, for tests that are about the kernels rather than the arrays."""
    return CUDA if device == "cuda" else NUMPY


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def draw(device):
    """Makes random tensors on the device, the same ones in every run."""
    import torch

    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(shape, device=device, **options) / 2


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `spmul ...` in this process, and gives its exit status, stdout and stderr."""
    from spmul.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["spmul", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code or 0, *capsys.readouterr())

    return run
