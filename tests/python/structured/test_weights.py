"""prune, is_pruned, compress and Sparse24."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch

import spmul
from places import BF16, E4M3, E5M2, NUMPY, TORCH, WEIGHT_TYPES, assert_equal, get, integers, pruned


def strip(w, group=4):
    padded = np.pad(w, [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % group)])
    groups = padded.reshape(*w.shape[:-1], -1, group).copy()
    order = np.argsort(-np.abs(groups), axis=-1, kind="stable")
    np.put_along_axis(groups, order[..., group // 2 :], 0, axis=-1)
    return groups.reshape(padded.shape)[..., : w.shape[-1]]


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
@pytest.mark.parametrize("shape", [(1, 1), (37, 70), (2, 3, 5, 9)])
def test_a_weight_is_pruned_checked_packed_and_expanded(place, rng, dtype, shape):
    values = integers(rng, *shape)
    w = place.put(values, dtype)
    kept = spmul.prune(w)
    assert_equal(kept, strip(values))
    assert_equal(w, values)
    assert spmul.is_pruned(kept) is True
    assert spmul.is_pruned(w) is np.array_equal(values, strip(values))
    packed = spmul.compress(kept)
    assert (packed.shape, packed.dtype, packed.device) == (shape, w.dtype, getattr(w, "device", "cpu"))
    assert type(packed.to_dense()) is type(w)
    assert_equal(packed.to_dense(), strip(values))
    assert_equal(packed.T.to_dense(), strip(values).swapaxes(-1, -2))


def test_one_of_two_is_for_fp32_alone(machine, rng):
    values = integers(rng, 9, 21)
    kept = spmul.prune(machine.put(values), pattern="1:2")
    assert_equal(spmul.compress(kept, pattern="1:2").to_dense(), strip(values, group=2))
    assert not spmul.is_pruned(machine.put([[1, 1, 0, 0]], np.float32), pattern="1:2")
    with pytest.raises(spmul.DTypeError, match="fp32"):
        spmul.prune(machine.put(values, np.float16), pattern="1:2")


def test_tile_keeps_the_heaviest_mask_that_suits_both_directions(machine, rng):
    rows = [row for row in itertools.product((0, 1), repeat=4) if sum(row) == 2]
    masks = np.array([mask for mask in itertools.product(rows, repeat=4) if (np.sum(mask, 0) == 2).all()])
    blocks = integers(rng, 40, 4, 4, most=100)
    kept = spmul.prune(machine.put(blocks, np.float16), method="tile")
    assert spmul.is_pruned(kept) and spmul.is_pruned(kept.swapaxes(-1, -2))
    assert_equal(abs(kept).sum((1, 2)), np.einsum("bij,mij->bm", np.abs(blocks), masks).max(1))


def test_nan_is_largest_and_the_most_negative_int8_is_too(machine):
    assert_equal(spmul.prune(machine.put([[9, np.nan, np.inf, 1]], np.float16)), [[0, np.nan, np.inf, 0]])
    assert_equal(spmul.prune(machine.put([[127, 126, 127, -128]], np.int8)), [[127, 0, 0, -128]])


@pytest.mark.parametrize("dtype", [E4M3, E5M2, BF16])
def test_negative_zero_is_zero_in_every_type(machine, dtype):
    assert_equal(machine.pack([[-0.0, 1, -0.0, 2]], dtype).to_dense(), [[0, 1, 0, 2]])


def test_a_strided_weight_is_read_in_place(place, rng):
    values = pruned(rng, 6, 20)
    assert_equal(spmul.compress(place.put(values.T, np.float16).T).to_dense(), values)
    assert_equal(spmul.compress(place.put(np.repeat(values, 2, 1), np.float16)[1:, ::2]).to_dense(), values[1:])


def test_the_bad_group_of_a_batch_is_found(place):
    values = np.zeros((3, 2, 4, 8), np.float16)
    values[2, 1, 3, 5:] = 1
    with pytest.raises(spmul.PatternError) as caught:
        spmul.compress(place.put(values).swapaxes(0, 1))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.batch, error.row, error.column) == (5, 3, 4)


def test_a_weight_too_large_to_read_twice_is_still_checked(place):
    values = np.zeros((2600, 8192), np.float16)
    values[2599, 8188:8190] = 1
    assert_equal(spmul.compress(place.put(values)).to_dense()[2599:], values[2599:])
    values[2599, 8191] = 1
    with pytest.raises(spmul.PatternError) as caught:
        spmul.compress(place.put(values))
    assert (caught.value.row, caught.value.column) == (2599, 8188)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 4, 8)])
def test_an_empty_weight(place, shape):
    w = spmul.prune(place.put(np.zeros(shape), np.float16))
    assert spmul.is_pruned(w)
    assert_equal(spmul.compress(w).to_dense(), np.zeros(shape))


def test_a_16_bit_weight_takes_nine_sixteenths():
    assert NUMPY.pack(np.zeros((256, 512)), np.float16).nbytes == 256 * 512 * 2 * 9 // 16


def test_a_weight_moves_between_libraries_and_devices(place, rng):
    w, x = pruned(rng, 7, 40), integers(rng, 2, 40)
    moved = NUMPY.pack(w, np.float16).to(place.device, framework=place.framework)
    assert moved.to(moved.device) is moved
    assert_equal(spmul.linear(place.put(x, np.float16), moved), x @ w.T)
    assert_equal(x.astype(np.float16) @ moved.T.to("cpu", framework="numpy"), x @ w.T)


def test_a_weight_does_not_depend_on_its_source(place, rng):
    values = pruned(rng, 4, 8)
    source = place.put(values, np.float16)
    packed = spmul.compress(source)
    source[...] = 0
    for each in (packed, copy.copy(packed), copy.deepcopy(packed)):
        assert_equal(each.to_dense(), values)


def test_a_parameter_is_read_for_its_values(rng):
    parameter = torch.nn.Parameter(TORCH.put(pruned(rng, 4, 8)))
    assert not spmul.prune(parameter).requires_grad
    assert_equal(spmul.compress(parameter).to_dense(), get(parameter))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["strip", "tile"])
def test_the_cpu_and_the_gpu_keep_the_same_mask(rng, method):
    w = TORCH.put(integers(rng, 130, 262), BF16)
    assert torch.equal(spmul.prune(w.cuda(), method=method).cpu(), spmul.prune(w, method=method))
