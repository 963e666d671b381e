"""`grouped_linear`, against a loop over the groups in NumPy or PyTorch."""

import itertools

import numpy as np
import pytest
import torch

import derivatives
import spmul
from places import BF16, E4M3, assert_equal, get, integers, pruned

SIZES = {
    "empty groups": ([0, 5, 0, 0, 9, 0], 0),
    "one group has all": ([0, 70, 0], 0),
    "off every edge": ([1, 7, 9, 17, 65, 129, 257], 0),
    "512 groups": ([0, 3, 1, 0, 0, 2, 9, 0] * 64, 0),
    "no rows": ([0, 0, 0], 0),
    "later rows": ([3, 0, 4], 70),
    "only later rows": ([0, 0], 5),
}


def looped(x, w, ends, finish=lambda sums, group, rows: sums):
    parts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    done = [finish(x[rows] @ w[group].T, group, rows) for group, rows in enumerate(parts)]
    later = np.zeros((len(x) - ends[-1], done[0].shape[1]), np.float32)
    return torch.cat([*done, x.new_tensor(later)]) if torch.is_tensor(x) else np.concatenate([*done, later])


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.int8, E4M3])
@pytest.mark.parametrize("case", SIZES)
def test_each_group_meets_its_own_weight(machine, rng, case, dtype):
    counts, later = SIZES[case]
    ends = np.cumsum(counts)
    for rows, cols in [(24, 48)] if len(counts) > 8 else [(136, 256), (33, 70)]:
        x, w = integers(rng, ends[-1] + later, cols), pruned(rng, len(counts), rows, cols)
        y = spmul.grouped_linear(machine.put(x, dtype), machine.pack(w, dtype), machine.put(ends), out_dtype="float32")
        assert_equal(y, looped(x, w, ends))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights(machine, rng, bits):
    ends, x = np.array([0, 9, 9, 80], np.int32), integers(rng, 83, 256)
    w = spmul.quantize(machine.put(pruned(rng, 4, 80, 256), BF16), bits=bits, group_size=64)
    gate, up = np.split(looped(x, get(w.to_dense()).astype(np.float32), ends), 2, 1)
    y = spmul.grouped_linear(machine.put(x, BF16), w, machine.put(ends), gated=True, out_dtype="float32")
    np.testing.assert_allclose(get(y), gate * up, rtol=1e-4, atol=1e-2)


def test_the_whole_epilogue_in_each_library(place, rng):
    ends, x, w = np.array([4, 4, 19], np.int32), integers(rng, 21, 48), pruned(rng, 3, 26, 48)
    bias, scale, by_row, residual = (integers(rng, *shape) for shape in [(3, 26), (3, 26, 1), (21,), (21, 13)])

    def finish(sums, group, rows):
        gate, up = np.split(sums * scale[group].T * by_row[rows, None] + bias[group], 2, 1)
        return np.maximum(gate, 0) * up + residual[rows]

    out = place.put(residual)
    operands = place.put(x, np.float16), place.pack(w, np.float16), place.put(ends), place.put(bias)
    options = {"weight_scale": place.put(scale), "input_scale": place.put(by_row), "residual": out, "out": out}
    assert spmul.grouped_linear(*operands, activation="relu", gated=True, **options) is out
    assert_equal(out, looped(x, w, ends, finish))


@pytest.mark.parametrize(("rows", "features"), [(0, 8), (5, 0)])
def test_an_empty_result_may_have_scales(place, rng, rows, features):
    x, w = place.put(integers(rng, rows, 16), np.float16), np.zeros((2, features, 16), np.float32)
    scales = {"weight_scale": place.put(integers(rng, features)), "input_scale": place.put(integers(rng, rows))}
    grouped = spmul.grouped_linear(x, place.pack(w, np.float16), place.put(np.array([0, rows])), **scales)
    assert grouped.shape == spmul.linear(x, place.pack(w[0], np.float16), **scales).shape == (rows, features)


