"""Each route by which PyTorch reads, writes, swaps or averages a layer's state gives nn.Linear's result, or raises."""

import copy
import io

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.func import functional_call, stack_module_state
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import spmul
from spmul._io.model_folder import Form
from spmul.torch import SparseLinear, _folder, load_model, save_model, sparsify
from torch_support import assert_same, folder_tensors, pruned_linear, pruned_mlp, whole_numbers

FROZEN = {"plain": {}, "int8": {"quantize": torch.int8}, "fp8": {"quantize": torch.float8_e4m3fn}}
FROZEN["4-bit"] = {"bits": 4, "group_size": 32}
KINDS = {**FROZEN, "trainable": {"trainable": True}}
each_frozen = pytest.mark.parametrize("kind", FROZEN.values(), ids=FROZEN)
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def layer_of(kind, seed=0, device="cpu", method="strip"):
    """A third of the kept values are zero. The packed bytes do not say where those stand, and a bitmask does."""
    dense = pruned_linear(42, 6, seed=seed, device=device, method=method)
    dense.weight.data[:, seed % 3 :: 3] = 0
    return SparseLinear.from_dense(dense, **kind)


def assert_alike(layer, other):
    x = whole_numbers(3, 42, device=other.bias.device)
    assert_same((layer.to_dense(), layer(x)), (other.to_dense(), other(x)))


@each_kind
@pytest.mark.parametrize("way", ["in place", "to_empty", "and set", "async"])
def test_distributed_checkpoint(device, kind, way, tmp_path):
    source, target = nn.Sequential(layer_of(kind, 1, device)), nn.Sequential(layer_of(kind, 2, device))
    if way == "async":
        dcp.async_save(source.state_dict(), checkpoint_id=tmp_path).result()
    else:
        dcp.save(get_model_state_dict(source), checkpoint_id=tmp_path)
    if way == "to_empty":
        target.to("meta").to_empty(device=device)
    state = get_model_state_dict(target) if way == "and set" else target.state_dict()
    dcp.load(state, checkpoint_id=tmp_path)
    if way == "and set":
        set_model_state_dict(target, state)
    assert_alike(target[0], source[0])


@each_kind
@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_state_dict_overwritten_one_tensor_at_a_time(kind, order, mode):
    source, target = layer_of(kind, 1), layer_of(kind, 2)
    with mode():
        for name, value in order(source.state_dict().items()):
            target.state_dict()[name].data[:].copy_(value)
    assert_alike(target, source)


@each_frozen
def test_a_state_dict_refuses_what_would_not_be_a_weight(kind):
    layer, before = layer_of(kind), layer_of(kind)
    state = layer.state_dict()
    with pytest.raises(spmul.ArgumentError, match="not changed by aten::zero_"):
        next(iter(state.values())).zero_()
    with pytest.raises(spmul.FormatError, match="two bits in each group"):
        state["bitmask"].copy_(torch.tensor(255))
    with pytest.raises(spmul.FormatError, match="6, 49"):
        state["shape"].copy_(torch.tensor([[6], [49]]))
    with pytest.raises(ValueError, match="read-only"):
        state["bitmask"].numpy()[0] = 0
    assert_alike(layer, before)


@each_frozen
def test_what_is_saved_from_a_state_dict_is_plain(kind):
    layer, file = layer_of(kind), io.BytesIO()
    state = layer.state_dict()
    torch.save(state, file)
    for saved in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.torch.load(safetensors.torch.save(state)),
        copy.deepcopy(state),
    ):
        assert {type(value) for value in saved.values()} == {torch.Tensor}
        assert_same(saved, state)


@each_kind
def test_functional_call(device, kind):
    layer, other = layer_of(kind, 1, device, method="tile"), layer_of(kind, 2, device)
    x = whole_numbers(3, 42, device=device).requires_grad_()
    y = functional_call(layer, (dict(other.named_parameters()), dict(other.named_buffers())), (x,))
    assert_same((y, torch.autograd.grad(y.sum(), x)), (other(x), torch.autograd.grad(other(x).sum(), x)))
    assert_same(functional_call(layer, layer.state_dict(), (x,)), layer(x))
    if layer.trainable:
        assert_same(functional_call(layer, other.state_dict(), (x,)), other(x))
    else:
        for state in (other.state_dict(), {"weight": other.to_dense()}, {"weight": other.weight}):
            with pytest.raises(spmul.ArgumentError, match="cannot swap in another"):
                functional_call(layer, state, (x,))
    assert_alike(layer, layer_of(kind, 1, device, method="tile"))


