"""Exact greedy non-maximum suppression, for all groups at once."""

import torch
from torch import Tensor

from d2r.geometry import ALIGNED, Geometry
from d2r.ops.graph import Pairs, join, overlaps, overlaps_between, pairs_per_block
from d2r.ops.groups import best_first

_PARALLEL_ROUNDS = 24


def nms(
    boxes: Tensor,
    scores: Tensor,
    group: Tensor | None = None,
    threshold: float = 0.5,
    geometry: Geometry = ALIGNED,
) -> Tensor:
    """Rows that survive, by group and then by falling score.

    Args:
        boxes: (N, D), by default ``xyxy``.
        scores: (N,). Of two equal scores the earlier row wins.
        group: (N,) from 0 to 2**31. Boxes suppress only inside their group.
        threshold: a box goes when its IoU with a better survivor is more than this.
    """
    group = torch.zeros_like(scores, dtype=torch.int64) if group is None else group.long()
    rows = survivors(boxes, scores, group, threshold, geometry).nonzero()[:, 0]
    return rows[best_first(scores[rows], group[rows])]


def survivors(
    boxes: Tensor, scores: Tensor, group: Tensor, threshold: float, geometry: Geometry = ALIGNED
) -> Tensor:
    """``nms`` as an (N,) mask."""
    blocks, budget = [], 4 * pairs_per_block(boxes.device) + 8 * len(boxes)
    for pairs in overlaps(boxes, group, threshold, geometry):
        blocks.append(pairs)
        budget -= len(pairs.iou)
        if budget < 0:
            blocks.clear()
            return _better_half_first(boxes, scores, group, threshold, geometry)
    return suppress(*winners_and_losers(join(iter(blocks)), scores), len(boxes))


def winners_and_losers(pairs: Pairs, scores: Tensor) -> tuple[Tensor, Tensor]:
    """(P,) the better and the worse row of each pair."""
    early, late = torch.minimum(pairs.first, pairs.second), torch.maximum(pairs.first, pairs.second)
    swap = (late - early).mul_(scores.index_select(0, late) > scores.index_select(0, early))
    return early + swap, late - swap


def suppress(winner: Tensor, loser: Tensor, size: int) -> Tensor:
    """(size,) mask of the rows that no surviving row beats, given (P,) edges without a cycle."""
    keep = torch.ones(size, dtype=torch.bool, device=winner.device)
    for _ in range(_PARALLEL_ROUNDS):
        if not len(winner):
            return keep
        threatened = torch.zeros_like(keep).index_fill_(0, loser, True)
        keep.index_fill_(0, loser.masked_select(~threatened.index_select(0, winner)), False)
        undecided = (keep.index_select(0, winner) & keep.index_select(0, loser)).nonzero()[:, 0]
        winner, loser = winner.index_select(0, undecided), loser.index_select(0, undecided)
    return keep.index_fill_(0, _walk_chains(winner, loser), False)


def _walk_chains(winner: Tensor, loser: Tensor) -> Tensor:
    """The beaten rows of long chains, where a parallel round would settle only two boxes."""
    beats: dict[int, list[int]] = {}
    threats: dict[int, int] = {}
    for better, worse in zip(winner.tolist(), loser.tolist(), strict=True):
        beats.setdefault(better, []).append(worse)
        threats[worse] = threats.get(worse, 0) + 1
    beaten: set[int] = set()
    settled = [row for row in beats if row not in threats]
    for row in settled:  # grows as rows lose their last threat
        if row not in beaten:
            beaten.update(beats.get(row, ()))
        for worse in beats.get(row, ()):
            threats[worse] -= 1
            if not threats[worse]:
                settled.append(worse)
    return winner.new_tensor(sorted(beaten))


def _better_half_first(
    boxes: Tensor, scores: Tensor, group: Tensor, threshold: float, geometry: Geometry
) -> Tensor:
    """Too many pairs to hold: the survivors of the better half clear out most of the worse half."""
    better, worse = best_first(scores, torch.zeros_like(group)).chunk(2)
    better = better[survivors(boxes[better], scores[better], group[better], threshold, geometry)]
    clear = torch.ones_like(worse, dtype=torch.bool)
    for pairs in overlaps_between(
        boxes[worse], group[worse], boxes[better], group[better], threshold, geometry
    ):
        clear.index_fill_(0, pairs.first, False)
    worse = worse[clear]
    worse = worse[survivors(boxes[worse], scores[worse], group[worse], threshold, geometry)]
    return torch.zeros_like(group, dtype=torch.bool).index_fill_(0, torch.cat([better, worse]), True)
