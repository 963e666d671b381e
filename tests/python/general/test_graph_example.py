"""examples/graph_networks.py, trained beside the dense formulas and beside PyTorch Geometric."""

import copy
import runpy
import types
from pathlib import Path

import pytest
import torch

import spmul

example = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "examples" / "graph_networks.py")))


def dense_twin(layer, adjacency):
    twin, scales = copy.deepcopy(layer), adjacency.sum(1) ** -0.5

    def forward(x):
        h = twin.linear(x)
        if isinstance(layer, example.Convolution):
            return adjacency * scales * scales[:, None] @ h + twin.bias
        scores = torch.nn.functional.leaky_relu((h @ twin.as_target)[:, None] + h @ twin.as_source, 0.2)
        return scores.where(adjacency, -torch.inf).softmax(1) @ h + twin.bias

    twin.forward = forward
    return twin


def geometric_twin(layer, adjacency):
    nn = pytest.importorskip("torch_geometric.nn")
    state, kind = {"lin.weight": layer.linear.weight, "bias": layer.bias}, nn.GCNConv
    if isinstance(layer, example.Attention):
        state, kind = (
            state | {"att_src": layer.as_source[None, None], "att_dst": layer.as_target[None, None]},
            nn.GATConv,
        )
    twin = kind(layer.linear.in_features, layer.linear.out_features).to(adjacency.device)
    twin.load_state_dict(state)
    edges = adjacency.nonzero().T
    twin.register_forward_pre_hook(lambda _, x: (*x, edges))
    return twin


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("twin_of", [dense_twin, geometric_twin])
@pytest.mark.parametrize("kind", ["Convolution", "Attention"])
def test_it_trains_to_the_same_loss(device, kind, twin_of):
    torch.manual_seed(0)
    adjacency, features, labels = example.communities()
    ours = example.network(getattr(example, kind), spmul.as_sparse(adjacency)).to(device)
    adjacency, features, labels = (each.to(device) for each in (adjacency, features, labels))
    theirs = torch.nn.Sequential(twin_of(ours[0], adjacency), ours[1], twin_of(ours[2], adjacency))
    (loss, accuracy), (expected, _) = (example.train(each, features, labels, steps=20) for each in (ours, theirs))
    assert loss == pytest.approx(expected, rel=1e-3)
    assert accuracy > 0.8
