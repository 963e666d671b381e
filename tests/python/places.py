"""Where a test's arrays live: a library and a device. The expected values are always computed in NumPy."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import spmul
from spmul._core.arrays import destination, library_named, library_of, move

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
WEIGHT_TYPES = [np.float16, BF16, np.float32, np.int8, E4M3, E5M2]


class Place(NamedTuple):
    framework: str
    device: str

    @property
    def is_gpu(self):
        return self.device == "cuda"

    def put(self, values, dtype=None):
        """A contiguous copy."""
        array = np.array(values, order="C").astype(dtype or np.asarray(values).dtype)
        if self.framework == "cupy" and array.dtype in (E4M3, E5M2):
            pytest.skip("CuPy has no fp8")
        return move(array, *destination(library_named("numpy"), self.device, self.framework))

    def pack(self, values, dtype=None, **options):
        return spmul.compress(self.put(values, dtype), **options)


NUMPY, TORCH, CUDA, CUPY = Place("numpy", "cpu"), Place("torch", "cpu"), Place("torch", "cuda"), Place("cupy", "cuda")


def get(array):
    return library_of(array).to_numpy(array)


def assert_equal(array, expected):
    actual = get(array)
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual.astype(np.float64), np.asarray(expected, np.float64))


def integers(rng, *shape, most=3):
    """Small enough that every type holds them, and that fp32 sums them exactly in any order."""
    return rng.integers(-most, most + 1, shape).astype(np.float32)


def pruned(rng, *shape, most=3, group=4):
    """Half of each group is zero, at random. This does not call spmul."""
    groups = -(-shape[-1] // group)
    ranks = rng.random((*shape[:-1], groups, group), np.float32).argsort(-1)
    keeps = (ranks < group // 2).reshape(*shape[:-1], groups * group)[..., : shape[-1]]
    return np.where(keeps, integers(rng, *shape, most=most), np.float32(0))


def tiled(group, rows, cols):
    return np.tile(np.array(group, np.float32), (rows, cols // len(group)))
