"""Correcting the network's confidence by its outcomes on images that it did not learn from."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_PIECES = 10
_PRIOR = 40.0  # boxes at a knot that move it half way to their precision
_LEAST_SLOPE = 0.25


class Recalibration(nn.Module):
    """A rising, piecewise linear map from scores to scores, so it changes no order. At first the identity."""

    slopes: Tensor
    starts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("slopes", torch.ones(_PIECES))
        self.register_buffer("starts", torch.arange(_PIECES)[:, None] / _PIECES, persistent=False)

    def reset(self) -> None:
        self.slopes.fill_(1)

    def fit(self, scores: Tensor, right: Tensor, weights: Tensor) -> None:
        """Weighted ridge regression of the inner knots' heights, on (N,) unmapped scores and outcomes."""
        knots = torch.arange(1, _PIECES, device=scores.device)[:, None]
        nearness = (1 - (_PIECES * scores.double() - knots).abs()).relu()
        weighted = weights * nearness
        normal = weighted @ nearness.T + _PRIOR * torch.eye(len(knots), device=scores.device)
        lift = torch.linalg.solve(normal, weighted @ (right.double() - scores))
        slopes = (1 + _PIECES * pad(lift, (1, 1)).diff()).clamp(min=_LEAST_SLOPE)
        self.slopes.copy_(slopes / slopes.mean())

    def forward(self, scores: Tensor) -> Tensor:
        return (self.slopes @ (scores - self.starts).clamp(0.0, 1 / _PIECES)).clamp(max=1)
