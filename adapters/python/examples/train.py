"""Trains a small network through an op of your own, on the GPU if there is one."""

from pathlib import Path

import opforge
import torch
from torch import Tensor, nn

ops = opforge.load(Path(__file__).with_name("ops.rs"))


class Network(nn.Module):
    def __init__(self, bumps: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.randn(bumps, 2))
        self.sharpness = nn.Parameter(torch.ones(bumps))
        self.head = nn.Linear(bumps, 2)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(ops.radial_basis(points, self.centres, self.sharpness))


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Is a point on the ring? No straight line tells.
    points = torch.randn(512, 2).to(device)
    labels = ((points.norm(dim=1) - 1.2).abs() < 0.45).long()
    network = Network(bumps=16).to(device)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.1)
    for step in range(121):
        scores = network(points)
        loss = nn.functional.cross_entropy(scores, labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 30 == 0:
            accuracy = (scores.argmax(dim=1) == labels).float().mean().item()
            print(f"step {step:3} on {device}: loss {loss.item():.3f}, accuracy {accuracy:.0%}")
    assert accuracy > 0.95, "the network has not learnt"


if __name__ == "__main__":
    main()
