"""Measuring the tables of ``OperatingPoints``, from labels or from the scores alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from d2r.data.device import without_autocast
from d2r.evaluation.outcomes import FALSE, TRUE
from d2r.fusion.fuser import Fuser
from d2r.fusion.operating_points import POINTS, Z_95, probability_at, reaches
from d2r.pipeline.pool import Pool
from d2r.rankers.net.recalibration import Recalibration
from d2r.rankers.net.stage import NeighbourNet

_MOST_BOXES_AN_OBJECT = 20  # nobody cuts at a precision under 5%
_KNOT_STRIDE = 15  # a class's share of the boxes changes slowly, so it is kept at few thresholds
_FEWEST_UNITS = 5
_FOLD_WEIGHT = 0.3  # fold models are weaker than the fuser, so their outcomes make its scores too modest


class Outcomes(NamedTuple):
    """N fused boxes in the R rows of ``OperatingPoints``, and M objects, on the CPU.

    Attributes:
        scores: (R, N).
        true, false: (R, N) bool; a box that is ignored is neither. Without labels, probabilities.
        labels, units: (N,) class indices, and the number of each box's image or group of images.
        object_labels, object_units: (M,) the same.
    """

    scores: Tensor
    true: Tensor
    false: Tensor
    labels: Tensor
    units: Tensor
    object_labels: Tensor
    object_units: Tensor


def scores_by_row(fused: Pool, fuser: Fuser) -> Tensor:
    """(R, N) on the CPU."""
    known = fuser.iou_thresholds if fused.probabilities is not None else ()
    rows = [
        probability_at(fused, known, iou) if reaches(known, iou) else fused.scores
        for iou in fuser.operating_points.ious
    ]
    return torch.stack([fused.scores, *rows]).float().cpu()


def match(fused: Pool, fuser: Fuser, units: Tensor) -> Outcomes:
    """The outcomes of the best boxes against the pool's objects. ``units`` is (I,)."""
    truth, protocol = fused.objects, fuser.layout.protocol
    objects = truth.take(~truth.crowd).to("cpu")
    most = _MOST_BOXES_AN_OBJECT * max(len(objects), fused.image_count)
    if len(fused) > most:
        fused = fused.take(fused.scores >= fused.scores.kthvalue(len(fused) - most).values)
    scores, ious = scores_by_row(fused, fuser), (min(protocol.thresholds), *fuser.operating_points.ious)
    columns = [
        fused.with_(scores=row.to(fused.scores)).outcomes(replace(protocol, thresholds=(iou,)))
        for row, iou in zip(scores, ious, strict=True)
    ]
    outcome = torch.cat(columns, 1).T.cpu()
    of_boxes, of_objects = (
        (fused.labels.cpu(), units[fused.image.cpu()]),
        (objects.labels, units[objects.image]),
    )
    return Outcomes(scores, outcome == TRUE, outcome == FALSE, *of_boxes, *of_objects)


def measure(fuser: Fuser, parts: Sequence[Outcomes], images: int) -> None:
    """Set the fuser's recalibration and operating points from the outcomes on so many labelled images.

    The first of the ``parts`` is the fuser's own, and any others are the fold models'.
    """
    whole = Outcomes(*(torch.cat(columns, -1) for columns in zip(*parts, strict=True)))
    if recalibration := recalibration_of(fuser):
        scores, weights = whole.scores[0], (whole.true[0] | whole.false[0]).double()
        weights[len(parts[0].labels) :] *= _FOLD_WEIGHT
        recalibration.fit(scores, whole.true[0], weights)
        with without_autocast(recalibration.slopes.device):
            scores.copy_(recalibration(scores.to(recalibration.slopes)))
    _store(fuser, whole, whole.object_labels.bincount(minlength=len(fuser.layout.classes)), images)


def recalibration_of(fuser: Fuser) -> Recalibration | None:
    last = fuser.stages[-1] if fuser.stages else None
    return last.recalibration if isinstance(last, NeighbourNet) else None


