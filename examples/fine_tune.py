"""Prunes a small classifier to 2:4, fine-tunes the weights that are left, and shows its accuracy coming back.

The task, telling apart the arms of a spiral, needs no download. It takes a few seconds on a CPU.
"""

import torch
from torch import Tensor, nn

import spmul.torch

ARMS = 6


def spiral(count: int) -> tuple[Tensor, Tensor]:
    arm, radius = torch.randint(ARMS, (count,)), 0.2 + torch.rand(count)
    angle = 2 * torch.pi * arm / ARMS + 4 * radius + 0.15 * torch.randn(count)
    return 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm


def train(model: nn.Module, steps: int) -> None:
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=0.02, total_steps=steps)
    for _ in range(steps):
        points, arms = spiral(128)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(points), arms).backward()
        optimiser.step()
        schedule.step()


def main() -> tuple[float, float, float]:
    torch.manual_seed(0)
    points, arms = spiral(4000)

    def accuracy(stage: str) -> float:
        share = float((model(points).argmax(dim=1) == arms).float().mean())
        print(f"{stage:12}{share:7.1%}")
        return share

    model = nn.Sequential(nn.Linear(2, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, ARMS))
    train(model, steps=300)
    dense = accuracy("dense")

    # A tile mask is 2:4 along both axes, so the backward product is sparse too. The first layer has but two inputs.
    spmul.torch.sparsify(model, prune="tile", skip=["0"], trainable=True)
    pruned = accuracy("pruned")

    train(model, steps=150)
    spmul.torch.sparsify(model, skip=["0"])  # Packs the trained layers, and frees their dense weights.
    return dense, pruned, accuracy("fine-tuned")


if __name__ == "__main__":
    main()
