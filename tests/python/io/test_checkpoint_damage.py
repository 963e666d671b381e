"""A damaged checkpoint gets an error that names the tensor, and costs no memory."""

import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import spmul
from fuzzing import mutated, seeds

DATA = Path(__file__).parents[1] / "data"


def parts():
    return {
        "p.compressed": np.ones((3, 6), np.float16),
        "p.bitmask": np.full((3, 2), [0x35, 0x03], np.uint8),
        "p.shape": np.array([[3], [10]]),
    }


def refusal(path):
    tracemalloc.start()
    try:
        with pytest.raises(spmul.FormatError) as caught:
            spmul.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    return str(caught.value)


def split(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def joined(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.safetensors"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("p.bitmask", np.array([[0x35, 3], [0x35, 3], [0x37, 3]], np.uint8), "0b00110111 at row 2, column 0"),
        ("p.bitmask", np.array([[0x35, 3], [0x15, 3], [0x35, 3]], np.uint8), "0b00010101 at row 1, column 0"),
        ("p.bitmask", np.full((3, 2), [0x35, 0x05], np.uint8), "0b00000101 at row 0, column 8"),
        ("p.bitmask", np.full((3, 2), [0x35, 0x33], np.uint8), "0b00110011 at row 0, column 8"),
        ("p.bitmask", np.full((3, 3), 0x33, np.uint8), "shape [3, 3]; expected [3, 2]"),
        ("p.bitmask", np.zeros((3, 2), np.int8), "type int8"),
        ("p.bitmask", None, "missing"),
        ("p.compressed", np.ones((3, 5), np.float16), "shape [3, 5]; expected [3, 6]"),
        ("p.compressed", np.ones((3, 6)), "type float64"),
        ("p.compressed", None, "missing"),
        ("p.shape", np.array([[2**40], [2**40]]), "holds [1099511627776, 1099511627776]"),
        ("p.shape", np.array([[-3], [10]]), "holds [-3, 10]"),
        ("p.shape", np.array([[3.0], [10]]), "type float64"),
        ("p.shape", np.zeros(1 << 18, np.int64), "shape [262144]"),
        ("p.row_offsets", np.zeros(3, np.int64), "unstructured"),
        ("p", np.zeros(3), "both a tensor and a 2:4 weight"),
    ],
)
def test_parts_that_disagree(path, name, value, message):
    safetensors.numpy.save_file(parts(), path)
    assert spmul.load(path)["p"].shape == (3, 10)
    safetensors.numpy.save_file({key: part for key, part in {**parts(), name: value}.items() if part is not None}, path)
    text = refusal(path)
    assert all(each in text for each in (str(path), f"'{name}'", message)), text


def test_an_empty_name_is_no_damage(path):
    safetensors.numpy.save_file({"": np.arange(2)}, path)
    assert spmul.load(path)[""].tolist() == [0, 1]


def test_a_file_cut_anywhere(path):
    content = safetensors.numpy.save(parts())
    for size in range(len(content)):
        path.write_bytes(content[:size])
        text = refusal(path)
        assert "truncated" in text
        assert ("tensor 'p." in text) == (size >= len(content) - len(split(content)[1]))


