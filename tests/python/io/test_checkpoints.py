"""save, load and pickle."""

import errno
import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import spmul
from spmul._io.model_folder import Form, describe
from spmul._io.safetensors_file import Entry

KEPT = Path(__file__).parents[1] / "data"
TYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def any_bits(shape, dtype, seed=0):
    """A pruned weight with every kind of value, and with groups of no, one and two nonzeros."""
    rng = np.random.default_rng(seed)
    w = rng.integers(0, 256, (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    w[rng.random(shape) < 0.5] = 0
    with np.errstate(invalid="ignore"):
        w[w == 0] = 0  # Negative zero is zero.
    return spmul.prune(w)


def described(value):
    is_sparse = isinstance(value, spmul.Sparse24)
    dense = value.to("cpu", framework="numpy").to_dense() if is_sparse else value
    return is_sparse and value.pattern, dense.dtype, dense.shape, dense.tobytes()


def assert_same_tensors(actual, expected):
    assert {name: described(each) for name, each in actual.items()} == {
        name: described(each) for name, each in expected.items()
    }


def kept_tensors():
    """What data/version-1.* hold. Neither those files nor this function may ever change."""
    w = np.array([[1, 0, 2, 0, 0, 0, 3, 4, -6], [0, 5, 0, 6, 7, 8, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0, -2, 1]])
    return {
        **{np.dtype(dtype).name: spmul.compress(w.astype(dtype)) for dtype in TYPES},
        "layer.weight": spmul.compress(w.astype(np.int8)),
        "layer.weight_scale": np.array([[0.5], [1], [2]], np.float32),
        "layer.bias": np.arange(3).astype(ml_dtypes.bfloat16),
        "batch": spmul.compress(np.stack([w, -w]).astype(np.float16)),
        "transposed": spmul.compress(w.astype(np.float16)).T,
        "tf32": spmul.compress(w[:, :4].astype(np.float32), pattern="1:2"),
    }


def test_files_of_the_first_release_still_open():
    assert_same_tensors(spmul.load(KEPT / "version-1.safetensors"), kept_tensors())
    weights = {name: value for name, value in kept_tensors().items() if isinstance(value, spmul.Sparse24)}
    assert_same_tensors(pickle.loads((KEPT / "version-1.pickle").read_bytes()), weights)


def kept_arrays():
    """What data/version-1-arrays.safetensors holds, in its order."""
    types = ["bool", "uint8", "int16", "uint64", "float64", "complex64", ml_dtypes.float8_e5m2]
    arrays = {np.dtype(dtype).name: np.arange(3).astype(dtype) for dtype in types}
    return {"empty": np.zeros((0, 4)), **arrays, "scalar": np.array(3), "näme 😀": np.zeros(0, np.int8)}


def test_arrays_of_the_first_release_still_open_in_their_order():
    loaded = spmul.load(KEPT / "version-1-arrays.safetensors")
    assert_same_tensors(loaded, kept_arrays())
    assert list(loaded) == list(kept_arrays())


def test_a_pickle_names_no_private_module():
    w = spmul.compress(np.eye(4, dtype=np.float16))
    for value in (w, spmul.as_sparse(np.eye(4)), spmul.Activation("relu"), spmul.tune(w.to_dense(), w)):
        assert b"spmul._" not in pickle.dumps(value)
        assert repr(pickle.loads(pickle.dumps(value))) == repr(value)


def test_quantized_files_of_the_first_release_still_open():
    loaded = spmul.load(KEPT / "version-1-quantized.safetensors")
    assert {name: (w.bits, w.group_size, w.dtype) for name, w in loaded.items()} == {
        "four.weight": (4, 128, np.float16),
        "eight": (8, None, ml_dtypes.bfloat16),
    }
    groups = {"four.weight": [[7, 0, -3, 0], [0, 0.5, 0, -3.5]], "eight": [[127, 0, -3, 0], [0, 0.5, 0, -63.5]]}
    for name, w in loaded.items():
        assert w.to_dense().tolist() == np.tile(groups[name], 33).tolist()


@pytest.mark.parametrize("dtype", TYPES)
def test_every_bit_comes_back(tmp_path, dtype):
    shapes = [*((3, cols) for cols in range(10)), (0, 8), (130, 67), (2, 3, 5, 12), (70, 4100)]
    tensors = {str(shape): spmul.compress(any_bits(shape, dtype)) for shape in shapes}
    spmul.save(tmp_path / "w.safetensors", tensors)
    assert_same_tensors(spmul.load(tmp_path / "w.safetensors"), tensors)
    assert_same_tensors(pickle.loads(pickle.dumps(tensors)), tensors)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("device", "framework"),
    [("cpu", "torch"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("torch", "cupy"))],
)
def test_files_cross_devices_and_libraries_exactly(tmp_path, device, framework, dtype):
    pytest.importorskip(framework)
    if framework == "cupy" and "float8" in np.dtype(dtype).name:
        pytest.skip("CuPy has no fp8 arrays")
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    tensors = {"w": spmul.compress(any_bits((130, 77), dtype)), "b": any_bits((1, 130), dtype)[0]}
    spmul.save(first, tensors)
    moved = spmul.load(first, device=device, framework=framework)
    assert type(moved["b"]).__module__ == framework
    assert moved["w"].device == moved["b"].device == tensors["w"].to(device, framework=framework).device
    spmul.save(second, {**moved, "w": pickle.loads(pickle.dumps(moved["w"]))})
    assert first.read_bytes() == second.read_bytes()


def test_the_file_follows_the_convention(tmp_path):
    w = np.array([[1, 0, 2, 0, 0, 0, 3, 4], [0, 5, 0, 6, 7, 8, 0, 0]], np.float16)
    spmul.save(tmp_path / "w.safetensors", {"p": spmul.compress(w)})
    with safetensors.safe_open(tmp_path / "w.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "spmul.version": "1"}
    expected = {
        "p.compressed": np.array([[1, 2, 3, 4], [5, 6, 7, 8]], np.float16),
        "p.bitmask": np.array([[0xC5], [0x3A]], np.uint8),
        "p.shape": np.array([[2], [8]], np.int64),
    }
    assert_same_tensors(safetensors.numpy.load_file(tmp_path / "w.safetensors"), expected)


@pytest.mark.parametrize("name", ["p", "p.weight"])
def test_another_writers_shards_load(tmp_path, name):
    """Its kept values may be zeros of either sign, and a weight's parts may lie in different shards."""
    shards = {
        "a.safetensors": {f"{name}.compressed": np.array([[0, 2, -0.0, -0.0]], np.float16), "bias": np.ones(1)},
        "b.safetensors": {f"{name}.bitmask": np.array([[0xCA]], np.uint8), f"{name}.shape": np.array([[1], [8]])},
    }
    for shard, tensors in shards.items():
        safetensors.numpy.save_file(tensors, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {key: shard for shard in shards for key in shards[shard]}}))
    for path in (index, tmp_path):
        loaded = spmul.load(path)
        assert loaded.keys() == {name, "bias"}
        assert loaded[name].to_dense().tolist() == [[0, 0, 0, 2, 0, 0, 0, 0]]