@each_kind
def test_an_ensemble_under_vmap(kind):
    layers, x = [layer_of(kind, seed) for seed in range(3)], whole_numbers(3, 42)
    y = torch.vmap(lambda *state: functional_call(layers[0], state, (x,)))(*stack_module_state(layers))
    assert_same(y, torch.stack([layer(x) for layer in layers]))


AVERAGES = {"swa": {}, **{f"ema {d}": {"multi_avg_fn": get_ema_multi_avg_fn(d)} for d in (0.9, 0.998, 0.9999)}}


@each_frozen
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("average", AVERAGES.values(), ids=AVERAGES)
def test_the_average_of_a_frozen_layer_is_itself_or_refused(kind, use_buffers, average):
    layer = layer_of(kind)
    mean = AveragedModel(layer, use_buffers=use_buffers, **average)
    for _ in range(3):
        mean.update_parameters(layer)
    assert_alike(mean.module, layer)
    layer.load_state_dict(layer_of(kind, 1).state_dict())
    with pytest.raises(spmul.ArgumentError, match="cannot be averaged"):
        mean.update_parameters(layer)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_the_average_of_a_trainable_layer(device, use_buffers):
    layer = layer_of({"trainable": True}, device=device)
    mean, first = (
        AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers),
        layer.to_dense(),
    )
    for _ in range(2):
        mean.update_parameters(layer)
        layer.weight.data *= 3
    assert_same(mean.module.to_dense(), 2 * first)


WRITES = {
    "data": lambda layer: layer.weight.data.mul_(2),
    "augmented": lambda layer: setattr(layer, "weight", layer.weight.mul_(2)),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    "detached row": lambda layer: layer.weight.detach()[1].zero_(),
    "mask index": lambda layer: layer.weight.__setitem__(layer.weight > 0, 5),
    "transposed": lambda layer: layer.weight.T[:3].neg_(),
    "flat": lambda layer: layer.weight.reshape(-1).contiguous().float()[5:50].mul_(2),
    "chunks": lambda layer: torch._foreach_mul_(layer.weight.chunk(3)[:2], 2),
    "two views": lambda layer: torch._foreach_mul_([layer.weight[0], layer.weight[1]], 2),
    "out": lambda layer: torch.mul(layer.weight, 2, out=layer.weight.data),
    "other type": lambda layer: layer.weight.view(torch.int32).bitwise_and_(0x7FFFFFFF),
    "init": lambda layer: nn.init.zeros_(layer.weight),
    "parameter": lambda layer: nn.Parameter(layer.weight, requires_grad=False).mul_(2),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_through_views_of_the_weight(device, write, mode):
    dense = pruned_linear(16, 6, device=device)
    layer, before = SparseLinear.from_dense(dense), dense.weight.clone()
    with mode():
        write(dense)
        write(layer)
    assert not torch.equal(dense.weight, before)
    assert_same(layer.to_dense(), dense.weight)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda layer: layer.weight.numpy().fill(0), "read-only"),
        (lambda layer: np.asarray(layer.weight).fill(0), "read-only"),
        (lambda layer: torch.from_dlpack(layer.weight), "no dense memory"),
        (lambda layer: layer.weight.t_(), "cannot change the shape"),
        (lambda layer: layer.weight.set_(torch.zeros(6, 42)), "cannot change the shape"),
        (lambda layer: setattr(layer.weight, "data", torch.zeros(42)), "new data is"),
        (lambda layer: setattr(layer, "weight", torch.zeros(6, 42)), "cannot swap in"),
        (lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(6, 42))), "weight"),
        (lambda layer: torch.utils.swap_tensors(layer.weight, torch.zeros(6, 42)), "Cannot swap"),
        (lambda layer: torch.utils.swap_tensors(torch.zeros(6, 22), layer.state_dict()["compressed"]), "Cannot swap"),
        (lambda layer: layer.weight.requires_grad_(), "trainable=True"),
        (lambda layer: setattr(layer.weight, "requires_grad", True), "trainable=True"),
    ],
)
def test_a_write_that_could_not_reach_the_layer_raises(write, message):
    layer = layer_of({})
    with pytest.raises(Exception, match=message):
        write(layer)
    layer.weight.requires_grad_(False)
    assert_alike(layer, layer_of({}))


def test_a_view_outlives_a_cast():
    layer = layer_of({})
    view, before = layer.weight[1], layer.to_dense()
    layer.half()
    assert_same(view.clone(), before[1])


def test_writing_the_same_values_does_not_round_them_again():
    layer = SparseLinear(256, 64, dtype=torch.bfloat16, quantize=torch.int8)
    before = copy.deepcopy(layer.state_dict())
    layer.weight.data += 0
    assert_same(layer.state_dict(), before)


