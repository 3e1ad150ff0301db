"""Geometry of pixel ``xyxy`` boxes. Arguments broadcast, so ``a[:, None]`` against ``b`` gives a matrix."""

import torch
from torch import Tensor


def at_least_float32(values: Tensor) -> Tensor:
    """Half precision overflows on the area of a 256-pixel box, so geometry never uses it."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def area(boxes: Tensor) -> Tensor:
    """(..., 4) -> (...). Zero for an inverted box."""
    x1, y1, x2, y2 = at_least_float32(boxes).unbind(-1)
    return (x2 - x1).relu() * (y2 - y1).relu()


def has_area(boxes: Tensor) -> Tensor:
    """(..., 4) -> (...) bool: neither empty nor inverted."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 > x1) & (y2 > y1)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """(..., 4), (..., 4) -> (...)."""
    a, b = at_least_float32(a), at_least_float32(b)
    x1, y1, _, _ = torch.maximum(a, b).unbind(-1)
    _, _, x2, y2 = torch.minimum(a, b).unbind(-1)
    return (x2 - x1).relu() * (y2 - y1).relu()


def share(part: Tensor, whole: Tensor) -> Tensor:
    """``part / whole``, and 0 where both are 0."""
    return part / whole.clamp_min(1e-30)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union. (..., 4), (..., 4) -> (...)."""
    shared = intersection(a, b)
    return share(shared, area(a) + area(b) - shared)


def coverage(a: Tensor, b: Tensor) -> Tensor:
    """The share of ``a`` that ``b`` covers. (..., 4), (..., 4) -> (...)."""
    return share(intersection(a, b), area(a))


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (N, 4) boxes to (N, 2) image heights and widths. A size of 0 is unknown and clips nothing."""
    limit = sizes.flip(-1).repeat(1, 2).to(boxes.dtype)
    return torch.where(limit > 0, torch.minimum(boxes.relu(), limit), boxes)
