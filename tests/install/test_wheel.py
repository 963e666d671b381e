"""The wheel, in a fresh environment outside the checkout."""

import shlex
import sys
from pathlib import Path

import pytest

from installing import BUILD, CONSUMER, CONSUMER_OUTPUT, ROOT, assert_demo_runs, install, run, run_consumer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("wheel")


@pytest.fixture(scope="module")
def spmul(folder):
    options = "--no-deps", "--no-build-isolation", f"-Cbuild-dir={BUILD}"
    run(sys.executable, "-m", "pip", "wheel", *options, "--wheel-dir", folder, ROOT)
    return install(folder, *folder.glob("*.whl"))


@pytest.fixture(scope="module")
def prefix(spmul, folder):
    found = Path(spmul("prefix").removesuffix("\n"))
    assert found.is_relative_to(folder)
    return found


def test_the_command_runs(spmul, tmp_path):
    """It has the GPU kernels wherever nvcc is, and must work whether or not there is a driver."""
    assert_demo_runs(spmul)
    has_cuda = ".cu.o" in (BUILD / "compile_commands.json").read_text()
    assert ("no CUDA" not in spmul("doctor")) == has_cuda
    assert "pip install 'spmul[torch]'" in spmul("bench", status=1)
    assert "uses random weights" in spmul("demo", HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "empty")


@pytest.mark.parametrize("language", ["C", "CXX"])
def test_find_package(prefix, tmp_path, language):
    assert run_consumer(tmp_path, language, f"-DCMAKE_PREFIX_PATH={prefix}") == CONSUMER_OUTPUT


def test_pkg_config(prefix, tmp_path):
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "spmul", PKG_CONFIG_PATH=prefix / "lib/pkgconfig"))
    run("cc", CONSUMER / "main.c", *flags, f"-Wl,-rpath,{prefix}/lib", "-o", tmp_path / "consumer")
    assert run(tmp_path / "consumer") == CONSUMER_OUTPUT


def test_a_program_links_to_the_dropin_by_name(spmul, tmp_path):
    dropin = Path(spmul("dropin", "--path").removesuffix("\n"))
    flags = f"-I{dropin.parent}", f"-L{dropin.parent}", "-lcusparseLt", f"-Wl,-rpath,{dropin.parent}"
    toolkit = ROOT / "compat/cusparselt/src/toolkit"  # Stands in for CUDA's cusparse.h.
    run("c++", CONSUMER / "dropin.cpp", f"-I{toolkit}", *flags, "-o", tmp_path / "consumer")
    output = run(tmp_path / "consumer", SPMUL_DROPIN_DEVICE="cpu", CUSPARSELT_LOG_LEVEL=4, LD_LIBRARY_PATH=None)
    assert f"this is spmul's drop-in, {dropin}" in output


@pytest.mark.usefixtures("spmul")
def test_vllm_finds_the_plugin(folder):
    program = """
from importlib.metadata import entry_points
(plugin,) = entry_points(group="vllm.general_plugins")
register = plugin.load()
print(plugin.name, register.__module__, register.__name__)
"""
    assert run(folder / "env/bin/python", "-c", program, cwd=folder) == "spmul spmul._vllm register\n"
