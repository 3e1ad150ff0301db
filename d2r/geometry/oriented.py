"""What rotated and 3D boxes share: a rectangle in the plane, with a centre, two sides and an angle."""

from typing import ClassVar

import torch
from torch import Tensor

from d2r.geometry.base import Geometry, at_least_float32

_TINY = 1e-18  # keeps a divisor from 0, and its reciprocal's square within float32


class Oriented(Geometry):
    """A centre and a size on each of A axes, then the angle by which the first two axes are turned.

    Offsets are those of the A low faces and of the A high faces, along the anchor's own axes, and the angle.

    Attributes:
        quarter_turn: in the angle's unit.
        radians: what one unit of the angle turns the x axis towards the y axis.
    """

    quarter_turn: ClassVar[float]
    radians: ClassVar[float]

    def valid(self, boxes: Tensor) -> Tensor:
        return self.sides(boxes).amin(-1) > 0

    def sides(self, boxes: Tensor) -> Tensor:
        return boxes[..., len(self.coordinates) // 2 : -1]

    def area(self, boxes: Tensor) -> Tensor:
        return self.sides(at_least_float32(boxes)).relu().prod(-1)

    def intersection(self, a: Tensor, b: Tensor) -> Tensor:
        (centre_a, sides_a, angle_a), (centre_b, sides_b, angle_b) = _parts(a), _parts(b)
        x, y, *rest = self._seen_from(centre_a, centre_b, angle_b)
        half_a, half_b = ([side.relu() / 2 for side in sides] for sides in (sides_a, sides_b))
        shared = _inside_upright(x, y, half_a, (angle_a - angle_b) * self.radians, half_b)
        for z, own, other in zip(rest, half_a[2:], half_b[2:], strict=True):
            shared = shared * (torch.minimum(z + own, other) + torch.minimum(own - z, other)).relu()
        return shared

    def bounds(self, boxes: Tensor) -> Tensor:
        (x, y, *_), (length, width, *_), angle = _parts(boxes)
        cos, sin = (value.abs() / 2 for value in _cos_sin(angle * self.radians))
        across, down = cos * length + sin * width, sin * length + cos * width
        return torch.stack([x - across, y - down, x + across, y + down], -1)

    def corners(self, boxes: Tensor) -> Tensor:
        (x, y, *_), (length, width, *_), angle = _parts(boxes)
        cos, sin = (value / 2 for value in _cos_sin(angle * self.radians))
        centre = torch.stack([x, y], -1)
        along, across = (
            torch.stack([length * cos, length * sin], -1),
            torch.stack([-width * sin, width * cos], -1),
        )
        one, other = along + across, along - across
        return torch.stack([centre - one, centre + other, centre + one, centre - other], -2)

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        (centre, sides, angle), (origin, units, start) = _parts(self.unwrap(boxes, anchors)), _parts(anchors)
        shift = [s / unit for s, unit in zip(self._seen_from(centre, origin, start), units, strict=True)]
        growth = [(side - unit) / (2 * unit) for side, unit in zip(sides, units, strict=True)]
        low, high = zip(*((s - g, s + g) for s, g in zip(shift, growth, strict=True)), strict=True)
        return _joined(*low, *high, (angle - start) * self._leverage(units))

    def decode(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        (low, high, turn), (origin, units, start) = _parts(offsets), _parts(anchors)
        faces = list(zip(low, high, units, strict=True))
        along, across, *rest = ((first + last) * unit / 2 for first, last, unit in faces)
        cos, sin = _cos_sin(start * self.radians)
        shift = [cos * along - sin * across, sin * along + cos * across, *rest]
        sides = (unit + (last - first) * unit for first, last, unit in faces)
        return _joined(*map(torch.add, origin, shift), *sides, start + turn / self._leverage(units))

    def unwrap(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        return self.turned(boxes, self.quarters(boxes, anchors))

    def canonical(self, boxes: Tensor) -> Tensor:
        """The longer side comes first, and the angle is from minus a quarter turn to under a quarter turn."""
        _, (length, width, *_), angle = _parts(boxes.detach())
        quarters, swap = angle / self.quarter_turn, (length < width).type_as(angle)
        turns = swap - 2 * ((quarters + swap + 1) / 2).floor()
        turns = torch.where(length == width, -(quarters + 0.5).floor(), turns)
        return self.turned(boxes, turns).contiguous()  # a pool's rows are gathered many times

    def quarters(self, boxes: Tensor, towards: Tensor) -> Tensor:
        """(...) the whole number of quarter turns that brings each box's angle nearest to the other's."""
        return ((towards[..., -1] - boxes[..., -1]).detach() / self.quarter_turn).round()

    def turned(self, boxes: Tensor, quarters: Tensor) -> Tensor:
        """The same boxes, written with (...) more quarter turns, each of which swaps two sides."""
        centre, (length, width, *rest), angle = _parts(boxes)
        odd = quarters / 2 != (quarters / 2).floor()
        sides = torch.where(odd, width, length), torch.where(odd, length, width), *rest
        return _joined(*centre, *sides, angle + quarters * self.quarter_turn)

    def _seen_from(self, centre: list[Tensor], origin: list[Tensor], angle: Tensor) -> list[Tensor]:
        """A point along the axes of a box. Subtracting first keeps distant boxes precise."""
        x, y, *rest = map(torch.sub, centre, origin)
        cos, sin = _cos_sin(angle * self.radians)
        return [cos * x + sin * y, cos * y - sin * x, *rest]

    def _leverage(self, sides: list[Tensor]) -> Tensor:
        """The IoU that a small turn costs, for each unit of angle, so that it weighs like a face's offset."""
        aspect = sides[0] / sides[1]
        return (aspect + 1 / aspect) * (self.radians / 2)


def _inside_upright(x: Tensor, y: Tensor, half: list[Tensor], angle: Tensor, limits: list[Tensor]) -> Tensor:
    """The area of a rectangle that lies within ``limits`` of the origin, in x and in y.

    Clamping its outline to the limits gives the outline of that area. So by Green's theorem it is the sum,
    over four edges, of the clamped x integrated along the clamped y. That needs no list of crossing points
    and no sort, and it is continuous where edges touch or coincide.
    """
    cos, sin = _cos_sin(angle)
    sign_x, sign_y = (1 - 2 * (value < 0).type_as(value) for value in (cos, sin))
    x, y, cos, sin = x * sign_x, y * sign_y, cos * sign_x, sin * sign_y  # mirrored into the first quadrant
    # (2, 2, ...) edges, each mirrored to lead right and up: its middle, plus t times its (2, ...) half.
    half_x, half_y = torch.stack([half[0] * cos, half[1] * sin]), torch.stack([half[0] * sin, half[1] * cos])
    sides = x.new_tensor([1.0, -1.0]).view(2, *[1] * half_x.ndim)
    middle_x = torch.addcmul(half_x.flip(0), sides, torch.stack([x, x]))
    middle_y = torch.addcmul(-half_y.flip(0), sides, torch.stack([y, -y]))
    # From t = -1 to 1: where an edge is within the limits in y, and where of that in x too.
    per_y, per_x = half_y.clamp_min(_TINY).reciprocal(), half_x.detach().clamp_min(_TINY).reciprocal()
    low, high = ((limit - middle_y).mul_(per_y).clamp_(-1, 1) for limit in (-limits[1], limits[1]))
    # The clamped x is continuous where it reaches a limit, so that place has no gradient.
    crossings = ((limit - middle_x).detach().mul_(per_x) for limit in (-limits[0], limits[0]))
    left, right = (crossing.maximum(low).minimum(high) for crossing in crossings)
    both = left + right
    inside = torch.addcmul(middle_x, both, half_x, value=0.5).mul_(right - left)
    terms = inside.addcmul_((low + high).sub_(both), limits[0]).mul_(half_y)
    # The terms of boxes that lie apart cancel only to within rounding, so the separating axes decide.
    with torch.no_grad():
        gap = torch.maximum(x.abs() - limits[0] - half_x.sum(0), y.abs() - limits[1] - half_y.sum(0))
        gap = gap.maximum((x * cos + y * sin).abs_() - half[0] - limits[0] * cos - limits[1] * sin)
        gap = gap.maximum((y * cos - x * sin).abs_() - half[1] - limits[0] * sin - limits[1] * cos)
    return terms.sum((0, 1)).relu() * (gap < 0)


def _cos_sin(radians: Tensor) -> tuple[Tensor, Tensor]:
    return radians.cos(), radians.sin()


def _parts(boxes: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Centre, sides and angle."""
    *values, angle = at_least_float32(boxes).unbind(-1)
    return values[: len(values) // 2], values[len(values) // 2 :], angle


def _joined(*values: Tensor) -> Tensor:
    """(..., D), with each coordinate in a plane of its own, which keeps arithmetic on it vectorised."""
    return torch.stack(torch.broadcast_tensors(*values)).movedim(0, -1)