def test_a_model_folder_loads_whole_or_by_its_file(tmp_path, command):
    w = np.tile(np.array([0, 7, 0, -3], np.float16), (2, 2))
    weights = {"plain": spmul.compress(w), "int8": spmul.compress(w.astype(np.int8)), "four": spmul.quantize(w)}
    others = {"int8.weight_scale": np.ones((2, 1), np.float32), "head.weight": w + 1}
    kept = np.tile([7, -3], (2, 2))
    stored = {
        "plain.weight": kept.astype(np.float16),
        "int8.weight": kept.astype(np.int8),
        "four.weight": np.full((2, 2), 0xD7, np.uint8),
        "four.weight_scale": np.ones((2, 1), np.float16),
        **{f"{layer}.bitmask": np.full((2, 1), 0xAA, np.uint8) for layer in weights},
    }
    forms = {"plain": Form(8), "int8": Form(8, quantize="int8"), "four": Form(8, bits=4, group_size=128)}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": describe(forms)}))
    safetensors.numpy.save_file(stored | others, tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert_same_tensors(spmul.load(path), weights | others)
    assert "3 of 4 layers are 2:4" in command("inspect", tmp_path)[1]

    spmul.save(tmp_path / "unrelated.safetensors", weights)
    assert_same_tensors(spmul.load(tmp_path / "unrelated.safetensors"), weights)
    del stored["plain.bitmask"]
    safetensors.numpy.save_file(stored | others, tmp_path / "model.safetensors")
    with pytest.raises(spmul.FormatError, match=r"'plain\.bitmask' is missing"):
        spmul.load(tmp_path)


def test_dense_arrays_of_any_layout_go_along(tmp_path):
    grid = np.arange(24.0).reshape(4, 6)
    tensors = {"scalar": np.array(3), "empty": grid[:0], "strided": grid.T[::-2], "mask": grid > 3, "näme.shape": grid}
    spmul.save(tmp_path / "d.safetensors", {**tensors, "swapped": grid.astype(">f8")})
    loaded = spmul.load(tmp_path / "d.safetensors")
    assert_same_tensors(loaded, {**tensors, "swapped": grid})
    assert loaded["mask"].flags.writeable


W = spmul.compress(np.eye(4, dtype=np.float16))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([W], "tensors is a list"),
        ({1: W}, "named 1"),
        ({"__metadata__": np.ones(1)}, "named '__metadata__'"),
        ({"\ud800": W}, "named '.ud800'"),
        ({"p": [1, 2]}, "'p' is a list"),
        ({"p": np.ones(2, np.complex128)}, "'p' has type complex128"),
        ({"p": W, "p.weight": W}, "two tensors would be stored as 'p.bitmask'"),
        ({"p": W, "p.shape": np.ones(1)}, "two tensors would be stored as 'p.shape'"),
        ({"p.compressed": np.ones(1), "p.bitmask": np.ones(1)}, "'p.shape' is missing"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(tmp_path, tensors, message):
    with pytest.raises(spmul.Error, match=message):
        spmul.save(tmp_path / "w.safetensors", tensors)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, fault):
    def fail(descriptor):
        raise fault

    path = tmp_path / "w.safetensors"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        spmul.save(path, {"p": W})
    assert [(each, each.read_bytes()) for each in tmp_path.iterdir()] == [(path, b"old")]


def version(value):
    return {"w": spmul.compress(value * np.eye(4, dtype=np.float16)), "b": np.full(4, value)}


def load_beside(monkeypatch, path, write):
    """Calls `write` once the first tensor has been read."""
    read = Entry.read

    def read_then_write(entry):
        monkeypatch.setattr(Entry, "read", read)
        data = read(entry)
        write()
        return data

    monkeypatch.setattr(Entry, "read", read_then_write)
    return spmul.load(path)


def test_a_load_beside_a_save_gives_one_version(tmp_path, monkeypatch):
    spmul.save(path := tmp_path / "w.safetensors", version(1))
    assert_same_tensors(load_beside(monkeypatch, path, lambda: spmul.save(path, version(2))), version(1))
    assert_same_tensors(spmul.load(path), version(2))


def test_a_load_beside_a_copy_over_its_file_is_refused(tmp_path, monkeypatch):
    spmul.save(path := tmp_path / "w.safetensors", version(1))
    spmul.save(other := tmp_path / "other.safetensors", version(2))
    os.utime(path, (0, 0))
    with pytest.raises(spmul.FormatError, match="was overwritten while"):
        load_beside(monkeypatch, path, lambda: path.write_bytes(other.read_bytes()))


def test_a_load_leaves_no_file_open(tmp_path):
    spmul.save(path := tmp_path / "w.safetensors", version(1))
    loaded = spmul.load(path)
    assert loaded and path not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]
