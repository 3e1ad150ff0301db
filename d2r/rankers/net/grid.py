"""Rounding boxes to the grid that the labels lie on, such as whole pixels or clips of two seconds."""

import torch
from torch import Tensor, nn

from d2r.geometry import Geometry

_LARGEST_STEP = 32
_FEWEST_VALUES, _ON_GRID = 20, 0.95  # distinct coordinates, and the share of them that a grid must hold
# Within this many steps of a point, a coordinate goes onto it. A ramp leads to the next point, since with a
# jump the last bit of a float could move a box by a whole step.
_REACH = 0.4


class Grid(nn.Module):
    """A small box can match its object closely only on the grid. ``step`` is 0 where there is none."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry, self.step = geometry, 0

    def fit(self, objects: Tensor) -> None:
        """The largest whole step that holds the (M, D) objects."""
        values = objects.cpu().mul(20).round().unique() / 20  # normalised labels come back nearly whole
        steps = torch.arange(1, _LARGEST_STEP + 1, device="cpu")
        holding = steps[(values % steps[:, None] == 0).double().mean(1) >= _ON_GRID]
        usable = self.geometry.fills_bounds and len(values) >= _FEWEST_VALUES
        self.step = max(holding.tolist(), default=0) if usable else 0

    def forward(self, boxes: Tensor) -> Tensor:
        """(N, D). A box under one step in size stays, and gradients pass as if all did."""
        if not self.step:
            return boxes
        place = boxes.detach() / self.step
        offset = place - place.round()
        ramp = (offset - offset.clamp(-_REACH, _REACH)) / (1 - 2 * _REACH)
        large = (self.geometry.sides(place).amin(1, keepdim=True) - 1).clamp(0, 1)
        return boxes + self.step * large * (ramp - offset)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.step, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.step = int(state)
