"""The library as `cmake --install` leaves it."""

import re
import shlex

import pytest

from installing import BUILD, CMAKE, CONSUMER, CONSUMER_OUTPUT, run, run_consumer


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    run(CMAKE, "--install", BUILD, "--strip", "--prefix", folder / "installed")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    (found,) = prefix.glob("lib*/libspmul.so")
    return found


@pytest.mark.parametrize("language", ["C", "CXX"])
def test_find_package(prefix, tmp_path, language):
    assert run_consumer(tmp_path, language, f"-DCMAKE_PREFIX_PATH={prefix}") == CONSUMER_OUTPUT


@pytest.mark.parametrize(("compiler", "source"), [("cc -std=c99", "main.c"), ("c++ -std=c++20", "main.cpp")])
def test_pkg_config(library, tmp_path, compiler, source):
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "spmul", PKG_CONFIG_PATH=library.parent / "pkgconfig"))
    strict = "-Wall", "-Wextra", "-Wpedantic", "-Werror"
    run(*compiler.split(), *strict, CONSUMER / source, *flags, "-o", tmp_path / "consumer")
    assert run(tmp_path / "consumer", LD_LIBRARY_PATH=library.parent) == CONSUMER_OUTPUT


def test_the_exports_are_the_headers_functions(prefix, library):
    headers = "".join(path.read_text() for path in prefix.glob("include/spmul/*.h"))
    declared = set(re.findall(r"^SPMUL_API [^(]*?(\w+)\(", headers, re.MULTILINE))
    assert set(run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library).split()) == declared


def test_the_library_has_a_soname_and_loads_without_cuda(library):
    dynamic = run("readelf", "--dynamic", library, LC_ALL="C")
    assert "soname: [libspmul.so.0]" in dynamic
    assert not re.findall(r"\[lib(?:cu|nv|torch).*\]", dynamic)


def test_the_stripped_library_is_under_25_megabytes(library):
    assert library.stat().st_size < 25e6
