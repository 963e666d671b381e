"""`spmul inspect` on checkpoints."""

import json
import re

import numpy as np
import pytest

import spmul

PRUNED = np.tile(np.array([0, 1, 0, 2], np.float16), (64, 32))
LONG_NAME = "model." + "very_long." * 12 + "weight"


def test_a_sharded_checkpoint_is_listed_layer_by_layer(command, tmp_path):
    shards = {
        "a.safetensors": {
            "h.10.weight": PRUNED.T,
            "h.2.weight": PRUNED,
            "h.2.bias": np.ones(512, np.float16),
            "h.2.weight_scale": np.ones((256, 1), np.float32),
        },
        "b.safetensors": {
            "head.weight": np.ones((2, 128), np.float32),
            "packed": spmul.compress(PRUNED.astype(np.int8)),
            LONG_NAME: np.zeros((8, 16), np.int64),
        },
    }
    for shard, tensors in shards.items():
        spmul.save(tmp_path / shard, tensors)
    index = {"weight_map": {"h.2.weight": "a.safetensors", "head.weight": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    status, out, _ = command("inspect", tmp_path)
    assert status == 0
    assert [re.split(" {2,}", line) for line in out.splitlines()] == [
        ["layer", "shape", "type", "2:4", "now", "packed"],
        ["h.2.weight", "64x128", "float16", "yes", "16.0 KiB", "9.0 KiB"],
        ["h.10.weight", "128x64", "float16", "yes, transposed", "16.0 KiB", "9.0 KiB"],
        ["head.weight", "2x128", "float32", "no", "1.0 KiB", "-"],
        [LONG_NAME, "8x16", "int64", "no", "1.0 KiB", "-"],
        ["packed", "64x128", "int8", "yes, packed", "5.0 KiB", "5.0 KiB"],
        [""],
        ["3 of 5 layers are 2:4. All tensors take 41.0 KiB now, and 27.0 KiB packed."],
    ]


def test_a_checkpoint_is_known_by_its_content(command, tmp_path):
    spmul.save(tmp_path / "blob", {"w": PRUNED})
    assert "1 of 1 layers" in command("inspect", tmp_path / "blob")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cut.safetensors"], "truncated: tensor 'w'"),
        (["cut.safetensors", "--pattern"], "is a checkpoint"),
        (["missing.safetensors"], "No such file"),
        (["empty"], "holds no .safetensors file"),
    ],
)
def test_a_bad_path_gets_one_line(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    spmul.save("whole", {"w": PRUNED})
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "whole").read_bytes()[:-1])
    (tmp_path / "empty").mkdir()
    status, out, errors = command("inspect", *arguments)
    assert (status, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
