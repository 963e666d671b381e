"""The sparse backward pass: when it is taken, and that the gradients are right whatever becomes of the mask."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from spmul import _native
from spmul.torch import SparseLinear, _transposable
from torch_support import assert_same, pruned_linear, whole_numbers

each_kind = pytest.mark.parametrize("trainable", [False, True])


@pytest.fixture
def sparse_products(monkeypatch):
    """Gains the width of each factor that is multiplied with a weight's transpose."""
    widths, linear = [], _native.linear

    def counted(x, *arguments):
        widths.extend([40] if x.shape[-1] == 40 else [])
        return linear(x, *arguments)

    monkeypatch.setattr(_native, "linear", counted)
    return widths


def pair(method, trainable, device, dtype=torch.float32):
    dense = pruned_linear(24, 40, method=method, device=device, dtype=dtype)
    return SparseLinear.from_dense(dense, trainable=trainable), dense


def gradients(run, layer, dense, dtype=None):
    place = {"device": dense.weight.device, "dtype": dtype or dense.weight.dtype}
    x = whole_numbers(2, 3, 24, **place).requires_grad_()
    y = run(x)
    wanted = [x, *([layer.weight] if layer.weight.requires_grad else [])]
    return y, *torch.autograd.grad(y, wanted, whole_numbers(2, 3, 40, seed=3, **place).to(y.dtype))


def assert_right(found, dense, use=lambda layer: layer):
    y, dx, dw = gradients(use(dense), dense, dense)
    assert_same(found, (y, dx, dw * (dense.weight != 0))[: len(found)])


def overwrite(layer, other):
    """PyTorch does not count these writes."""
    for name, value in other.state_dict().items():
        torch.Tensor.copy_(getattr(layer, name).as_subclass(torch.Tensor).data, value)


@each_kind
@pytest.mark.parametrize("method", ["tile", "strip"])
def test_the_backward_product_is_sparse_if_the_transpose_allows(device, trainable, method, sparse_products):
    layer, dense = pair(method, trainable, device, torch.bfloat16)
    for _ in range(2):
        assert_right(gradients(layer, layer, dense), dense)
    assert len(sparse_products) == (2 if method == "tile" else 0)


@each_kind
@pytest.mark.parametrize("compiles", [False, True])
def test_a_mask_may_change_unseen(device, trainable, compiles, sparse_products):
    layer, _ = pair("tile", trainable, device)
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    for method in ("tile", "strip", "tile"):
        other, dense = pair(method, trainable, device)
        overwrite(layer, other)
        assert_right(gradients(run, layer, dense), dense)
    assert len(sparse_products) == (2 if trainable else 0 if compiles else 1)


@each_kind
def test_loading_a_transposable_weight_makes_the_backward_product_sparse(device, trainable, sparse_products):
    (layer, before), (other, after) = (pair(method, trainable, device) for method in ("strip", "tile"))
    assert_right(gradients(layer, layer, before), before)
    layer.load_state_dict(other.state_dict())
    assert_right(gradients(layer, layer, after), after)
    assert len(sparse_products) == 1


@each_kind
def test_a_call_through_the_operator_takes_no_answer_about_an_older_weight(device, trainable):
    (layer, before), (other, after) = (pair(method, trainable, device) for method in ("tile", "strip"))
    assert_right(gradients(layer, layer, before), before)
    overwrite(layer, other)

    def counted(x):
        with FlopCounterMode(display=False):
            return layer(x)

    assert_right(gradients(counted, layer, after), after)


def test_a_replayed_forward_pass_takes_no_answer_about_an_older_mask(device, monkeypatch):
    """A CUDA graph runs the kernels and records no answer, and the backward pass may still be eager."""
    (layer, before), (other, after) = (pair(method, True, device) for method in ("tile", "strip"))
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_right(gradients(run, layer, before), before)
    overwrite(layer, other)

    def replayed(x):
        with monkeypatch.context() as patch:
            patch.setattr(_transposable, "can_ask", lambda pattern: False)
            return run(x)

    assert_right(gradients(replayed, layer, after), after)


@pytest.mark.parametrize("method", ["tile", "strip"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_autocast_rounds_the_weight_and_widens_its_gradient(device, method, stored):
    layer, dense = pair(method, True, device, stored)

    def cast(module):
        return torch.autocast(device, torch.bfloat16)(lambda x: module(x))

    assert_right(gradients(cast(layer), layer, dense), dense, cast)


@pytest.mark.parametrize("method", ["tile", "strip"])
def test_checkpoints_of_one_layer_recompute_alike(device, method):
    layer, dense = pair(method, True, device)

    def twice(module):
        return lambda x: sum(checkpoint(module, x * factor, use_reentrant=False) for factor in (1, 2))

    assert_right(gradients(twice(layer), layer, dense), dense, twice)


def test_what_lies_outside_the_mask_has_no_effect(device):
    layer, dense = pair("tile", True, device)
    layer.weight.data.masked_fill_(~layer.mask, torch.nan)
    assert_right(gradients(layer, layer, dense), dense)


def test_a_weight_that_lies_by_columns_gets_its_gradient_so(device):
    layer, dense = pair("tile", True, device)
    layer.weight, layer.mask = nn.Parameter(layer.weight.detach().T.contiguous().T), layer.mask.T.contiguous().T
    found = gradients(layer, layer, dense)
    assert_right(found, dense)
    assert found[2].stride() == layer.weight.stride()


@pytest.mark.gpu
@each_kind
def test_a_captured_step_follows_a_new_mask(trainable):
    layer, _ = pair("tile", trainable, "cuda", torch.bfloat16)
    place = {"device": "cuda", "dtype": torch.bfloat16}
    x, dy = whole_numbers(2, 3, 24, **place).requires_grad_(), whole_numbers(2, 3, 40, seed=3, **place)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, [x, *([layer.weight] if trainable else [])], dy)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    for method in ("tile", "strip"):
        other, dense = pair(method, trainable, "cuda", torch.bfloat16)
        layer.load_state_dict(other.state_dict())
        graph.replay()
        assert_right(found, dense)
