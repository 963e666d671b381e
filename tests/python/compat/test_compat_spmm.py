"""The slot interface."""

import weakref

import numpy as np
import pytest
import torch

import spmul
from spmul.compat import spmm

SHAPES = (64,) * 9


@pytest.fixture(autouse=True)
def slots():
    torch.manual_seed(0)
    assert spmm.initSpmmNum(4) == 0
    yield
    spmm.initSpmmNum(0)


def integers(*shape, device="cpu", dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(device, dtype)


def masked(a, group):
    return a * torch.tensor(group * (a.shape[-1] // len(group))).to(a)


@pytest.mark.parametrize("mask", [None, [0, 1], [1, 1, 0, 0]])
def test_one_fp32_weight_serves_128_batches(device, mask):
    a, b, c = torch.rand(64, 64, device=device), *torch.rand(2, 128, 64, 64, device=device)
    assert spmm.checkCusparseLt() == 0
    assert spmm.initSpmmDescriptor(0, 128, *SHAPES) == 0
    pruned = masked(a, mask) if mask else torch.rand_like(a)
    if mask is None:
        assert spmm.pruneMatrix(0, a, pruned) == 0
        pairs = a.view(-1, 2)
        assert torch.equal(pruned.view(-1, 2), pairs * (pairs == pairs.amax(1, keepdim=True)))
    assert spmm.checkPrunned(0, pruned) == 0
    assert spmm.compressMatrix(0, pruned) == 0
    for call in spmm.spmm, spmm.searchKernel, spmm.spmm:
        assert call(0, b, c.fill_(torch.nan)) == 0
        assert torch.allclose(c.double(), pruned.double() @ b.double(), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("dtype", "result"),
    [(torch.float16,) * 2, (torch.bfloat16,) * 2, (torch.int8, torch.int32), (torch.int8, torch.int8)],
)
def test_other_types_are_pruned_two_of_four_in_place(device, dtype, result):
    a, b = integers(24, 40, device=device, dtype=dtype), integers(3, 40, 5, device=device, dtype=dtype)
    c, expected = torch.empty(3, 24, 5, device=device, dtype=result), spmul.prune(a)
    spmm.initSpmmDescriptor(3, 3, 24, 40, 40, 40, 5, 5, 24, 5, 5)
    spmm.pruneMatrix(3, a, a)
    spmm.compressMatrix(3, a)
    spmm.spmm(3, b, c)
    assert torch.equal(a, expected)
    assert torch.equal(c.float(), a.float() @ b.float())


@pytest.mark.parametrize("convert", [torch.flatten, torch.Tensor.numpy, lambda x: x], ids=["flat", "numpy", "shaped"])
def test_leading_dimensions_leave_their_padding_alone(convert):
    a, b, c = masked(integers(8, 20), [1, 0]), integers(2, 16, 7), torch.full((2, 8, 9), 99.0)
    spmm.initSpmmDescriptor(0, 2, 8, 16, 20, 16, 4, 7, 8, 4, 9)
    spmm.compressMatrix(0, convert(a))
    spmm.spmm(0, convert(b), convert(c))
    assert torch.equal(c[..., :4], a[:, :16] @ b[..., :4])
    assert (c[..., 4:] == 99).all()


def test_tensors_may_require_gradients():
    a, b, c = torch.nn.Parameter(integers(64, 64)), integers(64, 64).requires_grad_(), torch.empty(1, 64, 64)
    spmm.initSpmmDescriptor(0, 1, *SHAPES)
    spmm.pruneMatrix(0, a, a)
    spmm.compressMatrix(0, a)
    spmm.spmm(0, b, c)
    assert torch.equal(c[0], a @ b)


@pytest.mark.gpu
def test_tf32_follows_pytorchs_setting(monkeypatch):
    a, b, c = masked(torch.rand(64, 64, device="cuda"), [0, 1]), *torch.rand(2, 64, 64, device="cuda")
    spmm.initSpmmDescriptor(0, 1, *SHAPES)
    spmm.compressMatrix(0, a)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    spmm.spmm(0, b, c)
    assert 1e-5 < (c / (a.double() @ b.double()) - 1).abs().max() < 4e-3


def test_compressing_again_frees_the_old_weight_unless_it_fails():
    a, b, c = masked(integers(64, 64), [1, 1, 0, 0]).numpy(), np.eye(64, dtype=np.float32), np.empty((64, 64), "f4")
    spmm.initSpmmDescriptor(0, 1, *SHAPES)
    spmm.compressMatrix(0, -a)
    old = weakref.ref(spmm._table[0].weight._buffer)
    spmm.compressMatrix(0, a)
    assert old() is None
    with pytest.warns(UserWarning, match="slot 0"):
        assert spmm.checkPrunned(0, np.ones_like(a)) == 1
    with pytest.raises(spmul.PatternError):
        spmm.compressMatrix(0, np.ones_like(a))
    spmm.spmm(0, b, c)
    np.testing.assert_array_equal(c, a)


def test_resizing_keeps_the_slots_that_remain():
    for index in 1, 3:
        spmm.initSpmmDescriptor(index, 1, *SHAPES)
    spmm.initSpmmNum(2)
    spmm.initSpmmNum(4)
    assert spmm.checkPrunned(1, torch.zeros(64, 64)) == 0
    with pytest.raises(spmul.ArgumentError, match="slot 3 has no descriptor"):
        spmm.checkPrunned(3, torch.zeros(64, 64))


A, B = torch.zeros(64, 64), torch.zeros(2, 64, 64)
MISTAKES = {
    "call initSpmmNum first": lambda c: (spmm.initSpmmNum(0), spmm.spmm(0, B, c)),
    "num is -1": lambda c: spmm.initSpmmNum(-1),
    "index is 4; expected at most 3": lambda c: spmm.spmm(4, B, c),
    "index is -1": lambda c: spmm.spmm(-1, B, c),
    "index is a float": lambda c: spmm.spmm(0.0, B, c),
    "call initSpmmDescriptor first": lambda c: spmm.compressMatrix(1, A),
    "call compressMatrix first": lambda c: (spmm.initSpmmDescriptor(0, 2, *SHAPES), spmm.searchKernel(0, B, c)),
    "num_batches is 0": lambda c: spmm.initSpmmDescriptor(1, 0, *SHAPES),
    "ldb is 32; expected at least 64": lambda c: spmm.initSpmmDescriptor(1, 1, 64, 64, 64, 64, 64, 32, 64, 64, 64),
    "A has 64 columns, but B has 32 rows": lambda c: spmm.initSpmmDescriptor(1, 1, 64, 64, 64, 32, 8, 8, 64, 8, 8),
    "C is 8 x 8; expected 64 x 8": lambda c: spmm.initSpmmDescriptor(1, 1, 64, 64, 64, 64, 8, 8, 8, 8, 8),
    r"B is \[64, 64\]; .* expects \[2, 64, 64\]": lambda c: spmm.spmm(0, A, c),
    r"A_prunned is \[2, 64, 64\]": lambda c: spmm.compressMatrix(0, B),
    "B is a list": lambda c: spmm.spmm(0, [1], c),
    "expected the weight's": lambda c: spmm.spmm(0, B.half(), c),
    "A_prunned has type": lambda c: spmm.pruneMatrix(0, A.half(), c[0]),
    "overlaps": lambda c: spmm.spmm(0, c, c),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(message):
    spmm.initSpmmDescriptor(0, 2, *SHAPES)
    spmm.compressMatrix(0, A)
    c = torch.ones(2, 64, 64)
    with pytest.raises(spmul.Error, match=message):
        MISTAKES[message](c)
    assert (c == 1).all()
