"""The first half of the default method: each box moves to a weighted mean of its neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from d2r.features.neighbourhood import Neighbours, bounded_logit, columns_at
from d2r.features.scene import Scene
from d2r.pipeline.layout import Layout
from d2r.pipeline.pool import Pool
from d2r.rankers.correction import Correction

MESSAGES = 6


class Refined(NamedTuple):
    """(4, N) corners, (N,) the detectors' mean vote, (2, N) the logits of score and vote, (MESSAGES, N)."""

    corners: Tensor
    votes: Tensor
    logits: Tensor
    messages: Tensor


class Refiner(nn.Module):
    """The rule weights a neighbour by its detector, a power of its score, and a gate on its IoU.

    The network corrects those weights for each coordinate, adds a small shift, and sends the scorer a message.
    """

    knows: Tensor
    reach: Tensor
    steps: Tensor

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__()
        detectors, classes = len(layout.detectors), len(layout.classes)
        self.scene = Scene(detectors, classes)
        inputs = 10 * detectors + self.scene.width + 5 + len(layout.columns)
        self.correction = Correction(inputs, width, 4 * detectors + 8 + MESSAGES)
        self.class_shift = nn.Parameter(torch.zeros(4, detectors, classes))
        self.rule_shift = nn.Parameter(torch.zeros(4, detectors, 1))
        self.rule_weight = nn.Parameter(torch.zeros(4, detectors, 1))
        self.rule_say = nn.Parameter(torch.zeros(detectors, 1))
        self.rule_shape = nn.Parameter(torch.tensor([6.6, 6.4, 1.2]))
        self.register_buffer("knows", torch.tensor(layout.knows()).T.float().contiguous(), persistent=False)
        self.register_buffer("steps", torch.arange(3.0)[:, None], persistent=False)
        # No side moves in by half the box, so that no box turns inside out.
        reach = torch.tensor([[-9, -9, -0.45, -0.45], [0.45, 0.45, 9, 9]])
        self.register_buffer("reach", reach[..., None], persistent=False)

    def forward(self, pool: Pool, group: Tensor, near: Neighbours, extra: list[Tensor]) -> Refined:
        scores, scene = pool.scores, self.scene
        vote_edge, mean_edge, power = self.rule_shape.unbind()
        shifts = torch.addcmul(0.3 * self.rule_shift, self.class_shift, scene.familiar).view(4, -1)
        shift = columns_at(shifts, torch.add(pool.labels, pool.source, alpha=pool.classes))
        corners = pool.boxes.T.contiguous()
        corners = _moved(corners, (0.1 * shift).clamp(-0.4, 0.4), corners[2:] - corners[:2])
        offsets, iou, sides = near.seen_from(corners)

        # A detector that was not run, or lacks the class, has no say.
        own = torch.zeros_like(iou).scatter_(0, pool.source[None], 1)
        heard = torch.maximum(
            columns_at(self.knows, pool.labels) * columns_at(pool.present.T, pool.image), own
        )
        say, steep = self.rule_say.exp() * heard, 12 * iou
        votes = (say * torch.lerp(near.scores * (steep - vote_edge).sigmoid(), scores, own)).sum(0) / say.sum(
            0
        )
        logits = bounded_logit(torch.stack([scores, votes]))

        rank = ((near.ahead * (iou > 0.5)).sum(0) - self.steps).clamp(0, 1)
        around = [
            offsets.clamp(-0.5, 0.5).flatten(0, 1),
            iou,
            iou.square().square(),
            iou * near.scores,
            near.logits,
        ]
        out = self.correction(
            torch.cat([*around, own, heard, scene(pool, group, corners, sides), rank, logits, *extra])
        )
        near_weight, own_weight, residual, messages = out.split_with_sizes(
            [len(out) - 8 - MESSAGES, 4, 4, MESSAGES]
        )

        # Weights are relative to the box's own, so that it needs no slot beside its neighbours.
        own_weight = torch.addmm(own_weight, self.rule_weight[..., 0], own)
        by_rule = torch.addcmul(iou - 1, ((near.scores + 1e-9) / scores).log(), power, value=0.5).exp()
        by_rule = by_rule * (steep - mean_edge).sigmoid() * near.found
        weight = (near_weight.view_as(offsets) + self.rule_weight - own_weight[:, None]).clamp(
            max=20
        ).exp() * by_rule
        move = torch.add((weight * offsets).sum(1) / (weight.sum(1) + 1), residual, alpha=0.1)
        return Refined(_moved(corners, move.clamp(*self.reach.unbind()), sides), votes, logits, messages)


def _moved(corners: Tensor, by: Tensor, sides: Tensor) -> Tensor:
    """(4, N) corners moved by (4, N) fractions of their (2, N) sides."""
    return torch.addcmul(corners.view(2, 2, -1), by.view(2, 2, -1), sides).view(4, -1)
