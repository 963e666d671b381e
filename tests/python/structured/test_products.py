"""linear, matmul and @ against NumPy: types, shapes, layouts, batches and the epilogue."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import spmul
from places import BF16, CUDA, E4M3, E5M2, NUMPY, TORCH, WEIGHT_TYPES, assert_equal, get, integers, pruned, tiled

FLOATS = [np.float16, BF16, np.float32]
OUTPUTS = {
    np.float16: [np.float16, np.float32],
    BF16: [BF16, np.float32],
    np.float32: [np.float32],
    np.int8: [np.int32, np.int8, *FLOATS],
    E4M3: [BF16, np.float16, np.float32, E4M3, E5M2],
    E5M2: [BF16, np.float16, np.float32, E4M3, E5M2],
}
ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z * (1 + np.vectorize(math.erf)(z / math.sqrt(2))) / 2,
    "gelu_tanh": lambda z: z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
    "silu": lambda z: z / (1 + np.exp(-z)),
    spmul.Activation("relu", threshold=1, upper_bound=6): lambda z: np.where(z <= 1, 0, np.minimum(z, 6)),
    spmul.Activation("silu", scale=-2): lambda z: -2 * z / (1 + np.exp(-z)),
}


def narrowed(exact, dtype):
    """Integers round to even, and they and fp8 saturate."""
    if np.issubdtype(dtype, np.integer):
        return np.clip(np.rint(exact), np.iinfo(dtype).min, np.iinfo(dtype).max)
    most = float(ml_dtypes.finfo(dtype).max) if dtype in (E4M3, E5M2) else np.inf
    return np.clip(exact, -most, most).astype(np.float32).astype(dtype)


def laid_out(place, rng, values, dtype):
    """The values as a view: with the axes in a random order, and perhaps padded, unaligned or with gaps."""
    order = rng.permutation(values.ndim) if rng.random() < 0.5 else np.arange(values.ndim)
    stored = values.transpose(order)
    choices = [(0, 1, 0), (0, 1, 0), (0, 1, 16), (1, 1, 2), (0, 2, 0)]
    cuts = [choices[rng.integers(len(choices))] for _ in stored.shape]
    index = tuple(
        slice(start, start + size * step, step) for (start, step, _), size in zip(cuts, stored.shape, strict=True)
    )
    room = np.full([cut.stop + after for cut, (*_, after) in zip(index, cuts, strict=True)], 7.0)
    room[index] = stored
    view = place.put(room, dtype)[index]
    axes = [int(axis) for axis in np.argsort(order)]
    return view.permute(axes) if place.framework == "torch" else view.transpose(axes)


def check_random_product(place, rng, kernel):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    dtype = pick(*WEIGHT_TYPES)
    out_dtype, pattern = pick(*OUTPUTS[dtype]), pick("2:4", "1:2") if dtype == np.float32 else "2:4"
    features, depth, tokens = pick(1, 17, 64, 136), pick(3, 64, 70, 272), pick(1, 8, 21, 80)
    weight_batch, input_batch = pick(((), ()), ((), ()), ((), (3,)), ((3,), ()), ((3,), (3,)), ((2, 1), (3,)))
    w = pruned(rng, *weight_batch, features, depth, group=int(pattern[-1]))
    x = integers(rng, *input_batch, tokens, depth)
    packed, is_left = place.pack(w, dtype, pattern=pattern), pick(True, False)
    dense = laid_out(place, rng, x.swapaxes(-1, -2) if is_left else x, dtype)
    exact = (w @ x.swapaxes(-1, -2) if is_left else x @ w.swapaxes(-1, -2)).astype(np.float64)

    options = {"kernel": kernel, "out_dtype": out_dtype, "fast": pick(True, False)}
    rows, cols = exact.shape[-2:]

    def scale(name):
        values = pick(1.0, -0.5, integers(rng, rows) / 2)
        options[name] = place.put(values) if np.ndim(values) else values
        return np.reshape(values, (-1, 1))

    exact = exact * scale("alpha")
    if pick(True, False):
        c = integers(rng, *exact.shape)
        options["c"], exact = laid_out(place, rng, c, out_dtype), exact + scale("beta") * c
    if pick(True, False):
        bias = integers(rng, *pick((cols,), (rows, 1), exact.shape))
        options["bias"], exact = laid_out(place, rng, bias, pick(np.int8, np.int32, BF16, np.float64)), exact + bias
    if pick(True, False):
        options["activation"], exact = "relu", np.maximum(exact, 0)
    if pick(True, False):
        options["out"] = (
            options["c"] if "c" in options and pick(True, False) else laid_out(place, rng, exact * 0, out_dtype)
        )

    result = spmul.matmul(packed, dense, **options) if is_left else spmul.matmul(dense, packed.T, **options)
    assert result is options.get("out", result)
    assert get(result).dtype == out_dtype
    assert_equal(result, narrowed(exact, out_dtype))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("place", "kernel"),
    [(NUMPY, None), (TORCH, None)]
    + [pytest.param(CUDA, kernel, marks=pytest.mark.gpu) for kernel in (None, "narrow", "wide", "mma")],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else str(value),
)
def test_random_products_are_exact(place, kernel, seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        check_random_product(place, rng, kernel)


@pytest.mark.parametrize("dtype", WEIGHT_TYPES)
def test_a_result_has_the_inputs_library_and_the_default_type(place, rng, dtype):
    w, values = pruned(rng, 9, 24), integers(rng, 5, 24)
    x = place.put(values, dtype)
    y = spmul.linear(x, place.pack(w, dtype))
    assert type(y) is type(x) and getattr(y, "device", None) == getattr(x, "device", None)
    assert get(y).dtype == OUTPUTS[dtype][0] and get(y).flags.c_contiguous
    assert_equal(y, values @ w.T)


@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (2, 0, 3), (2, 3, 1, 2), (2, 300)])
def test_inputs_have_any_rank(place, rng, leading):
    w, x, bias = pruned(rng, 5, 12), integers(rng, *leading, 12), integers(rng, 5)
    packed, inputs = place.pack(w, np.float16), place.put(x, np.float16)
    assert_equal(spmul.linear(inputs, packed, place.put(bias)), x @ w.T + bias)
    if len(leading) > 1:
        assert_equal(spmul.linear(inputs.swapaxes(0, 1), packed), x.swapaxes(0, 1) @ w.T)
        assert_equal(spmul.linear(inputs[:, 1:], packed), x[:, 1:] @ w.T)


def test_a_vector_may_stand_on_either_side(place, rng):
    w, x = pruned(rng, 2, 5, 12), integers(rng, 12)
    packed, vector = place.pack(w, np.float16), place.put(x, np.float16)
    assert_equal(packed @ vector, w @ x)
    assert_equal(vector @ packed.T, w @ x)


def test_pytorch_knows_only_the_product_of_a_weight(rng):
    w, x = pruned(rng, 5, 12), integers(rng, 4, 12)
    assert_equal(torch.matmul(TORCH.put(x), TORCH.pack(w).T), x @ w.T)
    with pytest.raises(spmul.ArgumentError, match="ungrouped"):
        TORCH.put(x) @ TORCH.pack(w)
    with pytest.raises(spmul.DTypeError, match="float16"):
        TORCH.put(x, np.float16) @ TORCH.pack(w).T
    with pytest.raises(TypeError):
        TORCH.put(x) + TORCH.pack(w)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_compiled_function_may_call_a_product(rng):
    w, x = pruned(rng, 5, 12), integers(rng, 4, 12)
    packed = TORCH.pack(w)
    both = torch.compile(lambda x: spmul.linear(x + 1, packed) + x @ packed.T, backend="eager")
    assert_equal(both(TORCH.put(x)), (2 * x + 1) @ w.T)


def test_a_sum_over_nothing_gives_the_bias(place):
    x, w = place.put(np.zeros((3, 0)), np.float16), place.pack(np.zeros((2, 0)), np.float16)
    assert_equal(spmul.linear(x, w, 1.5), np.full((3, 2), 1.5))


def test_numpy_views_of_every_kind_are_read_rightly(rng):
    w, x = pruned(rng, 5, 12), integers(rng, 4, 12)
    packed = spmul.compress(w)
    records = np.zeros(x.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = x
    for view in (x[::-1, ::-1], np.broadcast_to(x[0], x.shape), x.astype(">f4"), records["value"]):
        assert_equal(spmul.linear(view, packed), view @ w.T)


def test_a_lazily_negated_tensor_keeps_its_sign(rng):
    w, x = pruned(rng, 5, 12), integers(rng, 4, 12)
    negated = torch.complex(torch.zeros(4, 12), TORCH.put(x)).conj().imag
    assert negated.is_neg()
    assert_equal(spmul.linear(negated, TORCH.pack(w)), -x @ w.T)
    bias = torch._neg_view(torch.full((5,), 3, dtype=torch.int32))
    assert_equal(spmul.linear(TORCH.put(x, np.int8), TORCH.pack(w, np.int8), bias), x @ w.T - 3)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(machine, rng, activation):
    w, x = pruned(rng, 40, 32), integers(rng, 9, 32) / 4
    y = spmul.linear(machine.put(x, BF16), machine.pack(w, BF16), 0.25, activation=activation, out_dtype="fp32")
    np.testing.assert_allclose(get(y), ACTIVATIONS[activation]((x @ w.T + 0.25).astype(float)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_a_16_bit_result_of_an_activation_is_within_its_last_place(machine, activation):
    w, x = np.zeros((8, 32)), np.zeros((4096, 32))
    w[:, 0], x[:, 0] = 1, np.linspace(-8, 8, len(x)).astype(np.float16)
    y = spmul.linear(machine.put(x, np.float16), machine.pack(w, np.float16), activation=activation)
    exact = ACTIVATIONS[activation](x @ w.T)
    assert np.all(np.abs(get(y) - exact) <= 0.85 * np.spacing(np.abs(exact).astype(np.float16)).astype(float))


@pytest.mark.parametrize("columns", [False, True])
def test_scales_for_each_feature_and_token(place, rng, columns):
    w, x, bias = pruned(rng, 6, 32), integers(rng, 2, 6, 32), integers(rng, 6)
    by_feature, by_token = integers(rng, 6, 1) / 4, integers(rng, 2, 6, 1) / 2
    y = spmul.linear(
        place.put(x, np.int8),
        place.pack(w, np.int8),
        place.put(bias),
        weight_scale=place.put(by_feature if columns else by_feature[..., 0]),
        input_scale=place.put(by_token if columns else by_token[..., 0]),
        out_dtype=np.float32,
    )
    assert_equal(y, (x * by_token) @ (w * by_feature).T + bias)


def test_a_scale_may_be_a_number_or_a_scalar_array(place, rng):
    w, x = pruned(rng, 6, 32), integers(rng, 3, 32)
    for half in (0.5, np.float32(0.5), np.array(0.5), torch.tensor(0.5), place.put(0.5, np.float32)):
        y = spmul.linear(place.put(x, np.float16), place.pack(w, np.float16), weight_scale=half, input_scale=4)
        assert_equal(y, 2 * x @ w.T)


def test_c_is_not_read_where_beta_is_zero(machine):
    w, b = machine.pack(tiled([1, 0, 1, 0], 2, 4), np.float16), machine.put(np.ones((4, 3)), np.float16)
    c = machine.put([[np.nan] * 3, [5] * 3], np.float16)
    assert_equal(spmul.matmul(w, b, beta=0, c=c), np.full((2, 3), 2))
    assert_equal(spmul.matmul(w, b, beta=machine.put([0, 1], np.float32), c=c), [[2] * 3, [7] * 3])


def test_int8_sums_beyond_fp32s_integers_are_exact(machine):
    w, x = tiled([-128, 0, -128, 0], 1, 4096), np.full((1, 4096), -128)
    w[0, 0] = x[0, 0] = 1
    y = spmul.linear(machine.put(x, np.int8), machine.pack(w, np.int8), machine.put([2], np.int32))
    assert_equal(y, [[2047 * 128 * 128 + 3]])
    assert_equal(spmul.linear(machine.put(x * 0, np.int8), machine.pack(w, np.int8), 2**24 + 1), [[2**24 + 1]])


def test_narrowing_rounds_ties_to_even_and_saturates(machine):
    values = np.array([[1, 3, 5, -1, -3, 127, -128]]).T * [1, 0, 0, 0]
    w, x = machine.pack(values, np.int8), machine.put(np.ones((1, 4)), np.int8)
    assert_equal(spmul.linear(x, w, weight_scale=0.5, out_dtype="int8"), [[0, 2, 2, 0, -2, 64, -64]])
    assert_equal(spmul.linear(x, w, weight_scale=100, out_dtype="int8"), [[100, 127, 127, -100, -128, 127, -128]])
    w, x = machine.pack([[448, 448, 0, 0], [-448, -448, 0, 0]], E4M3), machine.put(np.ones((1, 4)), E4M3)
    assert_equal(spmul.linear(x, w, out_dtype=E4M3), [[448, -448]])


def test_fp32_is_not_rounded_to_tf32_unless_allowed(machine):
    value = np.float32(1 + 2**-20)
    w = machine.pack(tiled([value, 0], 64, 64), np.float32, pattern="1:2")
    assert_equal(spmul.linear(machine.put(np.eye(64)[:1], np.float32), w), np.full((1, 64), value))


def test_infinity_and_nan_spread_through_a_nonzero_weight(machine):
    x = machine.put([[np.inf, 0, 1, 0], [np.nan, 0, 1, 0]], np.float16)
    assert_equal(spmul.linear(x, machine.pack([[-1, 0, 1, 0]], np.float16)), [[-np.inf], [np.nan]])


@pytest.mark.parametrize("spelling", [torch.float32, np.float32, np.dtype("f4"), "float32", "fp32"], ids=repr)
def test_a_type_has_any_librarys_spelling(spelling):
    w = NUMPY.pack([[1, 0, 0, 0]], np.float16)
    assert spmul.linear(np.ones(4, np.float16), w, out_dtype=spelling).dtype == np.float32


def test_an_int8_product_whose_sums_might_not_fit_is_refused():
    def product(cols):
        x = np.full((1, cols), -128, np.int8)
        return spmul.linear(x, spmul.compress(spmul.prune(x)), out_dtype=np.int32)

    assert product(262_140) == 131_070 * 128 * 128
    with pytest.raises(spmul.Error, match="could overflow int32"):
        product(262_144)


@pytest.mark.parametrize("dtype", [*WEIGHT_TYPES, "4-bit"])
@pytest.mark.parametrize(("tokens", "width"), [((), 5), ((3,), 64), ((2, 3, 70), 67)])
def test_a_gate_and_a_residual(place, rng, dtype, tokens, width):
    w, x, r = pruned(rng, 2 * width, 70), integers(rng, *tokens, 70), integers(rng, *tokens, width)
    bias, scale = integers(rng, 2 * width), integers(rng, 2 * width) / 2
    if dtype == "4-bit":
        dtype, w = np.float16, 7 * np.sign(w)
        packed = spmul.quantize(place.put(w, dtype), bits=4, group_size=32)
    else:
        packed = place.pack(w, dtype)
    z = x @ w.T * scale + bias
    operands = place.put(x, dtype), packed, place.put(bias)
    options = {"activation": "relu", "weight_scale": place.put(scale), "gated": True, "out_dtype": np.float32}
    want = np.maximum(z[..., :width], 0) * z[..., width:] + r
    assert_equal(spmul.linear(*operands, residual=place.put(r, np.float16), **options), want)
    out = laid_out(place, rng, r, np.float32)
    assert spmul.explain(*operands, residual=out, out=out, **options)
    assert spmul.linear(*operands, residual=out, out=out, **options) is out
    assert_equal(out, want)


def test_a_residual_may_be_an_out_that_takes_several_calls(place, rng):
    w, x, r = pruned(rng, 2, 1, 4, 8), integers(rng, 3, 1, 1, 5, 8), integers(rng, 3, 2, 2, 5, 4)
    out = place.put(r)
    spmul.linear(place.put(x.repeat(2, 2)), place.pack(w), residual=out, out=out)
    assert_equal(out, x @ w.swapaxes(-1, -2) + r)


def test_a_gate_or_a_residual_that_does_not_fit_is_refused(place, rng):
    x, w, room = place.put(integers(rng, 3, 8)), place.pack(pruned(rng, 4, 8)), place.put(np.ones((4, 4)), np.float32)
    for weight, options, message in [
        (place.pack(pruned(rng, 5, 8)), {"gated": True}, "even number"),
        (w, {"gated": True, "residual": room[:3]}, r"residual is \[3, 4\]"),
        (w, {"gated": True, "bias": room[0, :2]}, r"bias is \[2\]"),
        (w, {"residual": 1}, "residual is a int"),
        (w, {"residual": room[1:], "out": room[:3]}, "overlaps"),
    ]:
        with pytest.raises(spmul.Error, match=message):
            spmul.linear(x, weight, **options)
    assert_equal(room, np.ones((4, 4)))
