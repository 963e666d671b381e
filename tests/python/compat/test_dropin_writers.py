"""Buffers that the drop-in did not compress: refused by default, and right once their writer is named.

dropin-buffers.npz holds what the drop-in of spmul 0.1.0, and cuSPARSELt 0.8.0 on an H100, made of `weight_of` a case.
"""

from ctypes import c_void_p
from pathlib import Path

import numpy as np
import pytest
from cusparselt_client import COL, INVALID_VALUE, ROW, CallError, Client, Gpu, Host
from cusparselt_oracle import wrong_elements
from cusparselt_products import PRODUCTS, Run, batched, groups_of, product, run_compress
from cusparselt_workers import outcomes_of

from spmul._core.machine import gpu_info
from spmul.compat._dropin import PATH, pytorchs_library

SIZES = (96, 32, 160)  # No multiple of either order's blocks.
CASES = {
    "fp16": product("fp16", sizes=SIZES),
    "fp32": product("fp32", sizes=SIZES),
    "int8": product("int8", "int32", sizes=SIZES),
    "e4m3-b": product("e4m3", "bf16", side="b", sizes=SIZES[1::-1] + SIZES[2:]),
    "bf16-by-columns": product(orders=(COL, ROW, COL), sizes=SIZES, padding=16),
    "bf16-batches": batched(product(sizes=SIZES), 128),
}
SAMPLES = Path(__file__).parents[1] / "data" / "dropin-buffers.npz"
WRITERS = ["pytorch", "nvidia"]


