"""Gradients, masks and LoRA."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import spmul
from spmul.torch import SparseLinear, sparsify
from torch_support import FLOAT_TYPES, assert_same, pruned_linear, pruned_mlp, whole_numbers


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("method", ["strip", "tile"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_gradients_equal_those_of_the_masked_dense_layer(device, dtype, method, trainable):
    place = {"dtype": dtype, "device": device}
    dense = pruned_linear(22, 13, method=method, **place)
    layer = SparseLinear.from_dense(dense, trainable=trainable)
    for shape in ((22,), (2, 5, 22), (0, 22)):
        for loss in (torch.sum, lambda y: (y * whole_numbers(*y.shape, seed=4, **place)).sum()):
            inputs = [whole_numbers(*shape, **place).requires_grad_() for _ in range(2)]
            for each, x in zip((layer, dense), inputs, strict=True):
                each.zero_grad()
                loss(each(x)).backward()
            assert_same(inputs[0].grad, inputs[1].grad)
            assert_same(layer.bias.grad, dense.bias.grad)
            assert_same(layer.weight.grad, dense.weight.grad * (dense.weight != 0) if trainable else None)


@pytest.mark.parametrize(
    "optimiser",
    [
        lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9, weight_decay=0.1),
        lambda weights: torch.optim.AdamW(weights, 0.05),
        lambda weights: torch.optim.Muon(weights, 0.05),  # It moves entries whose gradient is zero.
    ],
    ids=["SGD", "AdamW", "Muon"],
)
def test_the_mask_outlasts_optimiser_steps(device, optimiser):
    model, x = nn.Sequential(pruned_linear(16, 8, bias=False, device=device)), whole_numbers(9, 16, device=device)
    sparsify(model, trainable=True)
    before, steps = model[0].to_dense(), optimiser(model.parameters())
    for _ in range(3):
        steps.zero_grad()
        model(x).square().mean().backward()
        steps.step()
    trained = model[0].to_dense()
    assert_same(trained != 0, before != 0)
    assert (x @ trained.T).norm() < (x @ before.T).norm()
    assert_same(copy.deepcopy(model).state_dict()["0.weight"], trained)
    assert_same(model.eval()[0].weight.detach(), trained)
    sparsify(model)
    assert not model[0].trainable
    assert_same(model[0].to_dense(), trained)


def test_a_kept_weight_that_reaches_zero_stays_trainable_after_a_reload():
    layer, twin = (SparseLinear(8, 4, trainable=True) for _ in range(2))
    nn.init.zeros_(layer.weight)
    twin.load_state_dict(layer.state_dict())
    twin(torch.ones(8)).sum().backward()
    assert_same(twin.weight.grad, layer.mask.float())


@pytest.mark.parametrize("trainable", [False, True])
def test_second_derivatives_and_checkpointing(trainable):
    dense, results = pruned_mlp(method="tile"), []
    sparse = copy.deepcopy(dense)
    sparsify(sparse, trainable=trainable)
    for model in (dense, sparse):
        x = whole_numbers(3, 16).requires_grad_()
        (first,) = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).square().sum(), x, create_graph=True)
        results.append((first, *torch.autograd.grad(first.sum(), x)))
    assert_same(*results)


@pytest.mark.parametrize("trainable", [False, True])
def test_function_transforms(trainable):
    dense, x = pruned_linear(8, 4, method="tile"), whole_numbers(3, 8)
    layer = SparseLinear.from_dense(dense, trainable=trainable)
    assert_same(torch.vmap(layer)(x), dense(x))
    assert_same(torch.func.jacrev(layer)(x[0]), dense.weight)
    assert_same(torch.autograd.functional.jacobian(layer, x[0], vectorize=True), dense.weight)
    assert_same(torch.func.jvp(layer, (x,), (x,)), torch.func.jvp(dense, (x,), (x,)))


def test_changing_the_weight_before_backward_is_an_error():
    layer = SparseLinear(8, 4)
    loss = layer(torch.ones(8, requires_grad=True)).sum()
    layer.load_state_dict(SparseLinear(8, 4).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("trainable", [False, True])
def test_merging_lora_keeps_the_mask(device, trainable):
    dense = pruned_linear(16, 6, device=device)
    layer = SparseLinear.from_dense(dense, trainable=trainable)
    a, b = whole_numbers(3, 16, seed=1, device=device), whole_numbers(6, 3, seed=2, device=device)
    with pytest.raises(spmul.ArgumentError, match=r"expected \(rank, 16\)"):
        layer.merge_lora(b, a)
    layer.merge_lora(a, b, scale=0.125)
    assert_same(layer.to_dense(), (dense.weight + 0.125 * b @ a) * (dense.weight != 0))


def test_the_example_wins_its_accuracy_back():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "fine_tune.py"))
    dense, pruned, tuned = example["main"]()
    assert pruned < dense - 0.1
    assert tuned > dense - 0.02
