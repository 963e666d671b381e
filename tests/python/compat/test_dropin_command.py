"""`spmul dropin`, its line in `spmul doctor`, and the files that it stands on."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from spmul._bench import cusparselt
from spmul.compat import _dropin
from spmul.compat._dropin import PATH, describe_choice, environment_with_dropin, pytorchs_library

HEADER = PATH.with_name("cusparseLt.h")


def dropin(*command, **variables):
    arguments = [sys.executable, "-m", "spmul", "dropin", *map(str, command)]
    return subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_path_prints_the_file(command):
    assert command("dropin", "--path") == (0, f"{PATH}\n", "")
    assert PATH.is_file()


@pytest.mark.parametrize("arguments", [(), ("--path", "true")])
def test_it_takes_a_command_or_path(command, arguments):
    status, _, message = command("dropin", *arguments)
    assert status == 1
    assert "either a command" in message


@pytest.mark.unsanitized
def test_the_program_keeps_its_arguments_status_signals_and_preloads():
    script = 'echo "$LD_PRELOAD" "$@"; grep SigIgn /proc/$$/status; exit 42'
    done = dropin("sh", "-c", script, "sh", "--path", "--", "--help", LD_PRELOAD="libm.so.6")
    echoed, ignored = done.stdout.splitlines()
    assert (done.returncode, echoed) == (42, f"{PATH}:libm.so.6 --path -- --help")
    assert not int(ignored.split()[1], 16) & 1 << signal.SIGPIPE - 1


def test_a_missing_program_is_named():
    done = dropin("no-such-program")
    assert done.returncode == 127
    assert "cannot run 'no-such-program'" in done.stderr


@pytest.mark.unsanitized
def test_a_preload_brings_in_no_other_runtime():
    mapped = subprocess.check_output(["cat", "/proc/self/maps"], env=environment_with_dropin(os.environ), text=True)
    assert str(PATH.resolve()) in mapped
    assert not re.search("libspmul|libgomp|libcuda", mapped)


@pytest.mark.unsanitized
def test_a_folder_may_have_a_space_in_its_name(tmp_path, monkeypatch):
    (folder := tmp_path / "my files").mkdir()
    monkeypatch.setattr(_dropin, "PATH", Path(shutil.copy(PATH, folder)))
    mapped = subprocess.check_output(["cat", "/proc/self/maps"], env=environment_with_dropin(os.environ), text=True)
    assert str(folder) in mapped


def test_a_copy_finds_spmul_beside_it_or_by_the_loader_or_says_that_it_cannot(tmp_path):
    script = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).cusparseLtInit(ctypes.create_string_buffer(512)))"
    arguments = [sys.executable, "-S", "-c", script, shutil.copy(PATH, tmp_path)]
    alone = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert alone.returncode == 1
    assert "cannot load spmul: libspmul.so.0" in alone.stderr
    subprocess.run(arguments, env=os.environ | {"LD_LIBRARY_PATH": str(PATH.parent.parent)}, check=True)
    (tmp_path / "libspmul.so.0").symlink_to(PATH.parent.parent / "libspmul.so.0")
    subprocess.run(arguments, check=True)


@pytest.mark.parametrize("folder", ["cusparselt", "cu13"])
def test_nvidias_wheel_is_found_in_either_layout(tmp_path, monkeypatch, folder):
    library = tmp_path / "nvidia" / folder / "lib" / PATH.name
    library.parent.mkdir(parents=True)
    library.touch()
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert pytorchs_library() == library


@pytest.mark.parametrize(("number", "shown"), [(602, "0.6.2"), (801, "0.8.1"), (1000, "0.10.0")])
def test_nvidias_version_is_shown_as_nvidia_names_it(monkeypatch, number, shown):
    monkeypatch.setattr("torch.backends.cusparselt.is_available", lambda: True)
    monkeypatch.setattr("torch.backends.cusparselt.version", lambda: number)
    assert cusparselt.version() == shown


@pytest.mark.unsanitized
def test_doctor_says_which_library_would_load(monkeypatch, command):
    for variable in "LD_PRELOAD", "LD_LIBRARY_PATH":
        monkeypatch.delenv(variable, raising=False)
    plain = describe_choice()
    assert str(PATH) not in plain
    assert (f"PyTorch would load NVIDIA's, {pytorchs_library()}" in plain) == bool(pytorchs_library())
    monkeypatch.setenv("LD_LIBRARY_PATH", str(PATH.parent))
    assert re.search(f"programs? would load spmul's, {re.escape(str(PATH))}", describe_choice())
    monkeypatch.setenv("LD_PRELOAD", str(PATH))
    assert describe_choice().startswith(f"every process would load spmul's, {PATH}")
    assert re.search("cuSPARSELt +every process would load", command("doctor")[1])


def test_the_library_exports_the_31_functions_of_the_header_and_nothing_else():
    declared = set(re.findall(r"\b(cusparseLt\w+)\(", HEADER.read_text()))
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", PATH], text=True)
    assert len(declared) == 31
    assert set(exported.split()) == declared


@pytest.mark.parametrize("language", [("c", "-std=c99"), ("c++", "-std=c++11")], ids=lambda pair: pair[0])
@pytest.mark.unsanitized
def test_a_program_builds_with_the_header(tmp_path, language):
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1] / "include"
    if not (toolkit / "cusparse.h").exists():
        pytest.skip("needs the CUDA toolkit's cusparse.h")
    source = """
        #include <cusparseLt.h>
        int main(void) {
          cusparseLtHandle_t handle;
          int version = 0;
          cusparseLtInit(&handle);
          return cusparseLtGetVersion(&handle, &version) || version != CUSPARSELT_VERSION || sizeof(handle) != 512;
        }"""
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-isystem", toolkit, "-I", HEADER.parent]
    build = ["cc", *flags, "-x", *language, "-", "-x", "none", PATH, "-o", tmp_path / "program"]
    subprocess.run(build, input=source, text=True, check=True)
    subprocess.run([tmp_path / "program"], env=environment_with_dropin(os.environ), check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("writer", [{}, {"SPMUL_DROPIN_WRITER": "pytorch"}], ids=["default", "pytorch"])
def test_an_unchanged_pytorch_program_runs_on_spmul(writer):
    done = dropin(sys.executable, Path(__file__).with_name("pytorch_client.py"), CUSPARSELT_LOG_LEVEL="2", **writer)
    assert ("was not compressed by this library" in done.stdout) == (not writer)
    assert done.returncode == 0, done.stderr
    assert str(PATH) in done.stdout.splitlines()
    assert re.search(r"\[spmul\]\[\d+\]\[Trace\]\[cusparseLtMatmul\]", done.stdout)