def estimate(fuser: Fuser, fused: Pool) -> None:
    """Set the fuser's operating points from its scores, read as probabilities."""
    scores, labels = scores_by_row(fused, fuser), fused.labels.cpu()
    if not fuser.iou_thresholds:
        scores[1:] = 0  # such scores say nothing of other IoUs
    true, none = scores.clamp(0, 1), labels[:0]
    objects = labels.bincount(true[0], len(fuser.layout.classes))
    _store(fuser, Outcomes(scores, true, 1 - true, labels, torch.zeros_like(labels), none, none), objects, 0)


def _store(fuser: Fuser, boxes: Outcomes, objects: Tensor, images: int) -> None:
    """``objects`` is (C,) by class."""
    count, total = len(boxes.labels), float(objects.sum())
    if not count or not total:
        return
    ranks, rows = _ranks(count, total), []
    distinct, units = torch.cat([boxes.units, boxes.object_units]).unique(return_inverse=True)
    unit_objects = units[count:].bincount(minlength=len(distinct))[:, None]
    for scores, *positives in zip(boxes.scores, boxes.true, boxes.false, strict=True):
        thresholds = scores.sort(descending=True).values[ranks]
        first = torch.searchsorted(-thresholds, -scores)  # the first threshold that keeps each box
        true, false = (_running_counts(first, units[:count], len(distinct), each) for each in positives)
        by_class = torch.stack([_running_counts(first, boxes.labels, len(objects), p) for p in positives])
        by_class = by_class[..., ::_KNOT_STRIDE]
        rows.append(
            (
                thresholds,
                true.sum(0) / (true + false).sum(0).clamp_min(1e-12),
                true.sum(0) / total,
                torch.stack([_trials(true, true + false), _trials(true, unit_objects.expand_as(true))]),
                by_class / by_class.sum(1, keepdim=True).clamp_min(1e-12),
            )
        )
    points, like = fuser.operating_points, fuser.operating_points.scores
    scores, precision, recall, trials, shares = (torch.stack(t).to(like) for t in zip(*rows, strict=True))
    points.scores, points.precision, points.recall = scores, precision, recall.clamp(max=1)
    points.trials, points.shares = trials.transpose(0, 1).contiguous(), shares.transpose(0, 1).contiguous()
    points.labels, points.objects = (
        torch.tensor(list(fuser.layout.classes), device=like.device),
        objects.to(like),
    )
    points.images = like.new_tensor([images])


def _ranks(boxes: int, objects: float) -> Tensor:
    """(K,) how deep each threshold cuts: evenly to two boxes an object, where users cut, then faster."""
    depth, tail = min(boxes, max(2 * objects, 1)), POINTS // 4
    even = torch.linspace(1, depth, POINTS - tail, dtype=torch.float64, device="cpu")
    growing = depth * (boxes / depth) ** (torch.arange(1, tail + 1, dtype=torch.float64, device="cpu") / tail)
    return torch.cat([even, growing]).round().long() - 1


def _running_counts(first: Tensor, group: Tensor, groups: int, weights: Tensor) -> Tensor:
    """(groups, K) the sum of (N,) weights over each group's boxes that each threshold keeps."""
    counts = (group * POINTS + first).bincount(weights.double(), groups * POINTS)
    return counts.view(groups, POINTS).cumsum(1)


def _trials(true: Tensor, counted: Tensor) -> Tensor:
    """(K,) the effective sample size of ``sum(true) / sum(counted)``, from (U, K) counts by image or group.

    The boxes of one image are right or wrong together, so the variance is that of a ratio over clusters.
    """
    total, units = counted.sum(0), (counted > 0).sum(0)
    share = true.sum(0) / total.clamp_min(1)
    freedom = (units - 1).clamp_min(1)
    variance = (true - share * counted).square().sum(0) / total.clamp_min(1) ** 2 * units / freedom
    trials = torch.where(variance > 1e-15, share * (1 - share) / variance, units).minimum(total)
    student = Z_95 + 2.4 / freedom + 3 / freedom**2  # Student's quantile, since the variance is estimated too
    return trials * (Z_95 / student) ** 2 * (units >= _FEWEST_UNITS)