def test_a_mask_changed_in_place_is_followed(device):
    layer, other = layer_of({"trainable": True}, 1, device, method="tile"), layer_of({"trainable": True}, 2, device)
    x = whole_numbers(3, 42, device=device).requires_grad_()
    layer(x)
    for name, value in other.state_dict().items():
        getattr(layer, name).data.copy_(value)
    assert_alike(layer, other)
    assert_same(torch.autograd.grad(layer(x).sum(), x), torch.autograd.grad(other(x).sum(), x))


@pytest.mark.parametrize("bias", [False, True])
def test_a_mask_with_three_of_four_gives_no_number(device, bias):
    layer, x = SparseLinear(42, 6, bias, device, trainable=True), whole_numbers(3, 42, device=device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_same(compiled(x), layer(x))
    layer.mask.data[2, 4:7] = True  # PyTorch does not count this write.
    assert compiled(x).isnan().all()
    if device == "cuda":
        assert layer(x).isnan().all()
        layer.mask[0, 0] = layer.mask[0, 0].clone()
    for _ in range(2):
        with pytest.raises(spmul.PatternError, match="more than two of four weights at row 2, column 4"):
            layer(x)


@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_loading_and_casting_with_swapped_tensors(kind, assign):
    source, target = layer_of(kind, 1), layer_of(kind, 2).requires_grad_(False)
    parameters = list(target.parameters())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        target.load_state_dict(copy.deepcopy(source.state_dict()), assign=assign)
        assert_alike(target.bfloat16().float(), source.bfloat16().float())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert all(old is new and not new.requires_grad for old, new in zip(parameters, target.parameters(), strict=True))


@each_kind
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("spoilt", ["bias", "weight"])
def test_neither_weight_nor_bias_loads_if_the_other_is_refused(kind, assign, spoilt):
    layer, state = layer_of(kind, 1), layer_of(kind, 2).state_dict()
    state[spoilt] = torch.ones(5)
    with pytest.raises(RuntimeError, match=spoilt):
        layer.load_state_dict(state, assign=assign)
    assert_alike(layer, layer_of(kind, 1))


def test_a_load_hook_may_rename_the_weight():
    layer, dense = SparseLinear(8, 4), pruned_linear(8, 4)
    layer.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(weight=state.pop("kernel")))
    layer.load_state_dict({"kernel": dense.weight, "bias": dense.bias})
    assert_same(layer.to_dense(), dense.weight)


@pytest.mark.parametrize("kind", [{}, {"trainable": True}, {"quantize": torch.int8}], ids=str)
def test_a_file_whose_last_weight_is_not_pruned_changes_nothing(tmp_path, kind):
    model, other = pruned_mlp(), pruned_mlp(seed=5)
    other[2].weight.data.fill_(1)
    sparsify(other)
    save_model(other, tmp_path / "model.safetensors")
    sparsify(model, **kind)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(spmul.ArgumentError, match=r"'2\.weight' does not fit"):
        load_model(model, tmp_path / "model.safetensors")
    assert_same(model.state_dict(), before)


@each_kind
def test_a_layer_from_the_meta_device_can_be_initialised(kind):
    torch.manual_seed(0)
    expected, layer = SparseLinear(42, 6, **kind), SparseLinear(42, 6, device="meta", **kind).to_empty(device="cpu")
    torch.manual_seed(0)
    layer.reset_parameters()
    assert_alike(layer, expected)


def test_sparsify_keeps_what_is_frozen_frozen():
    model = pruned_mlp()
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    sparsify(model, trainable=True)
    assert [name for name, each in model.named_parameters() if each.requires_grad] == ["0.bias", "2.weight"]


@each_kind
def test_a_layer_goes_to_a_folder_and_back(device, kind):
    source = layer_of(kind, 1, device)
    form, tensors = _folder.form_of(source), folder_tensors(source)
    assert Form.check(form, "p", {f"p.{name}": each for name, each in tensors.items()}) == 6
    filled = _folder.empty_layer(form, 6, dtype=torch.float32, trainable=source.trainable)
    assert {k: v.shape for k, v in folder_tensors(filled).items()} == {k: v.shape for k, v in tensors.items()}
    _folder.fill(filled, tensors)
    assert_same(filled.to_dense(), source.to_dense())

    loaded = layer_of(kind, 2, device)
    loaded.load_state_dict({**tensors, "bias": source.bias})
    assert_alike(loaded, source)
    with pytest.raises(spmul.FormatError, match=r"'up\.bitmask' has the byte"):
        _folder.fill(filled, {**tensors, "bitmask": torch.zeros_like(tensors["bitmask"])}, "up")
