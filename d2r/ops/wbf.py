"""Exact weighted boxes fusion (Solovyev et al., 2021), for all groups at once.

Boxes join clusters one at a time, strongest first, and a cluster's box moves as they do. So the work is a
loop over rank, in which every group takes one step. The largest group sets its length, so crowded groups
are first divided into parts that cannot affect each other.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from d2r.geometry import ALIGNED, Geometry, at_least_float32
from d2r.ops.components import connect
from d2r.ops.graph import overlaps, overlaps_between
from d2r.ops.groups import best_first, distinct, expand_ranges, running_max, sort_key

MODES = ("avg", "max", "box_and_model_avg", "absent_model_aware_avg")

_FEW, _LONG = 500, 10  # among few boxes each step of the loop is dear, so parts pay from a smaller group
_NEAR = 0.8  # of the threshold: a cluster seldom moves far enough to take a box that overlaps it less
_HEAPED = 32  # near pairs a box from which listing them costs more than it saves
_LEAST_WEIGHT = 1e-20  # the weight of a box scored 0, so that a cluster of such boxes still has a mean


class Clusters(NamedTuple):
    """(K, D) fused boxes, their (K,) scores, and the (K,) rising rows of their strongest members."""

    boxes: Tensor
    scores: Tensor
    leader: Tensor


def wbf(
    boxes: Tensor,
    scores: Tensor,
    source: Tensor,
    group: Tensor,
    weights: Tensor,
    threshold: float = 0.55,
    mode: str = "avg",
    allows_overflow: bool = False,
    geometry: Geometry = ALIGNED,
) -> Clusters:
    """Fuse as ``ensemble_boxes.weighted_boxes_fusion`` does. Gradients reach the boxes and scores.

    Args:
        boxes: (N, D), by default ``xyxy``, with positive area.
        scores: (N,) from 0. Of two equal weighted scores the earlier row goes first.
        source: (N,) positions in ``weights``.
        group: (N,) int64. Boxes fuse only inside their group.
        weights: (S,). A source with weight 0 must have no rows, and counts for nothing.
        threshold: a box joins the cluster that it overlaps most, if their IoU is more than this.
        mode: one of ``MODES``: how a cluster is scored.
        allows_overflow: in ``avg``, let a cluster with more boxes than there are sources count them all.
    """
    leader = cluster(boxes, at_least_float32(scores) * weights[source], group, threshold, geometry)
    return merge(boxes, scores, source, leader, weights, mode, allows_overflow, geometry=geometry)


@torch.no_grad()
def cluster(
    boxes: Tensor, strength: Tensor, group: Tensor, threshold: float, geometry: Geometry = ALIGNED
) -> Tensor:
    """(N,) the row of the box that started each box's cluster. ``strength`` is score times weight."""
    if not len(boxes):
        return group.clone()
    boxes = at_least_float32(boxes)
    group, leader = _split(boxes, group, threshold, geometry), torch.arange(len(boxes), device=boxes.device)
    size = group.bincount().index_select(0, group)
    crowded = 1 if len(boxes) <= _FEW and size.max() > _LONG else _crowded(geometry)
    for grow, chosen in ((_grow, (size > 1) & (size <= crowded)), (_grow_in_parts, size > crowded)):
        if len(rows := chosen.nonzero()[:, 0]):
            own = [column.index_select(0, rows) for column in (boxes, strength, group)]
            leaders = grow(own[0], own[1], own[2], threshold, geometry)[0]
            leader.index_copy_(0, rows, rows.index_select(0, leaders))
    return leader


