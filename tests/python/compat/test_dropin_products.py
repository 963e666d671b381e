"""The values that the drop-in computes, on the CPU and on a GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t

import numpy as np
import pytest
from cusparselt_client import TILE, Matrix, Plan
from cusparselt_oracle import wrong_elements
from cusparselt_products import Run, groups_of, product


def assert_right(run):
    assert wrong_elements(run.case, run.inputs, run.result()) == 0


def test_the_oracle_sees_one_wrong_element(on_host):
    run = Run(on_host, product("fp16", padding=16))
    run.compress()
    run.multiply()
    for index in 5, run.case.d.ld - 1:  # The second is padding.
        spoilt = run.result()
        spoilt[index] *= 1.01
        assert wrong_elements(run.case, run.inputs, spoilt) == 1


def test_one_searched_plan_serves_several_weights(client):
    case = product("fp16", prune_method=TILE)
    first = Run(client, case)
    first.compress()
    first.multiply("MatmulSearch")
    runs = [Run(client, case, seed, first.objects) for seed in range(1, 5)]
    for run in runs:
        run.inputs["a"] = run.prune()
        run.compress("unpruned")
    for run in runs:
        run.multiply()
    for run in runs:
        assert_right(run)


def test_threads_share_a_handle_and_a_plan_made_on_another(client):
    case = product(sizes=(256, 16, 512))
    objects = Plan(client, case)
    runs = [Run(client, case, seed, objects) for seed in range(2)]
    for run in runs:
        run.compress()
    streams = [client.memory.new_stream() for _ in runs]
    client.memory.wait()

    def repeat(run, stream):
        for _ in range(50):
            run.multiply(stream=stream)

    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(repeat, runs, streams))
    for run in runs:
        assert_right(run)


def test_the_check_writes_its_flag_either_way(client):
    run = Run(client, product())
    assert run.flag(before=7) == 1
    run.prune()
    assert run.flag(before=1) == 0


def test_c_is_not_read_when_beta_is_zero(client):
    run = Run(client, product())
    run.memory["c"] = client.memory.upload(np.full_like(run.inputs["c"], np.nan))
    run.compress()
    run.multiply()
    assert_right(run)


def test_a_search_gives_the_product_but_never_spoils_c(client):
    apart, in_place = (Run(client, product(beta=1, in_place=choice)) for choice in (False, True))
    for run in apart, in_place:
        run.compress()
        run.multiply("MatmulSearch")
    assert_right(apart)
    assert in_place.result().tobytes() == in_place.inputs["c"].tobytes()


def test_a_search_reports_to_the_selection_an_id_that_repeats_its_result(client):
    run = Run(client, product(sizes=(512, 16, 1024)))
    objects, unsearched = run.objects, 7
    client.set(objects.selection, "config_id", unsearched)
    run.compress()
    run.multiply("MatmulSearch")
    assert client.get(objects.selection, "config_id") != unsearched
    again = Run(client, run.case)
    for name in "config_id", "split_k", "split_k_mode", "split_k_buffers":
        client.set(again.objects.selection, name, client.get(objects.selection, name))
    client.call("MatmulPlanInit", again.objects.plan, again.objects.matmul, again.objects.selection)
    again.compress()
    again.multiply()
    assert again.result().tobytes() == run.result().tobytes()


def test_a_search_leaves_alone_a_selection_that_was_replaced(on_host):
    run = Run(on_host, product())
    on_host.call("MatmulAlgSelectionInit", run.objects.selection, run.objects.matmul, 0)
    on_host.set(run.objects.selection, "config_id", 7)
    run.compress()
    run.multiply("MatmulSearch")
    assert on_host.get(run.objects.selection, "config_id") == 7


def test_every_configuration_gives_the_product(client):
    run = Run(client, product("int8", "int32", sizes=(128, 16, 256)))
    objects, results = run.objects, set()
    run.compress()
    for config in range(client.get(objects.selection, "config_max_id")):
        client.set(objects.selection, "config_id", config)
        client.call("MatmulPlanInit", objects.plan, objects.matmul, objects.selection)
        for _ in range(2):  # The second call finds the configuration remembered.
            run.memory["d"] = client.memory.upload(run.inputs["d"])
            run.multiply()
            results.add(run.result().tobytes())
    assert len(results) == 1
    assert_right(run)


def test_a_plan_outlives_its_descriptors_and_keeps_its_bias(on_host):
    run = Run(on_host, product(attributes={"bias": "bf16"}))
    run.compress()
    for matrix in run.objects.a, run.objects.b, run.objects.c, run.objects.d:
        on_host.check("MatDescriptorDestroy", matrix)
    on_host.check("MatmulAlgSelectionDestroy", run.objects.selection)
    for start in range(504, -8, -8):  # As a stack frame is reused.
        ctypes.memset(byref(run.objects.matmul, start), 0x55, 8)
        run.multiply()
        assert_right(run)


def test_objects_work_when_copied_to_any_address(on_host):
    run = Run(on_host, product())
    storage = ctypes.create_string_buffer(b"\xaa" * 1024)
    ctypes.memmove(byref(storage, 1), run.objects.plan, 512)
    run.objects.plan = byref(storage, 1)
    run.compress()
    run.multiply("MatmulSearch")
    assert_right(run)
    assert storage.raw[:1] + storage.raw[513:1024] == b"\xaa" * 512


@pytest.mark.parametrize(("type_name", "size"), [("fp16", 18432), ("int8", 10240)])
def test_the_compressed_size_is_what_pytorch_slices(on_host, type_name, size):
    sizes = c_size_t(), c_size_t(1)
    matrix = on_host.describe(Matrix(128, 128, type_name, structured=True))
    on_host.call("SpMMACompressedSize2", matrix, *map(byref, sizes))
    assert [reported.value for reported in sizes] == [size, 0]


def as_pytorch_writes(values, positions):
    """The buffer for `values` and their `positions`, both [rows, groups, 2], by the formula of PyTorch's kernel."""
    rows = len(values)
    r, c = np.ogrid[:rows, : 4 * values.shape[1] : 4]
    word = 512 * (r // 128 + rows // 128 * (c // 64)) + 256 * (c // 32 % 2) + 64 * (r // 32 % 4)
    word = word + 8 * (r % 8) + 4 * (r // 16 % 2) + 2 * (c // 16 % 2) + r // 8 % 2
    words = np.zeros(word.size // 4, np.uint16)
    np.bitwise_or.at(words, word, ((positions[..., 0] | positions[..., 1] << 2) << (c % 16)).astype(np.uint16))
    return np.frombuffer(values.tobytes() + words.tobytes(), np.uint8)


@pytest.mark.parametrize("kernel", ["narrow", "wide", "mma"])
@pytest.mark.parametrize("type_name", ["fp16", "bf16"])
def test_pytorchs_own_form_with_positions_equal_or_out_of_order(request, device, monkeypatch, type_name, kernel):
    monkeypatch.setenv("SPMUL_DROPIN_WRITER", "pytorch")
    monkeypatch.setenv("SPMUL_KERNEL", kernel)
    client = request.getfixturevalue("client")
    run = Run(client, product(type_name, sizes=(256, 24, 384)))
    rng, groups = np.random.default_rng(1), groups_of(run.case, run.inputs["a"])[0]
    positions = rng.integers(0, 4, (*groups.shape[:2], 2))
    values = rng.standard_normal(positions.shape)
    is_spare = (positions[..., :1] >= positions[..., 1:]) & (rng.integers(0, 2, (*groups.shape[:2], 1)) == [0, 1])
    values = np.where(is_spare | (rng.random(values.shape) < 0.1), 0, values).astype(groups.dtype)
    groups[...] = ((positions[..., None] == np.arange(4)) * values.astype(np.float32)[..., None]).sum(-2)
    run.compress()
    run.memory["a"] = client.memory.upload(as_pytorch_writes(values, positions))
    run.multiply()
    assert_right(run)
