"""The overlap graph: the pairs of boxes in one group that overlap.

Pairs come in blocks, so memory stays bounded even when every box overlaps every other. Candidates come
from a sweep along x over the boxes' bounds, inside horizontal strips where a scene is crowded, so time
follows the number of pairs that touch and not the square of the group's size. Where a large share of all
pairs touch, a matrix is quicker than their list. Overlaps carry no gradient.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from d2r.geometry import ALIGNED, Geometry, at_least_float32, share
from d2r.ops.groups import expand_ranges, sort_key

_FEW_BOXES = 160  # up to here, comparing all pairs costs less than the operator calls of a sweep
_FEW_PAIRS = 1 << 18  # the same for two lists, such as a training batch and its objects
_CROWDED = 24  # candidates a box at which strips start to pay
_HEAPED = 0.1  # candidates over boxes squared, from which a matrix of all pairs is quicker than their list
_STRIPS_COST = 30_000  # the candidates that could be measured in the time of the strips' operator calls


class Pairs(NamedTuple):
    """(P,) rows of the two boxes of each pair, and their IoU."""

    first: Tensor
    second: Tensor
    iou: Tensor

    def where(self, mask: Tensor) -> "Pairs":
        return Pairs(*_masked(mask, *self))


def pairs_per_block(device: torch.device) -> int:
    """Small enough for a CPU's cache; large enough to keep a GPU busy."""
    return 1 << 18 if device.type == "cpu" else 1 << 25


