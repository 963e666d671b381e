"""Faults that users of other libraries have met, each reduced to a small input."""

import numpy as np

import spmul


def test_the_weight_may_stand_on_the_right():
    rng = np.random.default_rng(0)
    w = spmul.prune(rng.integers(-4, 5, (5, 8)).astype(np.float16))
    x = rng.integers(-4, 5, (3, 8)).astype(np.float16)
    np.testing.assert_array_equal(x @ spmul.compress(w).T, x @ w.T)
