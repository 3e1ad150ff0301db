"""Precision and recall against the score threshold, as measured on held-out images."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from d2r.errors import InputError
from d2r.evaluation.protocol import Protocol
from d2r.pipeline.pool import Pool

_POINTS = 256


class OperatingPoint(NamedTuple):
    min_score: float
    precision: float
    recall: float


class OperatingPoints(nn.Module):
    """(K,) score thresholds and (K, T) precision and recall over all classes, at T IoU thresholds."""

    scores: Tensor
    precision: Tensor
    recall: Tensor

    def __init__(self, protocol: Protocol) -> None:
        super().__init__()
        self.default_iou = protocol.thresholds[0]
        self.protocol = replace(protocol, thresholds=protocol_and_coco_thresholds(protocol))
        self.register_buffer("scores", torch.zeros(_POINTS))
        for name in ("precision", "recall"):
            self.register_buffer(name, torch.zeros(_POINTS, len(self.protocol.thresholds)))

    def measure(self, fused: Pool) -> None:
        objects = int((~fused.objects.crowd).sum())
        if not len(fused) or not objects:
            return
        scores, order = fused.scores.sort(descending=True, stable=True)
        outcomes = fused.outcomes(self.protocol)[order]
        # Dense among the best boxes, where users put thresholds. A threshold keeps all boxes tied at it.
        spread = torch.linspace(0, 1, _POINTS, device=scores.device) ** 2
        self.scores.copy_(scores[(spread * (min(len(scores), 5 * objects) - 1)).long()])
        last = torch.searchsorted(-scores, -self.scores.to(scores), right=True) - 1
        right, counted = (outcomes == 1).cumsum(0)[last], (outcomes >= 0).cumsum(0)[last]
        self.precision.copy_(right / counted.clamp_min(1))
        self.recall.copy_(right / objects)

    def at_precision(self, precision: float, iou: float | None) -> OperatingPoint:
        iou = self.default_iou if iou is None else iou
        known = [round(threshold, 6) for threshold in self.protocol.thresholds]
        if round(iou, 6) not in known:
            raise InputError(f"precision was measured at IoU {known}; fit with iou={iou:g} for that one")
        if not 0 < precision <= 1:
            raise InputError(f"precision must be above 0 and at most 1, not {precision:g}")
        column = known.index(round(iou, 6))
        reached = (self.precision[:, column] >= precision).nonzero()[:, 0]
        if not len(reached):
            best = float(self.precision[:, column].max())
            raise InputError(
                f"no threshold reached precision {precision:g} on held-out images (best: {best:.2f})"
            )
        row = reached[-1]
        return OperatingPoint(
            *map(float, (self.scores[row], self.precision[row, column], self.recall[row, column]))
        )


def protocol_and_coco_thresholds(protocol: Protocol) -> tuple[float, ...]:
    """The IoU thresholds at which a fuser can answer, in rising order."""
    both = (*Protocol.named("coco").thresholds, *protocol.thresholds)
    return tuple(sorted({round(threshold, 6) for threshold in both}))
