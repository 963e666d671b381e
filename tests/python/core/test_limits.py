"""Sizes past a limit, too little memory and a full disk. The system sets each cap, on a process of its own."""

import errno
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import scipy.sparse as sp

TOO_LARGE = 2**31 - 1023

PRELUDE = f"""
import os, re, resource, signal, sys
import numpy as np, scipy.io, scipy.sparse as sp, spmul

TOO_LARGE = {TOO_LARGE}
w, a = spmul.compress(np.eye(8, dtype="f4")), spmul.as_sparse(np.eye(8, dtype="f4"))

def ones(*shape, dtype="f4"):
    return np.broadcast_to(np.ones((), dtype), shape)

def attempt(call):
    try:
        eval(call)
        print("no error")
    except spmul.Error as error:
        print(type(error).__name__, *str(error).split())
    assert (w @ ones(8, 2) == 1).all() and (a @ ones(8, 2) == 1).all()

def cap_memory_and_time():
    used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20), resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.chdir(os.environ["FOLDER"])
"""


def run(folder, program, *arguments):
    command = [sys.executable, "-B", "-c", PRELUDE + textwrap.dedent(program), *map(str, arguments)]
    # Each thread takes address space, of which the cap leaves little.
    environment = os.environ | {"FOLDER": str(folder), "OMP_NUM_THREADS": "2"}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)


def errors_under_a_cap(folder, *calls):
    """The error of each call. After each, the next products must work."""
    done = run(folder, "cap_memory_and_time()\nfor call in sys.argv[1:]: attempt(call)", *calls)
    assert done.returncode == 0
    return dict(zip(calls, done.stdout.splitlines(), strict=True))


@pytest.mark.unsanitized
def test_a_size_past_the_limit_is_refused_without_memory_or_time(tmp_path):
    (tmp_path / "sparse.mtx").write_text(f"%%MatrixMarket matrix coordinate real general\n{TOO_LARGE} 8 0\n")
    (tmp_path / "dense.mtx").write_text(f"%%MatrixMarket matrix array real general\n{2**62} 0\n")
    sp.save_npz(tmp_path / "band.npz", sp.dia_array(([[1.0]], [0]), shape=(TOO_LARGE, TOO_LARGE)))
    errors = errors_under_a_cap(
        tmp_path,
        *(f"spmul.{call}(ones(TOO_LARGE, 8))" for call in ("prune", "is_pruned", "compress", "as_sparse")),
        "spmul.quantize(ones(8, TOO_LARGE, dtype='f2'))",
        "spmul.linear(ones(TOO_LARGE, 8), spmul.compress(ones(0, 8)))",
        "spmul.grouped_linear(ones(TOO_LARGE, 8), spmul.compress(ones(1, 0, 8)), np.array([1]))",
        "spmul.sddmm(a, ones(8, TOO_LARGE), ones(TOO_LARGE, 8))",
        *(f"spmul.matmul(sp.{layout}_array((0, TOO_LARGE)), ones(TOO_LARGE, 1))" for layout in ("csr", "coo")),
        "spmul.matmul(spmul.as_sparse(ones(0, 8)), ones(8, TOO_LARGE), semiring='min_plus')",
        *(f"spmul.as_sparse(sp.{layout}_array((TOO_LARGE, 8)))" for layout in ("coo", "csc", "dok", "dia")),
        *(f"spmul.read_matrix('{name}')" for name in ("sparse.mtx", "dense.mtx", "band.npz")),
    )
    assert {call: text for call, text in errors.items() if f"0 to {TOO_LARGE - 1}" not in text} == {}


@pytest.mark.unsanitized
def test_running_out_of_memory_is_an_ordinary_error_and_writes_nothing(tmp_path):
    header = b'{"x":{"dtype":"U8","shape":[1073741824],"data_offsets":[0,1073741824]}}'
    with (tmp_path / "large.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 2**30)  # A hole, which takes no disk.
    (tmp_path / "tall.mtx").write_text(f"%%MatrixMarket matrix coordinate real general\n{2**30} 8 0\n")
    errors = errors_under_a_cap(
        tmp_path,
        *(f"spmul.{call}(ones(2**14, 2**14))" for call in ("prune", "compress", "as_sparse")),
        "w @ ones(8, 2**26)",
        "a @ ones(8, 2**26)",
        "spmul.as_sparse(ones(2**13, 1)) @ spmul.as_sparse(ones(1, 2**13))",
        "spmul.load('large.safetensors')",
        "spmul.read_matrix('tall.mtx')",
        "spmul.save('new.safetensors', {'x': ones(2**14, 2**14)})",
        "spmul.write_matrix('new.mtx', ones(2**14, 2**14))",
        "spmul.write_matrix('new.npy', sp.coo_array((2**14, 2**14)))",
    )
    assert {call: text for call, text in errors.items() if not text.startswith("OutOfMemoryError")} == {}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["large.safetensors", "tall.mtx"]


WRITE = """
def write(name):
    x = np.arange(3000.0).reshape(-1, 4)
    spmul.save(name, {"w": w, "x": x}) if name.endswith("safetensors") else spmul.write_matrix(name, x)
"""
NAMES = ["m.safetensors", "m.mtx", "m.mtx.gz", "m.npz", "m.npy"]


@pytest.mark.parametrize("name", NAMES)
def test_a_disk_that_fills_at_any_point_leaves_the_old_file(tmp_path, name):
    (tmp_path / name).write_bytes(b"old")
    program = """
        write("whole." + sys.argv[1])
        size = os.path.getsize("whole." + sys.argv[1])
        os.remove("whole." + sys.argv[1])
        for room in (0, size // 2, size - 1):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            attempt("write(sys.argv[1])")
    """
    errors = run(tmp_path, WRITE + textwrap.dedent(program), name).stdout.splitlines()
    assert errors == [f"FileError [Errno {errno.EFBIG}] File too large: '{name}'"] * 3
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, b"old")]


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_killed_write_leaves_the_old_file(tmp_path, name):
    (tmp_path / name).write_bytes(b"old")
    program = """
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        write(sys.argv[1])
    """
    assert run(tmp_path, WRITE + textwrap.dedent(program), name).returncode == -signal.SIGXFSZ
    assert (tmp_path / name).read_bytes() == b"old"
