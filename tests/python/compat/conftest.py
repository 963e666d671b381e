"""Clients of the drop-in in the test's own process."""

import pytest
import torch  # noqa: F401  Once the drop-in is loaded, a later import would take it for NVIDIA's library.
from cusparselt_client import Client, Gpu, Host

from spmul.compat._dropin import PATH


@pytest.fixture
def on_host(monkeypatch):
    monkeypatch.setenv("SPMUL_DROPIN_DEVICE", "cpu")
    return Client(PATH, Host())


@pytest.fixture
def client(device, request):
    return request.getfixturevalue("on_host") if device == "cpu" else Client(PATH, Gpu())
