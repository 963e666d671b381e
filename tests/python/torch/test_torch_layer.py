"""SparseLinear stands wherever nn.Linear stood."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import spmul
from spmul.torch import SparseLinear, sparsify
from torch_support import FLOAT_TYPES, assert_same, held_bytes, pruned_linear, pruned_mlp, whole_numbers

KINDS = {"frozen": {}, "trainable": {"trainable": True}, "int8": {"quantize": torch.int8}}
KINDS["fp8"] = {"quantize": torch.float8_e4m3fn}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)

INPUTS = {
    "vector": lambda x: x[0, 0, :22],
    "four dimensions": lambda x: x[..., :22].reshape(2, 2, 3, 22),
    "no tokens": lambda x: x[:, :0, :22],
    "unaligned": lambda x: x[1:, ::2, 1:23],
    "every other column": lambda x: x[..., ::2],
    "swapped batches": lambda x: x[..., :22].transpose(0, 1),
    "column-major": lambda x: x[0, :, :22].T.contiguous().T,
    "repeated": lambda x: x[0, 0, :22].expand(3, 5, 22),
}


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_any_leading_dimensions_and_strides(device, dtype, has_bias, mode):
    dense = pruned_linear(22, 13, bias=has_bias, dtype=dtype, device=device)
    layer = SparseLinear.from_dense(dense)
    for view in INPUTS.values():
        with mode():
            x = view(whole_numbers(4, 3, 44, dtype=dtype, device=device))
            y = layer(x)
            assert_same(y, dense(x))
        assert y.is_contiguous()


@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (1, 1)])
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_degenerate_sizes(device, sizes):
    dense, x = pruned_linear(*sizes, device=device), whole_numbers(2, sizes[0], device=device)
    assert_same(copy.deepcopy(SparseLinear.from_dense(dense))(x), dense(x))


def test_two_layers_in_a_row(device):
    place = {"dtype": torch.float16, "device": device}
    dense = nn.Sequential(pruned_linear(128, 512, **place), pruned_linear(512, 128, seed=2, **place))
    x = whole_numbers(7, 128, **place)
    expected = dense[1].float()(dense[0](x).float()).half()
    sparsify(dense.half())
    assert_same(dense(x), expected)
    assert dense(x).is_contiguous()


def test_32_mib_become_18_in_memory_and_on_disk(device, tmp_path):
    dense = nn.Linear(4096, 4096, bias=False, device="meta")
    dense.weight = nn.Parameter(torch.tensor([0, 1, 0, 2], dtype=torch.float16, device=device).repeat(4096, 1024))
    layer = SparseLinear.from_dense(dense)
    layer(torch.ones(1, 4096, dtype=torch.float16, device=device))
    assert (held_bytes(dense), held_bytes(layer)) == (32 << 20, 18 << 20)
    spmul.save(tmp_path / "layer.safetensors", nn.Sequential(layer).state_dict())
    assert 0 <= (tmp_path / "layer.safetensors").stat().st_size - (18 << 20) < 1024


def test_the_constructor_prunes_a_fresh_weight():
    layer = SparseLinear(12, 5, dtype=torch.bfloat16)
    assert (layer.to_dense() != 0).sum() == 30
    assert (layer.weight.shape, layer.weight.dtype, layer.bias.shape) == ((5, 12), torch.bfloat16, (5,))
    assert repr(layer) == "SparseLinear(in_features=12, out_features=5, bias=True)"


def test_from_dense_prunes_only_when_asked():
    dense = pruned_linear(8, 3)
    dense.weight.data[2, 4:] = 1
    with pytest.raises(spmul.PatternError) as caught:
        SparseLinear.from_dense(dense)
    assert (caught.value.row, caught.value.column) == (2, 4)
    assert_same(SparseLinear.from_dense(dense, prune="strip").to_dense(), spmul.prune(dense.weight))


def test_from_packed_takes_a_weight_of_another_library():
    dense, x = pruned_linear(8, 3), whole_numbers(2, 8)
    layer = SparseLinear.from_packed(spmul.compress(dense.weight.detach().numpy()), dense.bias)
    assert_same(layer(x), dense(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SparseLinear.from_dense(nn.ReLU()), ValueError, "linear is a ReLU"),
        (lambda: SparseLinear.from_dense(nn.Linear(4, 4), prune="best"), ValueError, "prune is 'best'"),
        (lambda: SparseLinear.from_dense(nn.Linear(4, 4).double()), TypeError, "float64"),
        (lambda: SparseLinear.from_packed(torch.ones(4, 4)), ValueError, "expected a Sparse24"),
        (lambda: SparseLinear.from_packed(spmul.compress(torch.eye(4)), torch.ones(3)), ValueError, "bias has shape"),
        (lambda: SparseLinear(4, 4, quantize=torch.int16), TypeError, "quantize is torch.int16"),
        (lambda: SparseLinear(4, 4, trainable=True, quantize=torch.int8), ValueError, "both trainable and quantized"),
        (lambda: SparseLinear(4, 4)(torch.ones(2, 5)), ValueError, "expected 4 columns"),
        (lambda: SparseLinear(4, 4)(torch.ones(2, 4).half()), TypeError, "x has type float16"),
        (lambda: SparseLinear(4, 4, quantize=torch.int8)(torch.ones(2, 4).double()), TypeError, "x has type"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, spmul.Error)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_autocast(device, dtype, trainable):
    dense = pruned_linear(16, 6, dtype=dtype, device=device)
    results = []
    for layer in (dense, SparseLinear.from_dense(dense, trainable=trainable)):
        x = whole_numbers(3, 16, device=device).requires_grad_()
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
        results.append((y, *torch.autograd.grad(y.sum(), (x, layer.bias))))
    assert_same(*results)


@each_kind
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_to_changes_type_and_device(device, dtype, kind):
    dense = pruned_linear(20, 6)
    layer = SparseLinear.from_dense(dense, **kind).to(device, dtype)
    expected = SparseLinear.from_dense(dense.to(device, dtype), **kind)
    x = whole_numbers(3, 20, dtype=dtype, device=device)
    assert_same(layer(x), expected(x))
    assert (layer.weight.dtype, layer.weight.device) == (dtype, x.device)
    assert_same(layer.cpu().float().state_dict(), expected.cpu().float().state_dict())


@each_kind
def test_a_refused_type_leaves_the_layer_working(kind):
    layer, x = SparseLinear(8, 4, **kind), whole_numbers(2, 8)
    before = layer(x)
    with pytest.raises(TypeError, match="float64"):
        layer.double()
    assert_same(layer(x), before)


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@each_kind
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_torch_save(m, weights_only=False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_copies_are_equal_and_independent(device, kind, duplicate):
    layer, x = SparseLinear(20, 6, device=device, **kind), whole_numbers(3, 20, device=device)
    before, twin = layer(x), duplicate(layer)
    assert_same(twin(x), before)
    twin.load_state_dict(SparseLinear(20, 6, **kind).state_dict())
    assert not torch.equal(twin(x), before)
    assert_same(layer(x), before)


@pytest.mark.gpu
def test_map_location_moves_a_pickled_layer():
    layer = SparseLinear(20, 6, device="cuda")
    assert_same(through_torch_save(layer, weights_only=False, map_location="cpu").to_dense(), layer.to_dense().cpu())


def test_the_state_dict_is_in_the_bitmask_convention():
    dense = nn.Linear(8, 2, bias=False)
    dense.weight.data = torch.tensor([[1.0, 0, 2, 0, 0, 0, 3, 4], [0, 5, 0, 6, 7, 8, 0, 0]])
    state = {name: tensor.tolist() for name, tensor in SparseLinear.from_dense(dense).state_dict().items()}
    assert state == {"compressed": [[1, 2, 3, 4], [5, 6, 7, 8]], "bitmask": [[0xC5], [0x3A]], "shape": [[2], [8]]}


@each_kind
@pytest.mark.parametrize("way", ["in place", "to_empty", "assign"])
def test_load_state_dict(device, kind, way):
    source, x = SparseLinear(22, 5, device=device, **kind), whole_numbers(3, 22, device=device)
    target = SparseLinear(22, 5, device=device if way == "in place" else "meta", **kind)
    if way == "to_empty":
        target.to_empty(device=device)
    target.load_state_dict(through_torch_save(source.state_dict(), weights_only=True), assign=way == "assign")
    assert_same(target(x), source(x))


@pytest.mark.parametrize("is_trainable", [False, True])
@pytest.mark.parametrize("source_kind", ["dense", "frozen", "trainable"])
def test_each_form_of_state_loads_into_each_layer(source_kind, is_trainable):
    source, target, x = pruned_mlp(), pruned_mlp(seed=5), whole_numbers(3, 16)
    if source_kind != "dense":
        sparsify(source, **KINDS[source_kind])
    sparsify(target, trainable=is_trainable)
    target.load_state_dict(source.state_dict())
    assert_same(target(x), source(x))


@pytest.mark.parametrize("is_trainable", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["bitmask"].fill_(0x37), "'bitmask' has the byte 0b00110111"),
        (lambda state: state.pop("shape"), "'shape' is missing"),
        (lambda state: state.update(compressed=torch.ones(4, 5)), "'compressed' has shape"),
        (lambda state: state.update(SparseLinear(12, 4, bias=False).state_dict()), r"expected \(4, 8\)"),
        (lambda state: state.update(SparseLinear(8, 4, False, quantize=torch.int8).state_dict()), "int8"),
        (lambda state: state.update(weight_scale=torch.ones(4, 1)), "takes no weight_scale"),
        (lambda state: state.clear() or state.update(weight=torch.ones(4, 8)), "row 0"),
        (lambda state: state.clear(), "Missing key"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message, is_trainable):
    layer, state = SparseLinear(8, 4, bias=False, trainable=is_trainable), SparseLinear(8, 4, bias=False).state_dict()
    before = layer.to_dense()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert_same(layer.to_dense(), before)


def test_reading_the_weight_of_a_packed_layer(device):
    dense, x = pruned_linear(8, 6, device=device), whole_numbers(3, 8, device=device)
    weight = SparseLinear.from_dense(dense).weight
    for read in (
        lambda w: functional.linear(x, w),
        lambda w: functional.linear(x, w[2:4]),
        lambda w: x @ w.T,
        lambda w: w.detach().cpu().clone(),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.cat([w, w]).abs().sum(0),
    ):
        assert_same(read(weight), read(dense.weight))


def test_writing_the_weight_of_a_packed_layer():
    dense = pruned_linear(8, 6)
    layer = SparseLinear.from_dense(dense)
    for each in (dense, layer):
        each.weight.data.mul_(2)
        each.weight.data[1] = 0
    assert_same(layer.to_dense(), dense.weight)
    with pytest.raises(spmul.PatternError):
        layer.weight.add_(1)
    assert_same(layer.to_dense(), dense.weight)


def test_a_layer_is_made_from_what_load_gives(tmp_path):
    weight = spmul.compress(torch.eye(4, dtype=torch.int8))
    spmul.save(tmp_path / "w", {"w": weight, "bias": torch.ones(4), "scale": torch.full((4,), 0.5)})
    saved = spmul.load(tmp_path / "w")
    for scale in (saved["scale"], 0.5):
        layer = SparseLinear.from_packed(saved["w"], saved["bias"], weight_scale=scale)
        assert layer(torch.full((4,), 127.0)).tolist() == [64.5] * 4


def test_types_may_be_spelled_as_elsewhere():
    layer = SparseLinear(8, 4, dtype="bf16", quantize="fp8_e4m3")
    assert (layer.weight.dtype, layer.quantized) == (torch.bfloat16, torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda layer: layer([1.0] * 8), "input is a list"),
        (lambda layer: layer.merge_lora([[1.0]], [[1.0]]), "a is a list"),
        (lambda layer: SparseLinear.from_packed(spmul.compress(layer.to_dense()), [1.0] * 4), "bias is a list"),
        (lambda layer: spmul.torch.sparsify(layer, skip=3), "skip holds a int"),
        (lambda layer: spmul.torch.save_model(layer.state_dict(), "unused"), "model is a OrderedDict"),
        (lambda layer: spmul.torch.RowParallelLinear([layer]), "layer is a list"),
    ],
)
def test_the_wrong_kind_of_object_is_named(mistake, message):
    with pytest.raises(spmul.Error, match=message):
        mistake(SparseLinear(8, 4))