def test_a_late_fault_is_found_before_an_early_weight_is_read(path):
    large = {"a": np.zeros(1 << 20), **parts(), "p.bitmask": np.zeros((3, 2), np.uint8)}
    safetensors.numpy.save_file(large, path)
    assert "'p.bitmask'" in refusal(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p.compressed": {"dtype": "F16", "shape": [2**20, 2**20], "data_offsets": [16, 52]}}, "is given 36 bytes"),
        ({"huge": {"dtype": "U8", "shape": [2**40], "data_offsets": [58, 58 + 2**40]}}, "truncated: tensor 'huge'"),
        ({"overlap": {"dtype": "U8", "shape": [4], "data_offsets": [2, 6]}}, "invalid offset for tensor `overlap`"),
        ({"odd": {"dtype": "F24", "shape": [], "data_offsets": [0, 3]}}, "unknown variant `F24`"),
        ({"wide": {"dtype": "U8", "shape": [0, 2**62], "data_offsets": [0, 0]}}, "'wide' is"),
        ({"__metadata__": {"spmul.version": "99"}}, "install a later one"),
        ({"__metadata__": {"spmul.weights": '{"p": {"format": "new"}}'}}, "'p' is described as"),
        ({"__metadata__": {"spmul.weights": '{"p": {"pattern": "1:2"}}'}}, "'p.compressed'"),
    ],
)
def test_a_header_that_misleads(path, change, message):
    header, data = split(safetensors.numpy.save(parts()))
    path.write_bytes(joined(header | change, data))
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(range(1, 60)), "not a safetensors file"),
        (b"\x04\0\0\0\0\0\0\0{a}\0", "not valid JSON"),
        (b"\x02\0\0\0\0\0\0\0[]", "not a JSON object"),
        (b"\x0f\0\0\0\0\0\0\0" + b'{"a":1, "a":2} ', "'a' appears twice"),
        (b"\x02\0\0\0\0\0\0\0{}extra", "file not fully covered"),
    ],
)
def test_other_files(path, content, message):
    path.write_bytes(content)
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("shard_of", "message"),
    [
        ({"p.shape": "gone.safetensors"}, "which is missing"),
        ({"q.shape": "w.safetensors"}, "which does not hold it"),
        ({"p.shape": "../w.safetensors"}, "the index's own folder"),
        (None, "no weight_map"),
    ],
)
def test_a_wrong_index(path, shard_of, message):
    safetensors.numpy.save_file(parts(), path)
    path.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert message in refusal(path.parent)


def made_up_weight(rng):
    """A file whose sizes agree, however odd they are."""
    shape = [rng.choice([0, 0, 1, 2, 5, 8]) for _ in range(rng.choice([2, 2, 3, 9, 16]))]
    if len(shape) > 3 or (0 in shape and rng.random() < 0.5):
        for axis, size in zip(rng.sample(range(len(shape)), 2), (0, rng.choice([3, 2**31, 2**40])), strict=True):
            shape[axis] = size
    *leading, cols = shape
    values, mask = [*leading, -(-cols // 4) * 2], [*leading, -(-cols // 8)]
    data, header = np.array(shape).tobytes(), {}
    header["p.shape"] = {"dtype": "I64", "shape": [len(shape), 1], "data_offsets": [0, len(data)]}
    for name, code, sizes in (("p.compressed", "I8", values), ("p.bitmask", "U8", mask)):
        added = bytes(rng.choices([0x33, 0x01, 0x13, 0xC5], [9, 1, 1, 1], k=0 if 0 in sizes else int(np.prod(sizes))))
        header[name] = {"dtype": code, "shape": sizes, "data_offsets": [len(data), len(data) + len(added)]}
        data += added
    return joined(header, data)


def damaged(content, rng):
    (header, data), way = split(content), rng.randrange(5)
    if way == 0:
        return made_up_weight(rng)
    if way == 1:
        return joined(mutated(header, rng), data)
    if way == 2:
        notes = json.loads(header.setdefault("__metadata__", {}).get("spmul.weights", "{}"))
        header["__metadata__"]["spmul.weights"] = json.dumps(mutated(notes, rng))
        return joined(header, data)
    changed = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        changed[-1 - rng.randrange(len(data) if way == 3 else len(content))] ^= 1 << rng.randrange(8)
    return changed


def test_fuzzed_files_load_or_are_refused(path):
    contents, rng = [file.read_bytes() for file in sorted(DATA.glob("version-*.safetensors"))], random.Random(0)
    loaded = refused = 0
    for _ in seeds(300):
        path.write_bytes(damaged(rng.choice(contents), rng))
        try:
            tensors = spmul.load(path)
        except spmul.FormatError:
            refused += 1
            continue
        loaded += 1
        spmul.save(path, tensors)
        assert spmul.load(path).keys() == tensors.keys()
    assert min(loaded, refused) > 30