def overlaps(
    boxes: Tensor, group: Tensor, above: float = 0.0, geometry: Geometry = ALIGNED, crowds: bool = False
) -> Iterator[Pairs]:
    """Each unordered pair of the (N, D) boxes in the same (N,) group with IoU over ``above``, once.

    ``crowds`` says that the groups are of many objects each, where strips pay sooner.
    """
    boxes = at_least_float32(boxes.detach())
    if len(boxes) <= _FEW_BOXES:
        first, second = (group.unsqueeze(1) == group).triu_(1).nonzero().T.contiguous().unbind()
        yield _measurer(boxes, boxes, above, geometry)(first, second)
        return
    bounds, shared_width = geometry.bounds(boxes), above if geometry.fills_bounds else 0.0
    rows, count = _sweep(bounds, group, shared_width)
    starts_here = None
    if count.sum() > (_CROWDED // 3 if crowds else _CROWDED) * len(boxes) + _STRIPS_COST:
        owner, strip, is_top = _strips(bounds, group)
        order, count_in_strips = _sweep(bounds[owner], strip, shared_width)
        if count_in_strips.sum() < count.sum():
            rows, count, starts_here = owner[order], count_in_strips, is_top[order]
    if geometry.fills_bounds and count.sum() > _HEAPED * len(boxes) ** 2:
        yield from _all_pairs(boxes, group, above, geometry)
        return
    boxes = boxes.index_select(0, rows)
    heights = None if geometry.fills_bounds else _gather(bounds.T[1::2], rows)
    measure = _measurer(boxes, boxes, above, geometry)
    for first, second in _blocks(torch.arange(1, len(rows) + 1, device=rows.device), count):
        if heights is not None:  # their exact IoU costs twenty times this test
            (top, bottom), (other_top, other_bottom) = _gather(heights, first), _gather(heights, second)
            first, second = _masked((top <= other_bottom) & (other_top <= bottom), first, second)
        pairs = measure(first, second)
        if starts_here is not None:  # two boxes can share many strips: count them in the first
            pairs = pairs.where(starts_here[pairs.first] | starts_here[pairs.second])
        yield Pairs(rows.index_select(0, pairs.first), rows.index_select(0, pairs.second), pairs.iou)


def overlaps_between(
    a: Tensor, group_a: Tensor, b: Tensor, group_b: Tensor, above: float = 0.0, geometry: Geometry = ALIGNED
) -> Iterator[Pairs]:
    """Each pair of a row of (N, D) ``a`` and a row of (M, D) ``b`` in one group with IoU over ``above``."""
    a, b = at_least_float32(a.detach()), at_least_float32(b.detach())
    measure = _measurer(a, b, above, geometry)
    if len(a) * len(b) <= _FEW_PAIRS:
        together = (group_a.unsqueeze(1) == group_b).nonzero()
        if len(together) <= _FEW_BOXES**2 // 4:
            yield measure(*together.T.contiguous())
            return
    bounds_a, bounds_b = geometry.bounds(a), geometry.bounds(b)
    shared_width = above if geometry.fills_bounds else 0.0
    for first, second in _starting_inside(bounds_a, group_a, bounds_b, group_b, shared_width, ties=True):
        yield measure(first, second)
    for second, first in _starting_inside(bounds_b, group_b, bounds_a, group_a, shared_width, ties=False):
        yield measure(first, second)


def points_in_ranges(
    low: Tensor, high: Tensor, group: Tensor, points: Tensor, point_group: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of rows of the (N,) ranges, and of the (M,) points of their group that lie in them."""
    key, rows = sort_key(point_group, points).sort()
    start = torch.searchsorted(key, sort_key(group, low))
    end = torch.searchsorted(key, sort_key(group, high), right=True)
    for first, second in _blocks(start, (end - start).relu_()):
        yield first, rows.index_select(0, second)


def join(blocks: Iterator[Pairs]) -> Pairs:
    """All blocks as one list, for callers that know it to be small."""
    listed = list(blocks)
    return listed[0] if len(listed) == 1 else Pairs(*map(torch.cat, zip(*listed, strict=True)))


def _measurer(a: Tensor, b: Tensor, above: float, geometry: Geometry) -> Callable[[Tensor, Tensor], Pairs]:
    """A function from (P,) rows of ``a`` and of ``b`` to those pairs whose IoU is over ``above``."""
    planes_a, area_a = a.T.contiguous(), geometry.area(a)  # a CPU vectorises arithmetic on planes
    planes_b, area_b = (planes_a, area_a) if b is a else (b.T.contiguous(), geometry.area(b))

    def measure(first: Tensor, second: Tensor) -> Pairs:
        areas = area_a.index_select(0, first).add_(area_b.index_select(0, second))
        iou = geometry.iou(_gather(planes_a, first).T, _gather(planes_b, second).T, areas)
        return Pairs(first, second, iou).where(iou > above)

    return measure


def _gather(planes: Tensor, rows: Tensor) -> Tensor:
    """(D, N) -> (D, P)."""
    return planes.gather(1, rows.expand(len(planes), -1))


def _masked(mask: Tensor, *columns: Tensor) -> list[Tensor]:
    rows = mask.nonzero().view(-1)
    return [column.index_select(0, rows) for column in columns]


def _all_pairs(boxes: Tensor, group: Tensor, above: float, geometry: Geometry) -> Iterator[Pairs]:
    """``overlaps`` from the upper half of the IoU matrix, some rows at a time."""
    boxes = boxes.T.contiguous().T  # so that the arithmetic is vectorised
    area, one_group, low = geometry.area(boxes), bool((group == group[0]).all()), 0
    while low < len(boxes):
        high = low + max(pairs_per_block(boxes.device) // (len(boxes) - low), 1)
        own = slice(low, high), None
        iou = geometry.iou(boxes[own], boxes[low:], area[own] + area[low:])
        first, second = (iou > above).triu_(1).nonzero().T.contiguous()
        iou, first, second = iou.take(first * iou.shape[1] + second), first + low, second + low
        pairs = Pairs(first, second, iou)
        yield pairs if one_group else pairs.where(group.take(first) == group.take(second))
        low = high


def _reach(bounds: Tensor, group: Tensor, shared_width: float) -> Tensor:
    """The key of the last x at which another box can start and still cover that share of the width."""
    return sort_key(group, torch.lerp(bounds[:, 2], bounds[:, 0], 0.999 * shared_width))


def _sweep(bounds: Tensor, group: Tensor, shared_width: float) -> tuple[Tensor, Tensor]:
    """Rows by (group, x1), and for each how many of the next ones can overlap it."""
    key, rows = sort_key(group, bounds[:, 0]).sort(stable=True)
    end = torch.searchsorted(key, _reach(bounds, group, shared_width).index_select(0, rows), right=True)
    return rows, (end - torch.arange(1, len(rows) + 1, device=rows.device)).relu_()


def _starting_inside(
    a: Tensor, group_a: Tensor, b: Tensor, group_b: Tensor, shared_width: float, ties: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of rows of the bounds ``a``, and of the bounds ``b`` whose x1 lies within their reach."""
    key, rows = sort_key(group_b, b[:, 0]).sort(stable=True)
    start = torch.searchsorted(key, sort_key(group_a, a[:, 0]), right=not ties)
    end = torch.searchsorted(key, _reach(a, group_a, shared_width), right=True)
    for first, second in _blocks(start, (end - start).relu_()):
        yield first, rows.index_select(0, second)


def _strips(bounds: Tensor, group: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each box into the strips that it touches: its row, the strip, and whether it starts there."""
    _, group, size = group.unique(return_inverse=True, return_counts=True)
    top, bottom = bounds[:, 1].double(), bounds[:, 3].double()
    height = (2 * top.new_zeros(len(size)).index_add_(0, group, (bottom - top).relu()) / size)[group]
    first, last = (share(y, height).floor().clamp(-(2**30), 2**30).long() for y in (top, bottom))
    owner, strip = expand_ranges(first, (last - first + 1).relu_())
    return owner, ((group[owner] << 32) + strip).unique(return_inverse=True)[1], strip == first[owner]


def _blocks(start: Tensor, count: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """``expand_ranges`` a block at a time. There is always at least one block."""
    limit, total = pairs_per_block(count.device), int(count.sum())
    if total <= limit:
        yield expand_ranges(start, count, total)
        return
    cuts = torch.searchsorted(count.cumsum(0), torch.arange(limit, total, limit, device=count.device))
    for low, high in pairwise(sorted({0, *cuts.tolist(), len(count)})):
        owner, item = expand_ranges(start[low:high], count[low:high])
        yield owner + low, item
