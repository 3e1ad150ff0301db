"""A small network that corrects a hand-made rule, and starts by changing nothing."""

import torch
from torch import Tensor, nn


class Correction(nn.Module):
    """Two hidden layers over standardised inputs: (inputs, N) -> (outputs, N).

    While ``measuring``, a call sets the standardisation from its input.
    """

    scale: Tensor
    offset: Tensor

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.first, self.first_bias = _uniform(width, inputs, inputs), _uniform(width, 1, inputs)
        self.second, self.second_bias = _uniform(width, width, width), _uniform(width, 1, width)
        self.last, self.last_bias = (
            nn.Parameter(torch.zeros(outputs, width)),
            nn.Parameter(torch.zeros(outputs, 1)),
        )
        self.register_buffer("scale", torch.ones(inputs, 1))
        self.register_buffer("offset", torch.zeros(inputs, 1))
        self.measuring = False

    def forward(self, x: Tensor) -> Tensor:
        if self.measuring:
            spread, mean = torch.std_mean(x, 1, correction=0, keepdim=True)
            self.scale = 1 / torch.where(spread > 0, spread + 0.05, 1)
            self.offset = -mean * self.scale
        x = torch.addmm(self.first_bias, self.first, torch.addcmul(self.offset, x, self.scale)).relu_()
        x = torch.addmm(self.second_bias, self.second, x).relu_()
        return torch.addmm(self.last_bias, self.last, x)


def _uniform(rows: int, columns: int, inputs: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).uniform_(-(inputs**-0.5), inputs**-0.5))
