"""Axis-aligned boxes: ``x1 y1 x2 y2`` in pixels."""

import torch
from torch import Tensor

from d2r.geometry.base import Geometry, at_least_float32


class Aligned(Geometry):
    name = "aligned"
    coordinates = ("x1", "y1", "x2", "y2")
    outward = (-1.0, -1.0, 1.0, 1.0)
    fills_bounds = True
    on_image = True

    def valid(self, boxes: Tensor) -> Tensor:
        x1, y1, x2, y2 = boxes.unbind(-1)
        return (x2 > x1) & (y2 > y1)

    def sides(self, boxes: Tensor) -> Tensor:
        return boxes[..., 2:] - boxes[..., :2]

    def area(self, boxes: Tensor) -> Tensor:
        x1, y1, x2, y2 = at_least_float32(boxes).unbind(-1)
        return (x2 - x1).relu_() * (y2 - y1).relu_()

    def intersection(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = at_least_float32(a), at_least_float32(b)
        (a_x1, a_y1, a_x2, a_y2), (b_x1, b_y1, b_x2, b_y2) = a.unbind(-1), b.unbind(-1)
        width = a_x2.minimum(b_x2).sub_(a_x1.maximum(b_x1)).relu_()
        height = a_y2.minimum(b_y2).sub_(a_y1.maximum(b_y1)).relu_()
        return width * height

    def bounds(self, boxes: Tensor) -> Tensor:
        return boxes

    def clip(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        height, width = sizes.to(boxes.dtype).unbind(-1)
        limit = torch.stack([width, height, width, height], -1)
        return torch.where(limit > 0, torch.minimum(boxes.relu(), limit), boxes)

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        return (boxes - anchors) / _side_lengths(anchors)

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        return anchors + offsets * _side_lengths(anchors)


def _side_lengths(boxes: Tensor) -> Tensor:
    """(..., 4) width, height, width, height."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return torch.cat([sides, sides], -1)
