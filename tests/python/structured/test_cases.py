"""Faults that users of other libraries have met, each reduced to a small input."""

import tracemalloc

import numpy as np
import pytest
import torch

import spmul
from places import BF16, NUMPY, assert_equal, get, integers, pruned, tiled
from spmul._core.machine import build_info


def traced_peak(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_bytes(place, call):
    if place.is_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    # tracemalloc also counts what the test runner's other thread allocates meanwhile.
    return min(traced_peak(call) for _ in range(3))


def test_the_cpu_needs_no_gpu():
    w = NUMPY.pack(tiled([0, 0, 1, 1], 128, 128), np.float16)
    assert_equal(spmul.linear(np.ones((2, 128), np.float16), w), np.full((2, 128), 64))


@pytest.mark.skipif(build_info().cuda_devices > 0, reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_names_what_is_missing():
    w = NUMPY.pack(tiled([0, 0, 1, 1], 128, 128), np.float16)
    with pytest.raises(spmul.DeviceError, match="NVIDIA driver" if build_info().cuda_toolkit else "without CUDA"):
        w.to("cuda", framework="torch")


def test_a_few_tokens_are_not_padded(machine, rng):
    w = np.tile(pruned(rng, 64, 4096, most=1), (64, 1))
    packed = machine.pack(w, np.float16)
    for tokens in (1, 2, 3, 7):
        values = integers(rng, tokens, 4096, most=1)
        x = machine.put(values, np.float16)
        assert_equal(spmul.linear(x, packed), values @ w.T)
        assert peak_bytes(machine, lambda x=x: spmul.linear(x, packed)) < (tokens + 0.5) * 4096 * 2


def test_one_packed_weight_serves_every_token_count(machine, rng):
    w = pruned(rng, 768, 768)
    packed = machine.pack(w, np.float16)
    for tokens in (1, 17, 4096):
        x = integers(rng, tokens, 768)
        assert_equal(spmul.linear(machine.put(x, np.float16), packed), x @ w.T)


def test_two_weights_of_one_shape_keep_their_own_results(place):
    x = place.put(np.ones((1, 64)), np.float16)
    layers = {
        33: (place.pack(tiled([1, 1, 0, 0], 64, 64), np.float16), place.put(np.full(64, 1), np.float16)),
        66: (place.pack(tiled([0, 0, 2, 2], 64, 64), np.float16), place.put(np.full(64, 2), np.float16)),
    }
    for expected in (33, 66, 66, 33, 33, 66):
        assert_equal(spmul.linear(x, *layers[expected]), np.full((1, 64), expected))


def test_negative_zero_is_zero(place):
    w = place.pack([[-0.0, -0.0, 3, 4]], np.float16)
    assert_equal(spmul.linear(place.put(np.ones((1, 4)), np.float16), w), [[7]])


def test_compress_never_prunes(place):
    w = np.zeros((3, 12), np.float16)
    w[2, 4:8] = [1, 2, 3, 4]
    with pytest.raises(spmul.PatternError, match="row 2, column 4") as caught:
        place.pack(w)
    assert (caught.value.row, caught.value.column) == (2, 4)
    assert_equal(spmul.prune(place.put(w))[2, 4:8], [0, 0, 3, 4])


def test_a_zero_weight_gives_the_bias(place, rng):
    x, bias = place.put(integers(rng, 5, 160), np.float16), place.put(np.arange(96), np.float16)
    assert_equal(spmul.linear(x, place.pack(np.zeros((96, 160)), np.float16), bias), np.tile(np.arange(96), (5, 1)))


def test_a_large_product_equals_dense(device):
    torch.manual_seed(0)
    rows, tokens = (3072, 3072) if device == "cuda" else (384, 96)
    mask = torch.tensor([0, 0, 1, 1], device=device).tile(rows, 10240 // 4)
    w, x = (torch.randn(rows, 10240, device=device) * mask).half(), torch.randn(tokens, 10240, device=device).half()
    expected = x.double() @ w.double().T
    # One rounding to fp16, and those of fp32 sums, which tensor cores truncate.
    bound = expected.abs() * 2**-11 + (x.double().abs() @ w.double().abs().T) * 2**-18
    assert ((spmul.linear(x, spmul.compress(w)).double() - expected).abs() <= bound).all()


@pytest.mark.parametrize("bias_type", [np.int32, np.int8])
def test_int8_sums_saturate_only_when_int8_is_asked_for(place, bias_type):
    w = place.pack(tiled([127, 127, 0, 0], 32, 64), np.int8)
    x, bias = place.put(np.full((3, 64), 127), np.int8), place.put(np.full(32, 5), bias_type)
    y = spmul.linear(x, w, bias)
    assert get(y).dtype == np.int32
    assert_equal(y, np.full((3, 32), 516133))
    assert_equal(spmul.linear(x, w, bias, out_dtype=np.int8), np.full((3, 32), 127))


def test_a_tall_int8_product_is_exact(device):
    torch.manual_seed(0)
    tokens = 16384 if device == "cuda" else 256
    w = torch.randint(-2, 3, (512, 4096), device=device) * torch.tensor([1, 0, 1, 0], device=device).tile(1024)
    x = torch.randint(-2, 3, (tokens, 4096), device=device, dtype=torch.int8)
    assert torch.equal(spmul.linear(x, spmul.compress(w.to(torch.int8))), (x.double() @ w.double().T).int())


@pytest.mark.parametrize("order", "CF")
def test_int8_inputs_may_have_either_order(machine, rng, order):
    w, x = pruned(rng, 64, 3072), integers(rng, 4096 if machine.is_gpu else 512, 3072)
    inputs = machine.put(x, np.int8) if order == "C" else machine.put(x.T, np.int8).T
    assert_equal(spmul.linear(inputs, machine.pack(w, np.int8), out_dtype="bf16"), (x @ w.T).astype(BF16))


def test_the_weight_may_stand_on_the_right(place, rng):
    w, x = pruned(rng, 5, 8), integers(rng, 3, 8)
    assert_equal(place.put(x, np.float16) @ place.pack(w, np.float16).T, x @ w.T)


def test_tuning_leaves_the_output_as_it_was(place, rng):
    """In C the output may also be C, with a beta of 1: the C++ tests search with that."""
    w, x, c = pruned(rng, 128, 256), integers(rng, 16, 256), integers(rng, 16, 128)
    packed, inputs, out = place.pack(w, np.float16), place.put(x, np.float16), place.put(c, np.float16)
    plan = spmul.tune(inputs, packed, out=out)
    assert_equal(out, c)
    assert_equal(spmul.matmul(inputs, packed.T, beta=1, c=out, out=out, plan=plan), x @ w.T + c)