def merge(
    boxes: Tensor,
    scores: Tensor,
    source: Tensor,
    leader: Tensor,
    weights: Tensor,
    mode: str = "avg",
    allows_overflow: bool = False,
    ran: Tensor | None = None,
    geometry: Geometry = ALIGNED,
) -> Clusters:
    """Average and score ``cluster``'s result. (N, S) ``ran``: the sources that saw each box's image."""
    boxes, scores = at_least_float32(boxes), at_least_float32(scores)
    leads = leader == torch.arange(len(leader), device=leader.device)
    rows, member = leads.nonzero()[:, 0], (leads.cumsum(0) - 1).index_select(0, leader)

    def total(values: Tensor) -> Tensor:
        return values.new_zeros(len(rows), *values.shape[1:]).index_add_(0, member, values)

    weights = weights.to(scores.dtype)
    weight = weights.index_select(0, source)
    strength = scores * weight
    vote = strength.to(boxes.dtype).clamp_min(_LEAST_WEIGHT)
    boxes = geometry.unwrap(boxes, boxes.index_select(0, leader))
    fused = total(boxes * (vote / total(vote).index_select(0, member))[:, None])
    voters = weights if ran is None else weights * ran.index_select(0, rows)
    if mode == "max":
        return Clusters(fused, strength.index_select(0, rows) / voters.amax(-1), rows)
    if mode == "avg":
        count = member.bincount().to(scores.dtype)
        counted = 1 if allows_overflow else torch.minimum(count, (voters > 0).sum(-1)) / count
        return Clusters(fused, total(strength) * counted / voters.sum(-1), rows)
    agreed = weight.new_zeros(len(rows), len(weights)).index_put_((member, source), weight).sum(1)
    if mode == "box_and_model_avg":
        return Clusters(fused, total(strength) / total(weight) * agreed / voters.sum(-1), rows)
    if mode == "absent_model_aware_avg":
        return Clusters(fused, total(strength) / (total(weight) + voters.sum(-1) - agreed), rows)
    raise ValueError(f"unknown mode {mode!r}; the modes are {list(MODES)}")


def _crowded(geometry: Geometry) -> int:
    """The boxes in a group from which splitting it costs less than it saves. A turned box's IoU is dear."""
    return 48 if geometry.fills_bounds else 8


def _split(boxes: Tensor, group: Tensor, threshold: float, geometry: Geometry) -> Tensor:
    """(N,) finer groups, numbered from 0, such that no cluster could span two.

    Two boxes with IoU over t still overlap after each side has moved in by t / (1 + t) of its box. A
    cluster's core is a mean of its members' cores, so it never crosses a gap between cores. That holds only
    for boxes that fill their bounds. Another's core is a circle around it, which no turn of a mean leaves.
    """
    subgroup = distinct(group)[1]
    size, crowded = subgroup.bincount(), _crowded(geometry)
    rows = (size > crowded).index_select(0, subgroup).nonzero()[:, 0]
    if not len(rows):
        return subgroup
    inset, subgroups = 0.99 * threshold / (1 + threshold), len(size)
    bounds = geometry.bounds(boxes)
    if not geometry.fills_bounds:
        sides = bounds[:, 2:] - bounds[:, :2]
        margin = (1.001 * sides.norm(dim=1, keepdim=True) - sides) / 2
        bounds, inset = bounds + torch.cat([-margin, margin], 1), 0.0
    cores = [bounds[:, side].lerp(bounds[:, side ^ 2], inset).float() for side in range(4)]
    for axis in (0, 1, 0, 1):
        current = subgroup.index_select(0, rows)
        low, high = (sort_key(current, side.index_select(0, rows)) for side in cores[axis::2])
        start, order = low.sort()
        reach = running_max(high.index_select(0, order))
        part = (start > reach.roll(1) + 4).cumsum(0)  # 4 steps of float32 cover a mean's rounding
        rows = rows.index_select(0, order)
        subgroup.index_copy_(0, rows, subgroups + part)
        size = part.bincount()
        rows, subgroups = rows.masked_select((size > crowded).index_select(0, part)), subgroups + len(size)
    return subgroup


