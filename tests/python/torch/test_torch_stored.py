"""What release 0.1 stored still opens. data/version-1-* were written by it, and may never change."""

import io
from pathlib import Path

import pytest
import torch

from spmul.torch import load_model
from torch_support import assert_same

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def kept():
    """`model` has a layer for each way to hold a weight, and `dense` has their values."""
    return torch.load(DATA / "version-1-modes.pt", weights_only=False)


def dense_weights(model):
    return {name: layer.to_dense() for name, layer in model.items()}


def pickled_again(value):
    file = io.BytesIO()
    torch.save(value, file)
    assert b"spmul._" not in file.getvalue()
    assert b"spmul.torch._" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_pickled_layers_are_whole(kept):
    for model in (kept["model"], pickled_again(kept["model"])):
        assert repr(model) == kept["repr"]
        assert_same(dense_weights(model), kept["dense"])
        assert list(model.state_dict()) == list(kept["state"])
        assert_same(dict(model.state_dict()), kept["state"])
        for name, layer in model.items():
            weight = kept["dense"][name]
            assert layer.weight.shape == (weight.T if "conv1d" in name else weight).shape
            y = layer(torch.eye(37, dtype=weight.dtype))
            torch.testing.assert_close(y, weight.T + layer.bias, atol=4e-3, rtol=0)
    assert_same([each.shard.to_dense() for each in kept["parallel"]], [kept["dense"]["int8"]] * 2)


@pytest.mark.parametrize("way", ["state", "assign", "file"])
def test_state_dicts_and_files_load(kept, way):
    model = kept["model"]
    for layer in model.values():
        layer.reset_parameters()
    if way == "file":
        load_model(model, DATA / "version-1-modes.safetensors")
    else:
        model.load_state_dict(kept["state"], assign=way == "assign")
    assert_same(dense_weights(model), kept["dense"])


def test_a_pickled_meta_layer_can_be_filled(kept):
    kept["meta"].load_state_dict(kept["model"]["4-bit"].state_dict(), assign=True)
    assert_same(kept["meta"].to_dense(), kept["dense"]["4-bit"])


def test_pickled_weights_plans_and_reports_open(kept):
    for weights in (kept["weights"], pickled_again(kept["weights"])):
        assert_same({name: torch.as_tensor(w.to_dense()).float() for name, w in weights.items()}, kept["weight values"])
    assert kept["plan"].to_json() == kept["plan text"]
    assert [(entry.name, entry.converted) for entry in kept["report"]] == [("0", True)]


def test_layers_pickled_by_the_first_release_still_run():
    layers = torch.load(DATA / "version-1-layers.pt", weights_only=False)
    assert list(layers) == ["frozen", "trainable", "int8", "4-bit"]
    x = torch.tensor([1.0, 1, 1, 1], requires_grad=True)
    for layer in layers.values():
        y = layer(x)
        torch.testing.assert_close(y, torch.tensor([15.0, 2]))
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.tensor([7.0, 7, 7, -7]))
