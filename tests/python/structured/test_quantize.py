"""spmul.quantize: its values, its products, and its form in files and pickles."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.numpy

import spmul
from places import BF16, assert_equal, get, integers, pruned

each_kind = pytest.mark.parametrize(
    ("dtype", "bits", "group_size"),
    [(np.float16, 4, 128), (BF16, 4, 32), (BF16, 8, 64), (np.float16, 8, None), (BF16, 4, 256)],
)


def random_weight(rng, dtype, *shape):
    return (pruned(rng, *shape) * rng.standard_normal(shape)).astype(dtype)


def rounded(w, bits, group_size):
    """What the manual says that quantize does."""
    values, top = w.astype(np.float32), np.float32(2 ** (bits - 1) - 1)
    size = group_size or w.shape[-1]
    for first in range(0, w.shape[-1], size):
        group = values[..., first : first + size]
        scale = (abs(group).max(-1, keepdims=True) / top).astype(w.dtype).astype(np.float32)
        group[...] = np.rint(group / np.where(scale == 0, 1, scale)) * scale
    return values.astype(w.dtype)


def assert_alike(found, expected):
    assert repr(found) == repr(expected)
    np.testing.assert_array_equal(get(found._buffer), get(expected._buffer))


@each_kind
def test_values_are_levels_times_scales(place, rng, dtype, bits, group_size):
    w = random_weight(rng, dtype, 2, 3, 67, 301)
    packed = spmul.quantize(place.put(w), bits=bits, group_size=group_size)
    assert (packed.shape, packed.bits, packed.group_size) == (w.shape, bits, group_size)
    assert_equal(packed.to_dense(), rounded(w, bits, group_size))
    assert_equal(packed.T.to("cpu", framework="numpy").to_dense(), rounded(w, bits, group_size).swapaxes(-1, -2))


@each_kind
@pytest.mark.parametrize("tokens", [1, 16, 150])
def test_products_are_those_of_the_dense_form(machine, rng, dtype, bits, group_size, tokens):
    packed = spmul.quantize(machine.put(random_weight(rng, dtype, 131, 1160)), bits=bits, group_size=group_size)
    x, bias = integers(rng, tokens, 1160), integers(rng, 131)
    expected = x.astype(np.float64) @ get(packed.to_dense()).astype(np.float64).T
    y = spmul.linear(machine.put(x, dtype), packed, machine.put(bias), activation="relu", out_dtype="float32")
    np.testing.assert_allclose(get(y), np.maximum(expected + bias, 0), atol=2e-3)
    np.testing.assert_allclose(
        get(spmul.matmul(packed, machine.put(x.T, dtype), out_dtype="float32")), expected.T, atol=2e-3
    )


def test_an_infinity_reaches_its_own_output_alone(machine, rng):
    w = random_weight(rng, np.float16, 4, 256)
    w[2, 128:132] = np.inf, 0, 0, 1
    y = get(spmul.linear(machine.put(np.ones((1, 256)), np.float16), spmul.quantize(machine.put(w))))
    assert np.isnan(y[0]).tolist() == [False, False, True, False]


def test_four_bits_take_a_fifth_of_the_memory():
    w = np.zeros((256, 1024), np.float16)
    assert spmul.quantize(w).nbytes == w.size * (2 + 1 + 16 / 128) / 8
    assert (spmul.compress(w).bits, spmul.compress(w).group_size) == (None, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0}, "bits is 0"),
        ({"bits": 4.0}, "bits is 4.0"),
        ({"bits": None}, "bits is None"),
        *(({"group_size": size}, f"group_size is {size!r}") for size in (0, -1, 16, 192, 2**40, 128.0, "128")),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(spmul.ArgumentError, match=message):
        spmul.quantize(np.zeros((4, 8), np.float16), **options)


def test_bad_weights(machine):
    with pytest.raises(spmul.DTypeError, match="expected fp16 or bf16"):
        spmul.quantize(machine.put(np.zeros((4, 8), np.float32)))
    w = np.zeros((4, 8), np.float16)
    w[3, 4:7] = 100, 100, 1e-3  # Rounding would hide the third.
    with pytest.raises(spmul.PatternError) as caught:
        spmul.quantize(machine.put(w))
    assert (caught.value.row, caught.value.column) == (3, 4)


@each_kind
def test_copies_pickles_and_files_are_exact(place, rng, tmp_path, dtype, bits, group_size):
    weights = {}
    for shape in [(67, 301), (2, 3, 5, 1), (0, 8), (3, 0), (0, 2, 6)]:
        w = random_weight(rng, dtype, *shape)
        w[..., :1, :1] *= dtype(np.nan) if shape[-1] == 1 else 1
        weights[f"{shape}.weight"] = spmul.quantize(place.put(w), bits=bits, group_size=group_size)
    weights["turned"] = weights["(67, 301).weight"].T
    spmul.save(tmp_path / "w.safetensors", weights)
    loaded = spmul.load(tmp_path / "w.safetensors", device=place.device, framework=place.framework)
    assert loaded.keys() == weights.keys()
    for name, weight in weights.items():
        for twin in (loaded[name], pickle.loads(pickle.dumps(weight)), copy.copy(weight), copy.deepcopy(weight)):
            assert_alike(twin, weight)


def stored_parts():
    """Written out by hand: files in this form must open for ever."""
    return {
        "w.levels": np.array([[0x97, 0x18], [0x00, 0xF0]], np.uint8),
        "w.bitmask": np.array([[0b01011010], [0b00110011]], np.uint8),
        "w.shape": np.array([[2], [7]], np.int64),
        "w.scales": np.array([[0.5], [-3]], np.float16),
        "w.quantization": np.array([4, 32], np.int64),
    }


def test_the_stored_form(tmp_path, command):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file(stored_parts(), path)
    loaded = spmul.load(path)
    assert_equal(loaded["w"].to_dense(), [[0, 3.5, 0, -3.5, -4, 0, 0.5], [0, 0, 0, 0, 0, 3, 0]])
    spmul.save(path, loaded)
    np.testing.assert_equal(safetensors.numpy.load_file(path), stored_parts())
    status, out, _ = command("inspect", path)
    assert status == 0
    assert "w 2x7 4-bit float16 yes, packed 10 B" in " ".join(out.split())


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("levels", None, "'w.levels' is missing"),
        ("scales", None, "'w.scales' is missing"),
        ("quantization", None, "'w.quantization' is missing"),
        ("quantization", np.array([3, 32]), "bits is 3"),
        ("quantization", np.array([4, -128]), "group_size is -128"),
        ("quantization", np.array([4, 32, 1]), r"expected \[2\]"),
        ("quantization", np.array([8, 32]), "'w.levels' has type uint8; expected int8"),
        ("scales", np.ones((2, 2), np.float16), r"expected \[2, 1\]"),
        ("scales", np.ones((2, 1), np.float32), "expected float16 or bfloat16"),
        ("shape", np.array([[2], [-7]]), "sizes of 0 or more"),
        ("shape", np.array([[2], [2**62]]), "'w.levels' has shape"),
        ("bitmask", np.array([[0b01011011], [0b00110011]], np.uint8), "two bits in each group"),
    ],
)
def test_damaged_parts_are_neither_loaded_nor_saved(tmp_path, part, value, message):
    parts = {name: array for name, array in (stored_parts() | {f"w.{part}": value}).items() if array is not None}
    safetensors.numpy.save_file(parts, tmp_path / "w.safetensors")
    with pytest.raises(spmul.FormatError, match=message):
        spmul.load(tmp_path / "w.safetensors")
    with pytest.raises(spmul.FormatError, match=message):
        spmul.save(tmp_path / "w.safetensors", parts)


def test_files_with_changed_bytes_load_or_are_refused(tmp_path, rng):
    path, content, refused = tmp_path / "w.safetensors", safetensors.numpy.save(stored_parts()), 0
    for _ in range(300):
        changed = bytearray(content)
        changed[-int(rng.integers(1, 43))] = rng.choice([0, 1, 4, 8, 64, 128, 255])  # The tensors take 42 bytes.
        path.write_bytes(changed)
        try:
            assert spmul.is_pruned(spmul.load(path)["w"].to_dense())
        except spmul.FormatError:
            refused += 1
    assert 0 < refused < 300


def test_names_that_would_be_misread_are_not_saved(tmp_path):
    weight = spmul.quantize(np.zeros((2, 8), np.float16))
    for other in ("w.scales", "w.compressed"):
        with pytest.raises(spmul.ArgumentError, match=other):
            spmul.save(tmp_path / "w.safetensors", {"w": weight, other: np.zeros(1)})