def weight_of(case):
    """Small integers from a formula, since NumPy does not promise a seed's numbers. Some groups are not full."""
    storage = np.zeros(case.weight.elements, np.int64)
    groups = groups_of(case, storage)
    noise = np.arange(groups.size, dtype=np.uint64).reshape(groups.shape) ** 3 % 8191
    groups[...] = (noise.astype(np.int64) % 7 - 3) * (noise.argsort(-1, kind="stable") < groups.shape[-1] // 2)
    return storage


@pytest.fixture
def client_for(device, monkeypatch):
    def make(writer):
        if writer == "nvidia" and device == "cuda" and gpu_info().compute_capability != 90:
            pytest.skip("NVIDIA's order is known only for Hopper")
        monkeypatch.setenv("SPMUL_DROPIN_DEVICE", device)
        monkeypatch.setenv("SPMUL_DROPIN_WRITER", writer)
        return Client(PATH, Host() if device == "cpu" else Gpu())

    return make


def run_on(client, case, buffer, weight=None):
    run = Run(client, case)
    if weight is not None:
        run.inputs[case.side][...] = weight
    run.memory |= {case.side: client.memory.upload(buffer), "workspace": None}
    return run


def run_on_sample(client, writer, name):
    with np.load(SAMPLES) as samples:
        return run_on(client, CASES[name], samples[f"{writer}-{name}"], weight_of(CASES[name]))


def is_filled(run):
    """Whether the result is all NaN, or its integer stand-in, and the padding around it is as it was."""
    result, expected = run.result(), run.inputs["c" if run.case.in_place else "d"].copy()
    fill = b"\x80" if run.case.d.type.startswith("int") else b"\xff"
    run.case.d.view(expected)[...] = np.frombuffer(fill * result.itemsize, result.dtype)
    return result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_stored_buffer_is_right_once_its_writer_is_named(client_for, writer, name):
    run = run_on_sample(client_for(writer), writer, name)
    before = run.client.memory.download(run.memory[run.case.side], like := np.empty(8192, np.uint8))
    for function in "Matmul", "MatmulSearch":
        run.memory["d"] = run.client.memory.upload(run.inputs["d"])
        run.multiply(function)
        assert wrong_elements(run.case, run.inputs, run.result()) == 0
    assert np.array_equal(run.client.memory.download(run.memory[run.case.side], like), before)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("writer", WRITERS)
def test_by_default_it_gives_no_numbers_and_the_cause_is_named(client_for, device, writer, name, capfd):
    client = client_for("")
    stored, own = run_on_sample(client, writer, name), Run(client, CASES[name])
    own.compress()
    own.multiply()  # This reports any refusal that an earlier test left.
    capfd.readouterr()
    if device == "cpu":
        with pytest.raises(CallError) as caught:
            stored.multiply()
        assert caught.value.status == INVALID_VALUE
        assert stored.result().tobytes() == stored.inputs["d"].tobytes()
    else:
        stored.multiply()
        assert is_filled(stored)
    own.multiply()
    assert wrong_elements(own.case, own.inputs, own.result()) == 0
    assert capfd.readouterr().err.count("set SPMUL_DROPIN_WRITER=nvidia if") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_shorter_buffer_is_not_read_past_its_end(client_for, capfd):
    client, page = client_for(""), np.zeros(2 << 20, np.uint8)
    with np.load(SAMPLES) as samples:
        buffer = samples["nvidia-fp16"]
        assert buffer.size < samples["pytorch-fp16"].size
    run, own = run_on(client, CASES["fp16"], buffer), Run(client, CASES["fp16"])
    page[-buffer.size :] = buffer
    run.memory[run.case.side] = c_void_p(client.memory.upload(page).value + page.size - buffer.size)
    run.multiply()
    assert is_filled(run)
    own.compress()
    own.multiply()
    assert "set SPMUL_DROPIN_WRITER=nvidia if" in capfd.readouterr().err


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("writer", ["nvidia", "pytorch"])
def test_the_variable_says_nothing_of_the_dropins_own_buffers(client_for, writer, name):
    run = Run(client_for(writer), CASES[name])
    run.compress()
    run.multiply()
    assert wrong_elements(run.case, run.inputs, run.result()) == 0


@pytest.mark.parametrize("type_name", ["fp16", "fp32", "int8"])
def test_a_weight_of_zeros_carries_the_mark(client_for, type_name):
    run = Run(client_for(""), CASES[type_name])
    run.inputs["a"][...] = 0
    run.memory["a"] = run.client.memory.upload(run.inputs["a"])
    run.compress()
    run.multiply()
    assert not run.result().any()


def test_an_unknown_writer_is_refused(client_for):
    with pytest.raises(CallError) as caught:
        client_for("cutlass")
    assert caught.value.status == INVALID_VALUE


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_what_nvidias_library_compresses_now(client_for):
    if pytorchs_library() is None:
        pytest.skip("needs NVIDIA's cuSPARSELt: pip install nvidia-cusparselt-cu13")
    told, untold = client_for("nvidia"), client_for("")
    cases = {name: case for name, case in PRODUCTS.items() if name.startswith(("layout", "size", "batch", "type"))}
    cases = {name: case for name, case in cases.items() if not (name.startswith("batch") and case.by_descriptor)}
    cases["fp32-by-columns"] = product("fp32", orders=(COL, ROW, COL), sizes=SIZES)
    cases["fp32-batches"], cases["fp32-small"] = batched(CASES["fp32"]), product("fp32", sizes=(24, 8, 40))
    cases["batches-by-columns"] = batched(CASES["bf16-by-columns"])
    jobs = {name: (run_compress, case) for name, case in cases.items()}
    buffers = outcomes_of(pytorchs_library(), jobs, processes=2, seconds=20)
    buffers = {name: buffer for name, buffer in buffers.items() if isinstance(buffer, np.ndarray)}
    wrong = []
    for name, buffer in buffers.items():
        named, unnamed = (run_on(client, cases[name], buffer) for client in (told, untold))
        for run in named, unnamed:
            run.multiply()
        if wrong_elements(named.case, named.inputs, named.result()) or not is_filled(unnamed):
            wrong.append(name)
    assert wrong == []
    assert len(buffers) > 100
