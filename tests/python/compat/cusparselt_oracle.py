"""What a product should give, in NumPy, as a range for each element."""

import ml_dtypes
import numpy as np
from cusparselt_client import COMPUTE_16F, TILE, TYPES
from cusparselt_products import groups_of, inputs_of


def _sum_error(case):
    """Relative to the sum of magnitudes. fp32 is multiplied as TF32, and fp8 has a short accumulator."""
    if case.compute == COMPUTE_16F:
        return 2**-8
    return {"fp32": 2**-9, "e4m3": 2**-10, "e5m2": 2**-10}.get(case.a.type, 2**-20)


def _activation_of(attributes):
    """The one that was set last."""
    return next((name[:4] for name in reversed(attributes) if name in ("relu", "gelu", "gelu_scaling")), None)


def _activate(attributes, x):
    if _activation_of(attributes) == "gelu":
        return attributes.get("gelu_scaling", 1) * x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    if _activation_of(attributes) == "relu":
        bounded = np.minimum(x, attributes.get("relu_upper_bound", np.inf))
        return np.where(x <= attributes.get("relu_threshold", 0), 0, bounded)
    return x


def _narrow(values, type_name):
    dtype = TYPES[type_name][1]
    is_integer = type_name.startswith("int")
    limits = np.iinfo(dtype) if is_integer else ml_dtypes.finfo(dtype)
    clipped = np.clip(np.rint(values) if is_integer else values, float(limits.min), float(limits.max))
    return clipped.astype(dtype).astype(np.float64)


def _multiply(a, b):
    """Without BLAS, whose threads cost more than these small products on a busy machine."""
    return np.einsum("bmk,bkn->bmn", a, b)


def _terms(case, inputs, attributes):
    """The product, the addend and the bias, each beside the magnitude that its rounding error scales with."""
    wide = {name: array.astype(np.float64) for name, array in inputs.items()}
    a, b, c = (getattr(case, name).view(wide[name]) for name in "abc")
    a, b = a.swapaxes(1, 2) if case.op_a else a, b.swapaxes(1, 2) if case.op_b else b
    features = np.arange(case.d.rows)[:, None] if case.a.structured else np.arange(case.d.cols)
    a_scale, b_scale, c_scale = (wide[f"{m}_scale"][0] if f"{m}_scale_mode" in attributes else 1 for m in "abc")
    alpha, beta = case.alpha * a_scale * b_scale, case.beta * c_scale
    if "alpha_vector" in attributes or "beta_vector" in attributes:
        alpha, beta = wide["alpha"][features], wide["beta"][features] * attributes.get("beta_vector", 0)
    yield alpha * _multiply(a, b), abs(alpha) * _multiply(abs(a), abs(b))
    yield beta * c, abs(beta * c)
    if "bias" in attributes:
        starts = attributes.get("bias_stride", 0) * np.arange(case.d.batches)[:, None, None]
        bias = wide.get("late_bias", wide["bias"])[starts + features]
        yield bias, abs(bias)


def wrong_elements(case, inputs, storage):
    """How many elements of the output's storage are out of range, its padding included."""
    exact, magnitude = map(sum, zip(*_terms(case, inputs, case.attributes), strict=True))
    error = _sum_error(case) * magnitude
    outcomes = [_activate(case.attributes, exact + step * error) for step in (-1, 0, 1)]
    slack = 1e-3 * (1 + abs(outcomes[1])) if _activation_of(case.attributes) == "gelu" else 0
    low = inputs["c" if case.in_place else "d"].astype(np.float64)
    high, got = low.copy(), storage.astype(np.float64)
    case.d.view(low)[...] = _narrow(np.min(outcomes, axis=0) - slack, case.d.type)
    case.d.view(high)[...] = _narrow(np.max(outcomes, axis=0) + slack, case.d.type)
    return np.count_nonzero(~((low <= got) & (got <= high)))


def kept_magnitude(pruned):
    return np.abs(pruned.astype(np.float64)).sum()


def faults_of(case, outcome):
    """What is wrong with the outcome of `run_product`."""
    inputs = inputs_of(case)
    before, after = (groups_of(case, array.astype(np.float64)) for array in (inputs["unpruned"], outcome["pruned"]))
    size = after.shape[-1]
    if case.prune_method == TILE:
        is_best = (np.count_nonzero(after.reshape(len(after), -1, size, *after.shape[2:]), axis=2) <= size // 2).all()
    else:
        is_best = np.array_equal(np.sort(abs(after))[..., size // 2 :], np.sort(abs(before))[..., size // 2 :])
    checks = {
        "wrong product": wrong_elements(case, inputs, outcome["d"]) == 0,
        "wrong flags": outcome["flags"] == (1, 0),
        "not pruned": (np.count_nonzero(after, axis=-1) <= size // 2).all(),
        "pruning changed a value": ((after == before) | (after == 0)).all(),
        "pruned by another method": is_best,
    }
    return [fault for fault, holds in checks.items() if not holds]
