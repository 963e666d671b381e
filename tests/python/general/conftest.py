"""The places in which the tests of general sparse matrices run."""

import pytest

from places import CUDA, NUMPY, TORCH


@pytest.fixture(params=[NUMPY, TORCH, pytest.param(CUDA, marks=pytest.mark.gpu)], ids="-".join)
def where(request):
    """Tensors have their own rules for types. Those on the CPU check the rules on a machine with no GPU."""
    pytest.importorskip(request.param.framework)
    return request.param
