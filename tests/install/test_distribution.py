"""Each way to get spmul, into a fresh environment outside the checkout. Most build it anew, so they take minutes."""

import os
import sys
from pathlib import Path

import pytest

from installing import BUILD, CONSUMER_OUTPUT, ROOT, run, run_consumer


@pytest.fixture(scope="module")
def without_nvcc(tmp_path_factory):
    """Variables that hide the CUDA toolkit. A folder on PATH that holds nvcc gives way to a copy that does not."""
    folders = []
    for folder in map(Path, os.environ["PATH"].split(":")):
        if (folder / "nvcc").exists():
            programs, folder = folder.iterdir(), tmp_path_factory.mktemp("bin")
            for program in (each for each in programs if each.name != "nvcc"):
                (folder / program.name).symlink_to(program)
        folders.append(str(folder))
    return {"PATH": ":".join(folders), "CUDACXX": None, "CUDA_PATH": None}


def install(folder, requirement, **variables):
    """Gives a function that runs the installed command."""
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", requirement, cwd=folder, **variables)
    return lambda *arguments, **options: run(folder / "env/bin/spmul", *arguments, cwd=folder, COLUMNS=200, **options)


def assert_demo_runs(spmul):
    output = spmul("demo")
    assert "mlp.c_fc" in output and "compressed" in output
    assert "PyTorch is missing" in output and "spmul[torch]" in output


def test_the_wheel(tmp_path):
    """It has the GPU kernels wherever nvcc is, and must work whether or not there is a driver."""
    options = "--no-deps", "--no-build-isolation", f"-Cbuild-dir={BUILD}"
    run(sys.executable, "-m", "pip", "wheel", *options, "--wheel-dir", tmp_path, ROOT)
    spmul = install(tmp_path, *tmp_path.glob("*.whl"))
    assert_demo_runs(spmul)
    has_cuda = ".cu.o" in (BUILD / "compile_commands.json").read_text()
    assert ("no CUDA" not in spmul("doctor")) == has_cuda
    assert "pip install 'spmul[torch]'" in spmul("bench", status=1)
    assert "Using random weights" in spmul("demo", HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "empty")


def test_the_sdist_without_nvcc(tmp_path, without_nvcc):
    program = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", program, tmp_path, cwd=ROOT)
    spmul = install(tmp_path, *tmp_path.glob("*.tar.gz"), **without_nvcc)
    assert_demo_runs(spmul)
    assert "without CUDA" in spmul("demo", "--device", "cuda", status=1)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_without_nvcc(tmp_path, without_nvcc):
    assert_demo_runs(install(tmp_path, f"git+{ROOT.as_uri()}", **without_nvcc))


@pytest.mark.parametrize("language", ["C", "CXX"])
def test_add_subdirectory(tmp_path, language):
    assert run_consumer(tmp_path, language, f"-DSPMUL_SOURCE={ROOT}", "-DSPMUL_CUDA=OFF") == CONSUMER_OUTPUT
