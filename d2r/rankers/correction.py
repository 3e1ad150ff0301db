"""A small network that corrects a hand-made rule, and starts by changing nothing."""

import torch
from torch import Tensor, nn


class Correction(nn.Module):
    """Two hidden layers over standardised inputs: (inputs, N) -> (outputs, N)."""

    mean: Tensor
    spread: Tensor

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, width), nn.Linear(width, width)
        self.last = nn.Linear(width, outputs)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("spread", torch.ones(inputs))
        self.measuring = False

    def forward(self, x: Tensor) -> Tensor:
        if self.measuring:
            spread, self.mean = torch.std_mean(x, 1, correction=0)
            self.spread = torch.where(spread > 0, spread + 0.05, 1)
        first, second, last = self.first, self.second, self.last
        weight = first.weight / self.spread  # standardising the weights spares two passes over x
        x = torch.addmm(torch.addmv(first.bias, weight, self.mean, alpha=-1)[:, None], weight, x).relu_()
        x = torch.addmm(second.bias[:, None], second.weight, x).relu_()
        return torch.addmm(last.bias[:, None], last.weight, x)
