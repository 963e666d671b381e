"""Each way to get spmul from source, outside the checkout. They build it anew, so they take minutes."""

import os
import sys
from pathlib import Path

import pytest

from installing import CONSUMER_OUTPUT, ROOT, assert_demo_runs, install, run, run_consumer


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
