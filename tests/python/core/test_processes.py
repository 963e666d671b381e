"""Forks, and the end of a process, while spmul is at work."""

import os
import subprocess
import sys

import pytest

OPERANDS = """
import os, signal, threading, numpy as np, spmul
d = spmul.prune(np.ones((512, 512), np.float32))
w, a = spmul.compress(d), spmul.as_sparse(d)

def succeeds_in_child(body):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if body() else 1)
    return os.waitpid(child, 0)[1] == 0
"""

DAEMONS = """
def serve(call, started):
    while True:
        call()
        started.set()

spmul.set_log("info", lambda level, message: None)
for call in {calls}:
    threading.Thread(target=serve, args=(call, started := threading.Event()), daemon=True).start()
    started.wait()
"""

# Each new matrix spends nearly all of its time in its first use, so that is where the forks fall.
FORK_DURING_FIRST_USE = """
big = np.ones((1500, 1500), np.float32)
for _ in range(5):
    a, started = spmul.as_sparse(big), threading.Event()
    user = threading.Thread(target=lambda: (started.set(), a.T @ big[0]))
    user.start()
    started.wait()
    user.join(0.002)
    assert succeeds_in_child(lambda: (a.T @ big[0] == 1500).all() and (a @ big[0] == 1500).all())
    user.join()
"""

FORK_DURING_FIRST_IMPORT = """
import torch
x = torch.ones(512, requires_grad=True)
(user := threading.Thread(target=lambda: a @ x)).start()
user.join(0.002)
assert succeeds_in_child(lambda: (a @ x == 256).all())
user.join()
"""

PYTORCH_IN_CHILD = """
import torch
assert spmul.explain(d, w).endswith("2 threads")
spmul.linear(d, w)
assert succeeds_in_child(lambda: torch.ones(1 << 20).add_(1).sum() == 2 << 20)
"""


def run(program):
    command, variables = [sys.executable, "-W", "ignore", "-c", OPERANDS + program], {"OMP_NUM_THREADS": "2"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False, timeout=300)
    return done.returncode, done.stderr


@pytest.mark.parametrize(
    "calls",
    [
        "lambda: d[:8] @ w.T, lambda: spmul.linear(d[0], w, 1), w.to_dense, lambda: spmul.compress(d)",
        "lambda: a @ d[0], lambda: a.T @ d[:, :4], a.to_dense, lambda: spmul.as_sparse(d)",
    ],
    ids=["structured", "general"],
)
def test_a_process_ends_cleanly_while_daemon_threads_multiply(calls):
    assert run(DAEMONS.format(calls=calls)) == (0, "")


@pytest.mark.parametrize("program", [FORK_DURING_FIRST_USE, FORK_DURING_FIRST_IMPORT], ids=["matrix", "module"])
def test_a_child_forked_during_a_first_use_multiplies(program):
    assert run(program) == (0, "")


def test_pytorch_runs_on_threads_in_a_child_forked_after_a_product():
    assert run(PYTORCH_IN_CHILD) == (0, "")