@pytest.mark.parametrize("ends", [[5, 3, 8], [2, 4, 9], [-1, 4, 8], [2, 2**31 - 1, 8], [2, 4, 2**40]])
def test_bad_ends_raise_on_the_cpu_and_give_nan_on_a_gpu(device, ends):
    x = torch.ones(8, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    w, ends = spmul.compress(spmul.prune(x.new_ones(3, 16, 64))), torch.tensor(ends, device=device)
    for rows in (x.detach(), x):
        if device == "cpu":
            with pytest.raises(spmul.ArgumentError, match="may not fall or pass the last row"):
                spmul.grouped_linear(rows, w, ends, activation="silu")
        else:
            assert (y := spmul.grouped_linear(rows, w, ends, activation="silu")).isnan().all()
    if device == "cuda":
        assert torch.autograd.grad(y.sum(), x)[0].isnan().all()


@pytest.mark.parametrize("wants_gradient", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ends": None}, "ends is a NoneType"),
        ({"ends": [2, 4]}, "ends is a list"),
        ({"ends": torch.tensor([2.0, 4.0])}, "expected int32 or int64"),
        ({"ends": torch.tensor([4])}, r"ends is \[1\]"),
        ({"x": torch.ones(1, 4, 8)}, r"expected \[rows, in\]"),
        ({"w": spmul.compress(torch.zeros(6, 8))}, r"expected \[groups, out, in\]"),
        ({"w": torch.zeros(2, 6, 8)}, "expected a Sparse24"),
        ({"bias": torch.ones(4, 6)}, r"bias is \[4, 6\]"),
        ({"bias": torch.ones(6) * 1j}, "bias has type .*; expected a real type"),
        ({"weight_scale": torch.ones(2, 3, 2)}, r"weight_scale is \[2, 3, 2\]"),
    ],
)
def test_bad_arguments_are_named(change, message, wants_gradient):
    given = {"x": torch.ones(4, 8), "w": spmul.compress(torch.zeros(2, 6, 8)), "ends": torch.tensor([2, 4])} | change
    given["x"] = given["x"].detach().requires_grad_(wants_gradient)
    with pytest.raises(spmul.Error, match=message):
        spmul.grouped_linear(**given)


@pytest.mark.parametrize("use", [*derivatives.DERIVATIVES, derivatives.fx_graph, derivatives.compiled])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_derivatives_and_traces(device, use):
    torch.manual_seed(0)
    bounds, dense = [1, 1, 3], spmul.prune(torch.randn(3, 2, 5, device=device))
    w, ends = spmul.compress(dense), torch.tensor(bounds, device=device)

    def ours(x, bias, scale, by_row, residual):
        options = {"weight_scale": scale, "input_scale": by_row, "residual": residual}
        return spmul.grouped_linear(x, w, ends, bias, activation="silu", gated=True, **options)

    def expected(x, bias, scale, by_row, residual):
        def finish(sums, group, rows):
            z = sums * scale[group] * by_row[rows].unsqueeze(1) + bias[group]
            return z.narrow(1, 0, 1) * z.narrow(1, 0, 1).sigmoid() * z.narrow(1, 1, 1) + residual[rows]

        return looped(x, dense, bounds, finish)

    shapes = (4, 5), (3, 2), (3, 2), (4,), (4, 1)
    derivatives.assert_agree(use, ours, expected, (torch.randn(shape, device=device) / 2 for shape in shapes))


def test_the_gradient_in_bfloat16(device, rng):
    bounds, dense = [0, 9, 9, 30], torch.tensor(pruned(rng, 4, 24, 64), device=device)
    x, dy = (torch.tensor(integers(rng, 33, width), device=device) for width in (64, 24))
    narrow = x.bfloat16().requires_grad_()
    spmul.grouped_linear(narrow, spmul.compress(dense.bfloat16()), torch.tensor(bounds, device=device)).backward(dy)
    assert torch.equal(narrow.grad.float(), looped(dy, dense.mT, bounds))


def routed(rng, device):
    dense = torch.tensor(pruned(rng, 4, 64, 128), device=device)
    x, w = torch.tensor(integers(rng, 40, 128), device=device), spmul.compress(dense.bfloat16())
    narrow = x.bfloat16()
    return x, dense, lambda ends: spmul.grouped_linear(narrow, w, ends, activation="relu", out_dtype=torch.float32)


def test_one_compiled_graph_serves_any_routing(device, rng):
    x, dense, multiply = routed(rng, device)
    compiled = torch.compile(multiply, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for stance, bounds in ("default", [10, 20, 30, 40]), ("fail_on_recompile", [0, 33, 33, 35]):
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(torch.tensor(bounds, device=device)), looped(x, dense, bounds).relu())


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_routing(rng):
    x, dense, multiply = routed(rng, "cuda")
    ends, graph = torch.tensor([10, 20, 30, 40], dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = multiply(ends)
    for bounds in [0, 33, 33, 35], [40, 40, 40, 40], [0, 0, 0, 0]:
        ends.copy_(torch.tensor(bounds))
        graph.replay()
        assert torch.equal(y, looped(x, dense, bounds).relu())
