"""Views and state dicts share a frozen layer's weight as they would share nn.Linear's."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel
from torch.utils.flop_counter import FlopCounterMode

import spmul
from spmul.torch import SparseLinear
from torch_support import assert_same, pruned_linear, whole_numbers


def pair(**kind):
    return [SparseLinear.from_dense(pruned_linear(32, 8, seed=seed), **kind) for seed in (0, 1)]


def back_up_and_restore(a, b):
    old = a.weight.data
    a.weight.data = old * 2
    a.weight.data = old


def swap(a, b):
    a.weight.data, b.weight.data = b.weight.data, a.weight.data


def write_through_a_view_after_an_update(a, b):
    view = a.weight.data
    a.weight.data *= 2
    view.mul_(2)


def write_through_an_old_view(a, b):
    view = a.weight.data
    a.weight.data = b.weight.data.clone()
    b.weight.data = view.mul_(2)


def keep_a_view_across_an_assignment(a, b):
    view = a.weight.detach()
    a.load_state_dict(copy.deepcopy(b.state_dict()), assign=True)
    b.weight.data.copy_(view)


def restore_a_state_dict_that_was_not_copied(a, b):
    state = a.state_dict()
    a.load_state_dict(b.state_dict())
    a.load_state_dict(state)


def keep_a_state_dict_across_an_assignment(a, b):
    state = a.state_dict()
    a.load_state_dict(copy.deepcopy(b.state_dict()), assign=True)
    a.weight.data.mul_(2)
    b.load_state_dict(state)


def restore_a_state_dict_after_a_cast(a, b):
    state = a.state_dict()
    a.half().load_state_dict(b.state_dict())
    a.float().load_state_dict(state)


def restore_a_state_dict_after_new_data(a, b):
    state = a.state_dict()
    a.weight.data = a.weight * 2
    a.load_state_dict(state)


def write_through_a_view_from_before_a_cast(a, b):
    view = a.weight.data
    a.half().float()
    view.zero_()


def give_a_view_new_data(a, b):
    view = a.weight.detach()
    view.data = b.weight * 2
    b.weight.data.copy_(view)


def write_while_flops_are_counted(a, b):
    with FlopCounterMode(display=False), torch.no_grad():
        a.weight.mul_(2)


@pytest.mark.parametrize(
    "program",
    [
        back_up_and_restore,
        swap,
        write_through_a_view_after_an_update,
        write_through_an_old_view,
        keep_a_view_across_an_assignment,
        restore_a_state_dict_that_was_not_copied,
        keep_a_state_dict_across_an_assignment,
        restore_a_state_dict_after_a_cast,
        restore_a_state_dict_after_new_data,
        write_through_a_view_from_before_a_cast,
        give_a_view_new_data,
        write_while_flops_are_counted,
    ],
)
def test_a_program_leaves_what_it_leaves_in_dense_layers(program):
    sparse, dense = pair(), [pruned_linear(32, 8, seed=seed) for seed in (0, 1)]
    program(*sparse)
    program(*dense)
    for ours, theirs in zip(sparse, dense, strict=True):
        assert_same((ours.to_dense(), ours.bias), (theirs.weight.detach(), theirs.bias))


@pytest.mark.parametrize("write", [lambda w: w.mul_(2), lambda w: w.data[0].zero_()])
@pytest.mark.parametrize("transform", [torch.vmap, lambda f: torch.compile(f, backend="eager")])
def test_a_write_under_a_transform_is_made_or_refused(transform, write):
    layer, _ = pair()
    expected = layer.to_dense()

    def program(x):
        write(layer.weight)
        return x + 1

    try:
        transform(program)(torch.ones(2))
        write(expected)
    except spmul.ArgumentError:
        pass
    assert_same(layer.to_dense(), expected)


@pytest.mark.parametrize("kind", [{}, {"quantize": torch.int8}])
def test_tracers_take_a_frozen_layer(kind):
    (layer, _), x = pair(**kind), whole_numbers(3, 32)
    assert_same(make_fx(layer)(x)(2 * x), layer(2 * x))
    assert_same(make_fx(lambda x: x @ layer.weight.T)(x)(x), x @ layer.to_dense().T)
    torch.testing.assert_close(torch.func.linearize(layer, x)[1](x), x @ layer.to_dense().T)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layer(torch.empty(5, 32)).shape == (5, 8)


def average_state(average, model):
    for kept, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        kept.copy_(0.9999 * kept + 0.0001 * new)


@pytest.mark.parametrize("kind", [{}, {"bits": 4, "group_size": 32}, {"quantize": torch.int8}])
def test_an_average_of_state_dicts_needs_equal_masks(kind):
    a, b = pair(**kind)
    before = a.to_dense()
    average_state(a, copy.deepcopy(a))
    torch.testing.assert_close(a.to_dense(), before)
    with pytest.raises(spmul.ArgumentError, match="different masks"):
        average_state(a, b)
    torch.testing.assert_close(a.to_dense(), before)


@pytest.mark.parametrize(
    "average", [lambda a, b: (a * 0.5).add_(b, alpha=0.5), lambda a, b: (a.float() + b.float()) / 2]
)
def test_the_steps_of_an_average_are_otherwise_plain_tensors(average):
    a, b = (layer.half().state_dict()["compressed"] for layer in pair())
    with pytest.raises(spmul.ArgumentError, match="different masks"):
        average(a, b)
    same = average(a, a)
    assert nn.Parameter(same).requires_grad and f"{same[0, 0]:.1f}" == f"{a[0, 0]:.1f}"
    assert type(pickle.loads(pickle.dumps(same))) is type(copy.deepcopy(same)) is torch.Tensor
    assert torch.equal(same.unsqueeze_(0), a[None].to(same.dtype))


def test_a_refused_average_of_buffers_changes_no_weight():
    a, b = pair(quantize=torch.int8)
    b.weight.mul_(3)
    average = AveragedModel(a)
    packed = average.module._packed
    for update in (
        lambda: average.update_parameters(b),
        lambda: packed.copy_((packed * 0.9 + b._packed * 0.1).to(packed.dtype)),
        lambda: packed.add_(a._packed),
    ):
        with pytest.raises(spmul.ArgumentError, match="cannot be averaged"):
            update()
        assert_same(average.module.to_dense(), a.to_dense())


def test_a_bias_can_be_pruned_and_a_parametrized_weight_is_refused():
    (layer, other), x = pair(trainable=True), whole_numbers(3, 32)
    prune.l1_unstructured(layer, "bias", 0.5)
    assert_same(layer(x), x @ layer.to_dense().T + layer.bias)
    parametrize.register_parametrization(other, "weight", nn.Identity())
    with pytest.raises(spmul.ArgumentError, match="parametrized"):
        other(x)


def test_the_weight_can_be_read_across_a_graph_break():
    (layer, _), x = pair(), whole_numbers(3, 32)

    def program(x):
        weight = layer.weight
        torch._dynamo.graph_break()
        return x @ weight.T

    assert_same(torch.compile(program, backend="aot_eager")(x), x @ layer.to_dense().T)
