"""These tests need vLLM, so `make vllm-check` runs them and `make test` does not. They talk only over loopback."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import vllm_ranks

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Calls a function on each of two ranks of one tensor-parallel group, and gives both results."""
    rendezvous = tmp_path_factory.mktemp("ranks") / "rendezvous"
    pools = [ProcessPoolExecutor(1, get_context("spawn"), vllm_ranks.start, (rank, rendezvous)) for rank in range(2)]

    def call(function, *arguments, **options):
        futures = [pool.submit(vllm_ranks.run, function, *arguments, **options) for pool in pools]
        return [future.result(timeout=300) for future in futures]

    yield call
    for pool in pools:
        pool.shutdown()
