"""Trains a graph convolutional network and a graph attention network to find the communities of a graph.

The layers compute what PyTorch Geometric's GCNConv and GATConv do. It needs no download, and takes a second on a CPU.
"""

import torch
from torch import Tensor, nn

import spmul

NODES, COMMUNITIES, FEATURES, HIDDEN = 600, 4, 16, 16


def communities() -> tuple[Tensor, Tensor, Tensor]:
    """A symmetric adjacency with self loops, features that say little about a node's community, and the answers."""
    labels = torch.arange(NODES) % COMMUNITIES
    edges = torch.rand(NODES, NODES) < torch.where(labels[:, None] == labels, 0.03, 0.002)
    features = torch.randn(NODES, FEATURES) + nn.functional.one_hot(labels, FEATURES)
    return (edges | edges.T).fill_diagonal_(True), features, labels


class Layer(nn.Module):
    """As a buffer, the graph follows `to` and `state_dict`."""

    graph: spmul.SparseMatrix

    def __init__(self, graph: spmul.SparseMatrix, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("graph", graph)
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))


class Convolution(Layer):
    def __init__(self, graph: spmul.SparseMatrix, inputs: int, outputs: int) -> None:
        scales = graph.sum(axis=1) ** -0.5
        super().__init__(graph * scales * scales[:, None], inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.graph @ self.linear(x) + self.bias
        return y


class Attention(Layer):
    def __init__(self, graph: spmul.SparseMatrix, inputs: int, outputs: int) -> None:
        super().__init__(graph, inputs, outputs)
        self.as_target, self.as_source = (nn.Parameter(torch.randn(outputs) * outputs**-0.5) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        h = self.linear(x)
        ones = torch.ones_like(h[:, 0])

        def on_edges(of_targets: Tensor, of_sources: Tensor) -> Tensor:
            """of_targets[i] + of_sources[j], for each edge from j to i."""
            sums = spmul.sddmm(self.graph, torch.stack([of_targets, ones], 1), torch.stack([ones, of_sources]))
            values: Tensor = sums.values
            return values

        scores = nn.functional.leaky_relu(on_edges(h @ self.as_target, h @ self.as_source), 0.2)
        # A softmax over each row. Taking away the row's highest score keeps the exponentials in range.
        highest = spmul.matmul(self.graph.with_values(scores.detach()), ones, semiring="max_times")
        weights = self.graph.with_values((scores - on_edges(highest, 0 * ones)).exp())
        y: Tensor = (weights @ h) / weights.sum(axis=1)[:, None] + self.bias
        return y


def network(kind: type[Layer], graph: spmul.SparseMatrix) -> nn.Sequential:
    return nn.Sequential(kind(graph, FEATURES, HIDDEN), nn.ELU(), kind(graph, HIDDEN, COMMUNITIES))


def train(model: nn.Module, features: Tensor, labels: Tensor, steps: int = 40) -> tuple[float, float]:
    """Learns from a fifth of the nodes. Returns the last loss, and the accuracy on the others."""
    known = NODES // 5
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        logits = model(features)
        loss = nn.functional.cross_entropy(logits[:known], labels[:known])
        torch.autograd.backward(loss)
        optimiser.step()
    return loss.item(), (logits.argmax(dim=1) == labels)[known:].float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    adjacency, features, labels = communities()
    for kind in (Convolution, Attention):
        model = network(kind, spmul.as_sparse(adjacency)).to(device)
        loss, accuracy = train(model, features.to(device), labels.to(device))
        print(f"{kind.__name__:12} loss {loss:.4f}  accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
