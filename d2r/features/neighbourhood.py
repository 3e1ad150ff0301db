"""The neighbours of a box: its strongest overlap from each detector.

Tensors here have the boxes on their last axis, which keeps every operator on contiguous memory.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from d2r.ops.graph import overlaps
from d2r.ops.neighbours import Strongest
from d2r.pipeline.pool import Pool


def bounded_logit(chances: Tensor) -> Tensor:
    return chances.logit(1e-4)


def columns_at(table: Tensor, index: Tensor) -> Tensor:
    """``table[:, index]`` for a (K, M) table and an (N,) index, by the operator that is quickest."""
    return table.gather(1, index.expand(table.shape[0], -1))


class Neighbours(NamedTuple):
    """(S, N): for each box, the other box of its class from each detector with the highest score x IoU³.

    Attributes:
        rows: the box itself where there is none.
        found: 1 or 0.
        scores: 0 where there is none.
        logits: of those scores.
        ahead: 1 where the neighbour has the higher score, or an equal one and the earlier row.
    """

    rows: Tensor
    found: Tensor
    scores: Tensor
    logits: Tensor
    ahead: Tensor

    @classmethod
    def of(cls, pool: Pool, group: Tensor, above: float) -> "Neighbours":
        own = pool.scores
        table = Strongest(pool.present.shape[1], len(pool), own.device)
        for first, second, iou in overlaps(pool.boxes, group, above):
            row, other = torch.cat([first, second]), torch.cat([second, first])
            strength = own.detach().index_select(0, other).view(2, -1) * iou.pow(3)
            table.offer(pool.source.index_select(0, other), row, other, strength.view(-1))
        rows, found, earlier = table.rows()
        found = found.to(own.dtype)
        scores = own.take(rows) * found
        ahead = torch.where(earlier, scores >= own, scores > own).to(own.dtype)
        return cls(rows, found, scores, bounded_logit(scores), ahead)

    def seen_from(self, corners: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For (4, N) boxes: the (4, S, N) offsets in units of the box's sides, (S, N) IoU, and (2, N) sides."""
        kinds, size = self.rows.shape
        sides = corners[2:] - corners[:2]
        theirs = columns_at(corners, self.rows.view(-1)).view(2, 2, kinds, size)
        offsets = ((theirs - corners.view(2, 2, 1, size)) / sides[:, None]).to(self.scores.dtype)
        low, high = offsets.unbind()
        shared = torch.mul(*(high.clamp(max=0) - low.relu() + 1).relu().unbind())
        union = torch.mul(*(high - low + 1).unbind()) - shared + 1
        return offsets.view(4, kinds, size), shared / union * self.found, sides
