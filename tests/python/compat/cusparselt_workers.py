"""Runs cases on a library in child processes, so that a case that hangs or crashes loses only itself."""

import multiprocessing
import queue
from concurrent.futures import ThreadPoolExecutor

from cusparselt_client import CallError, Client, Gpu

HUNG, CRASHED = "hung", "crashed"
START_SECONDS = 60


def _serve(library, connection):
    gpu = Gpu()
    client = Client(library, gpu)
    connection.send("ready")
    while True:
        run, case = connection.recv()
        try:
            outcome = run(client, case)
        except CallError as error:
            outcome = (error.function, error.status)
        gpu.wait()  # After a kernel's fault this raises, and so ends the process.
        connection.send(outcome)


def _drain(library, jobs, outcomes, seconds):
    """Takes jobs until there are none, with a new child after each loss."""
    context = multiprocessing.get_context("spawn")
    while not jobs.empty():
        ours, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(library, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            if not ours.poll(START_SECONDS):
                raise TimeoutError(f"{library} did not start")
            ours.recv()
            _feed(ours, jobs, outcomes, seconds)
        finally:
            child.kill()


def _feed(connection, jobs, outcomes, seconds):
    while True:
        try:
            name, job = jobs.get_nowait()
        except queue.Empty:
            return
        connection.send(job)
        if not connection.poll(seconds):
            outcomes[name] = HUNG
            return
        try:
            outcomes[name] = connection.recv()
        except EOFError:
            outcomes[name] = CRASHED
            return


def outcomes_of(library, jobs, *, processes, seconds):
    """For {name: (run, case)}: what `run(client, case)` gave, the failed (function, status), HUNG or CRASHED."""
    waiting, outcomes = queue.SimpleQueue(), {}
    for item in jobs.items():
        waiting.put(item)
    with ThreadPoolExecutor(processes) as pool:
        for task in [pool.submit(_drain, library, waiting, outcomes, seconds) for _ in range(processes)]:
            task.result()
    return outcomes
