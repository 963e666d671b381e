"""The CPU's settings and threads, as a process meets them. The kernels themselves are tested in C++."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import spmul

_PROGRAM = """
import numpy as np, spmul
x, w = np.ones((1, 2048), "float32"), spmul.compress(spmul.prune(np.ones((2048, 2048), "float32")))
assert (spmul.linear(x, w) == 1024).all()
print(spmul.explain(x, w))
"""


# Linux refuses AMX to a process with a signal stack that could not hold its registers.
_WITH_A_SMALL_SIGNAL_STACK = """
import ctypes, numpy as np, spmul
stack = ctypes.create_string_buffer(8192)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
x, w = np.ones((64, 256), "int8"), spmul.compress(spmul.prune(np.ones((256, 256), "int8")))
assert (spmul.linear(x, w) == 128).all()
print(spmul.explain(x, w))
"""


def run_with(program=_PROGRAM, **variables):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False, timeout=120)


@pytest.fixture
def layer():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield torch.randn(20, 512), spmul.compress(spmul.prune(torch.randn(700, 512)))
    torch.set_num_threads(threads)


def test_the_environment_chooses_the_kernels_and_the_threads():
    explanation = run_with(SPMUL_CPU="portable", OMP_NUM_THREADS="3").stdout
    assert explanation.startswith("cpu: portable")
    assert explanation.endswith("on 3 threads\n")


def test_an_unknown_instruction_set_is_named():
    assert "SPMUL_CPU is 'sse9'; expected portable, avx2, avx512, amx or auto" in run_with(SPMUL_CPU="sse9").stderr


def test_products_go_on_when_amx_is_refused(layer):
    if not spmul.explain(*layer).startswith("cpu: amx"):
        pytest.skip("this processor lacks AMX")
    done = run_with(_WITH_A_SMALL_SIGNAL_STACK)
    assert done.returncode == 0, done.stderr
    if "for AMX" in done.stdout:
        pytest.skip("this kernel did not refuse")
    assert "panels in dot products" in done.stdout


def test_pytorchs_thread_count_is_followed_and_changes_no_bit(layer):
    results = []
    for count, words in ((1, "1 thread"), (3, "3 threads"), (5, "5 threads")):
        torch.set_num_threads(count)
        assert spmul.explain(*layer).endswith(words)
        results.append(spmul.linear(*layer))
    assert all(torch.equal(result, results[0]) for result in results)


def test_pytorchs_thread_count_is_followed_on_other_threads(layer):
    for count, words in ((1, "1 thread"), (3, "3 threads")):
        torch.set_num_threads(count)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(spmul.explain, *layer).result().endswith(words)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_data_loader_multiplies_on_threads(layer):
    def multiply(_):
        torch.set_num_threads(2)  # A worker starts with one.
        return spmul.linear(*layer).numpy().tobytes()

    expected = multiply(None)  # This starts the parent's threads, which a child does not inherit.
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=1, collate_fn=multiply, multiprocessing_context="fork", timeout=60
    )
    assert list(loader) == [expected] * 2