def _grow_in_parts(
    boxes: Tensor, strength: Tensor, group: Tensor, threshold: float, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """``_grow`` on the sets of boxes that are near each other, which are small even in a crowd.

    That is exact if no cluster ever reaches a box of another part. Where one does, the two parts become one
    and grow again.
    """
    rows = torch.arange(len(boxes), device=boxes.device)
    part, leader, moved, budget = rows, rows.clone(), boxes.clone(), _HEAPED * len(boxes)
    for first, second, _ in overlaps(boxes, group, _NEAR * threshold, geometry, crowds=True):
        if (budget := budget - len(first)) < 0:
            return _grow(boxes, strength, group, threshold, geometry)
        part = connect(part, first, second)
    while len(rows := rows[part.bincount()[part[rows]] > 1]):
        own, moved[rows] = _grow(boxes[rows], strength[rows], part[rows], threshold, geometry)
        leader[rows] = rows[own]
        joined, before = rows[leader[rows] != rows], part
        for first, second, _ in overlaps_between(
            moved[joined], group[joined], boxes, group, threshold, geometry
        ):
            part = connect(part, joined[first], second)
        rows = torch.isin(part, part[part != before]).nonzero()[:, 0]
    return leader, moved


def _grow(
    boxes: Tensor, strength: Tensor, group: Tensor, threshold: float, geometry: Geometry
) -> tuple[Tensor, Tensor]:
    """The (N,) leaders, and (N, D) each box's cluster just after the box has joined it."""
    order, running = _by_rank(strength, group)
    boxes, vote = boxes.index_select(0, order), strength.index_select(0, order).clamp_min(_LEAST_WEIGHT)
    # Coordinates, area and weight each lie in a plane of their own, so that the arithmetic is vectorised.
    planes = torch.cat([boxes.T, geometry.area(boxes)[None], vote.to(boxes.dtype)[None]])
    first, *later = planes.split(running, 1)
    # (plane, group, rank): the cluster that a rank started, or zeros, which overlap nothing.
    clusters, leaders = first[:, :, None], [torch.arange(running[0], device=boxes.device)]
    starts = order.new_tensor([0, *accumulate(running)])
    for rank, new in enumerate(later, 1):
        count, box = new.shape[1], new[:-2].T
        if rank == clusters.shape[2]:  # twice the ranks, for the groups that are left: at most 2 N places
            clusters = torch.nn.functional.pad(clusters[:, :count], (0, rank))
        old = clusters[:, :count, :rank]
        best, slot = geometry.iou(old[:-2].permute(1, 2, 0), box[:, None], old[-2] + new[-2, :, None]).max(1)
        slot = torch.where(best > threshold, slot, rank)
        leaders.append(starts.index_select(0, slot) + leaders[0][:count])
        place = slot[None, :, None].expand(len(planes), -1, -1)
        joined = clusters.gather(2, place)[:, :, 0]
        mean, weight = joined[:-2].T, joined[-1].add_(new[-1])
        mean.lerp_(geometry.unwrap(box, mean), (new[-1] / weight)[:, None])
        joined[-2] = geometry.area(mean)
        clusters.scatter_(2, place, new.copy_(joined)[:, :, None])
    leader = torch.empty_like(order).scatter_(0, order, order.index_select(0, torch.cat(leaders)))
    return leader, torch.empty_like(boxes).index_copy_(0, order, planes[:-2].T)


def _by_rank(strength: Tensor, group: Tensor) -> tuple[Tensor, list[int]]:
    """(N,) rows by rank in their group, then largest group first; and how many groups reach each rank."""
    order = best_first(strength, group)
    size = group.index_select(0, order).unique_consecutive(return_counts=True)[1]
    start = (size.cumsum(0) - size).index_select(0, (-size).argsort(stable=True))
    running = (len(size) - size.bincount().cumsum(0))[:-1]
    rank, position = expand_ranges(torch.zeros_like(running), running, len(order))
    return order.index_select(0, start.index_select(0, position) + rank), running.tolist()
