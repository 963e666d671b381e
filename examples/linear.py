"""Prunes a linear layer to 2:4, compresses it and runs it, with NumPy alone."""

import numpy as np

import spmul

rng = np.random.default_rng(0)
weight = rng.standard_normal((1024, 512)).astype(np.float16)  # [out, in]
bias = rng.standard_normal(1024).astype(np.float16)
x = rng.standard_normal((3, 512)).astype(np.float16)  # [tokens, in]

pruned = spmul.prune(weight)  # Keeps the two largest of each four.
packed = spmul.compress(pruned)  # Once; it then serves any number of tokens.
y = spmul.linear(x, packed, bias, activation="relu")

dense = np.maximum(x.astype(np.float32) @ pruned.astype(np.float32).T + bias, 0)
np.testing.assert_allclose(y, dense, rtol=1e-3, atol=1e-3)
print(f"The result equals the dense layer's, from {packed.nbytes} bytes of weight instead of {weight.nbytes}.")
print("Kernel:", spmul.explain(x, packed, bias, activation="relu"))
