"""Line a detector's images and classes up with the ground truth's."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from d2r.data.classes import match_classes
from d2r.data.tables import Detections, GroundTruth


def label_map(found: Detections, truth: GroundTruth) -> dict[int, int | None]:
    """The ground truth's label for each label that ``found`` has or names."""
    labels = {*found.labels.unique().tolist(), *found.classes.names}
    return match_classes(sorted(labels), found.classes, truth.classes)


def relabel(labels: Tensor, mapping: Mapping[int, int | None]) -> tuple[Tensor, Tensor]:
    """(N,) labels through a map, and the mask of those for which it has a value."""
    values, inverse = labels.unique(return_inverse=True)
    mapped = [mapping.get(value) for value in values.tolist()]
    known = labels.new_tensor([value is not None for value in mapped], dtype=torch.bool)
    return labels.new_tensor([value or 0 for value in mapped])[inverse], known[inverse]


def align(found: Detections, truth: GroundTruth, name: str = "detections") -> Detections:
    """``found`` on the ground truth's images and with its labels; boxes outside either are left out."""
    found = found.on(truth.images)
    labels, known = relabel(found.labels, label_map(found, truth))
    return replace(found, labels=labels, classes=truth.classes).take(known)
