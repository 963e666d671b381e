"""SparseLinear with 4- and 8-bit weights under wider inputs."""

import copy
import pickle

import pytest
import torch
from torch import nn

import spmul
from spmul.torch import SparseLinear, load_model, save_model, sparsify
from torch_support import FLOAT_TYPES, assert_same, held_bytes, whole_numbers


def mlp(**options):
    return nn.Sequential(nn.Linear(200, 70, **options), nn.ReLU(), nn.Linear(70, 9, **options))


def low_bit_mlp(**options):
    """Rounding bfloat16 to 8 bits a second time would change it, so only exact copies compare equal."""
    model = mlp(**options)
    sparsify(model, prune=True, bits=8, group_size=32)
    return model


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_outputs_and_gradients_are_those_of_the_quantized_weight(device, dtype):
    torch.manual_seed(0)
    dense = nn.Linear(200, 70, device=device, dtype=dtype)
    layer = SparseLinear.from_dense(dense, prune=True, bits=4, group_size=64)
    narrow = spmul.prune(dense.weight).to(torch.bfloat16 if dtype == torch.float32 else dtype)
    weight = spmul.quantize(narrow, group_size=64).to_dense().to(dtype)
    assert_same(layer.to_dense(), weight)
    assert repr(layer).endswith("bits=4, group_size=64)")

    x = whole_numbers(2, 3, 200, dtype=dtype, device=device).requires_grad_()
    y, expected = layer(x), nn.functional.linear(x.float(), weight.float(), dense.bias.float()).to(dtype)
    torch.testing.assert_close(y, expected)
    dx, db = torch.autograd.grad(y.sum(), (x, layer.bias))
    torch.testing.assert_close(dx, weight.sum(0).expand_as(x), atol=1e-2, rtol=1e-2)
    assert_same(db, torch.full_like(db, 6))
    with torch.no_grad():
        assert_same(layer(x), y)
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close(layer(x), y.bfloat16())


def test_it_holds_its_levels_alone():
    model = nn.Sequential(nn.Linear(256, 128, bias=False))
    report = sparsify(model, prune=True, bits=4)
    assert held_bytes(model[0]) == 128 * 256 * 4 - report.bytes_saved == 128 * 256 * 3.125 / 8
    assert not sparsify(model)[0].converted
    assert not sparsify(model, bits=4)[0].converted
    assert sparsify(model, bits=4, group_size=32)[0].converted


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_every_copy_keeps_the_levels(device, dtype, tmp_path):
    place = {"device": device, "dtype": dtype}
    model, loaded, swapped = low_bit_mlp(**place), low_bit_mlp(**place), mlp(**place)
    address = loaded[0]._packed.data_ptr()
    loaded.load_state_dict(model.state_dict())
    assert loaded[0]._packed.data_ptr() == address

    assigned = copy.deepcopy(model).to("meta")
    assert {k: (v.shape, v.dtype) for k, v in assigned.state_dict().items()} == {
        k: (v.shape, v.dtype) for k, v in model.state_dict().items()
    }
    assigned.load_state_dict(model.state_dict(), assign=True)

    save_model(model, tmp_path / "model.safetensors")
    spmul.save(tmp_path / "state.safetensors", model.state_dict())
    empty, reloaded = mlp(device="meta", dtype=dtype), low_bit_mlp(**place)
    for twin, name in ((swapped, "model"), (empty, "state"), (reloaded, "model")):
        load_model(twin, tmp_path / f"{name}.safetensors")

    x = whole_numbers(3, 200, **place)
    for twin in (loaded, assigned, swapped, empty.to(device), reloaded, pickle.loads(pickle.dumps(model))):
        assert repr(twin) == repr(model)
        assert_same((twin[0]._packed, twin[0].to_dense(), twin(x)), (model[0]._packed, model[0].to_dense(), model(x)))
    assert b"spmul._structured.formats.quantized" not in pickle.dumps(model)


def test_a_change_of_type_rounds_the_scales_alone(device):
    layer = SparseLinear(200, 70, device=device, dtype=torch.float16, bits=8)
    before = layer.state_dict()
    assert_same(layer.float().state_dict()["scales"], before["scales"])
    assert layer.weight.dtype == torch.float32
    after = layer.bfloat16().state_dict()
    assert_same((after["levels"], after["scales"]), (before["levels"], before["scales"].bfloat16()))


def test_a_wider_weight_is_quantized_as_it_is_loaded():
    wide, layer = SparseLinear(64, 8, dtype=torch.float16), SparseLinear(64, 8, dtype=torch.float16, bits=4)
    layer.load_state_dict(wide.state_dict())
    assert_same(layer.to_dense(), spmul.quantize(wide.to_dense()).to_dense())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: SparseLinear(64, 8), "made with bits=None"),
        (lambda: SparseLinear(64, 8, trainable=True), "made with bits=None"),
        (lambda: SparseLinear(64, 8, bits=4, group_size=None), "made with bits=4, group_size=None"),
        (lambda: SparseLinear(32, 8, bits=4), r"expected \(8, 32\)"),
    ],
)
def test_levels_do_not_load_into_another_kind_of_layer(other, message):
    with pytest.raises(RuntimeError, match=message):
        other().load_state_dict(SparseLinear(64, 8, bits=4).state_dict())


def test_bad_options():
    for options in ({"trainable": True}, {"quantize": torch.int8}, {"group_size": 48}):
        with pytest.raises(spmul.ArgumentError):
            sparsify(mlp(), bits=4, **options)
    weight = spmul.quantize(torch.zeros(8, 8, dtype=torch.float16))
    with pytest.raises(spmul.ArgumentError, match="transposed"):
        SparseLinear.from_packed(weight.T)
    with pytest.raises(spmul.ArgumentError, match="takes no weight_scale"):
        SparseLinear.from_packed(weight, weight_scale=torch.ones(1))
