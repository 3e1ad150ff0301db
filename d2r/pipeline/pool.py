"""The boxes of all sources on some images, as they pass from stage to stage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from d2r.data.classes import Classes, match_names, relabel
from d2r.data.images import Images
from d2r.data.tables import Detections, GroundTruth
from d2r.errors import InputError
from d2r.evaluation.outcomes import outcomes
from d2r.evaluation.protocol import Protocol
from d2r.geometry import ALIGNED, Geometry
from d2r.ops.groups import expand_ranges
from d2r.ops.matching import best_overlap

_ROWS = (
    "boxes",
    "scores",
    "labels",
    "image",
    "source",
    "origin",
    "candidate",
    "features",
    "probabilities",
    "real",
)


@dataclass(eq=False, repr=False)
class Pool:
    """N boxes of S detectors on I images, sorted by image. Stages return a new pool and never change one.

    Attributes:
        boxes: (N, D) valid boxes of the ``geometry``, by default pixel ``xyxy``; float32 or float64.
        scores: (N,) as the last stage left them.
        labels: (N,) class indices from 0; -1 for a proposal without a class.
        image: (N,) from 0 to I.
        source: (N,) from 0 to S.
        origin: (N,) the row of the call's inputs that each box descends from.
        classes: the number of classes.
        present: (I, S) bool: whether the detector was run on the image.
        sizes: (I, 2) heights and widths; 0 is unknown.
        candidate: (N,) bool: false for a box that is only context. ``None`` is all true.
        features: (N, F) float32, named by ``Layout.columns``.
        probabilities: (N, T) the probability of being a true positive at each of the stage's ``thresholds``.
        pixels: for each image a file, or a (3, H, W) tensor on the device where it was given.
        proposals: the boxes of the proposal sources.
        truth: while fitting, the objects, with class indices as labels and sorted by image.
        real: (N,) bool, false for padding. Only a padded pool has it. There every image has the same number
            of rows and keeps it, so that no shape depends on a value.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    image: Tensor
    source: Tensor
    origin: Tensor
    classes: int
    present: Tensor
    sizes: Tensor | None = None
    candidate: Tensor | None = None
    features: Tensor | None = None
    probabilities: Tensor | None = None
    pixels: Sequence[Tensor | Path] | None = None
    proposals: "Pool | None" = None
    truth: GroundTruth | None = None
    geometry: Geometry = field(default_factory=lambda: ALIGNED)  # torch 2.11 cannot compile a plain default
    real: Tensor | None = None

    def __len__(self) -> int:
        return self.boxes.shape[0]

    @property
    def image_count(self) -> int:
        return self.present.shape[0]

    @property
    def group(self) -> Tensor:
        """(N,) one number for each (image, class)."""
        return self.labels + self.classes * self.image

    def with_(self, **changes: Any) -> "Pool":
        return replace(self, **changes)

    def take(self, rows: Tensor) -> "Pool":
        """The boxes at (K,) rows, which must keep the images in order, or under an (N,) mask."""
        if rows.dtype == torch.bool:
            rows = rows.nonzero().view(-1)
            if len(rows) == len(self):
                return self.with_()
        columns = self.__dict__
        return self.with_(**{n: columns[n].index_select(0, rows) for n in _ROWS if columns[n] is not None})

    def keep(self, mask: Tensor) -> "Pool":
        """Only the boxes under an (N,) mask. In a padded pool the others become padding."""
        return self.take(mask) if self.real is None else self.with_(real=self.real & mask)

    def labels_within(self, classes: int) -> tuple[Tensor, int]:
        """(N,) labels in which all classes after the first ``classes`` are one, and how many that leaves."""
        return (
            (self.labels.clamp(max=classes), classes + 1)
            if self.classes > classes
            else (self.labels, classes)
        )

    def clipped(self) -> Tensor:
        """(N, D) the boxes, inside their images where the sizes are known."""
        if self.sizes is None:
            return self.boxes
        return self.geometry.clip(self.boxes, self.sizes.index_select(0, self.image))

    def candidates(self) -> "Pool":
        """Without the boxes that are only context."""
        return self if self.candidate is None else self.with_(candidate=None).take(self.candidate)

    def to(self, device: torch.device | str) -> "Pool":
        return self.with_(**{name: v.to(device) for name, v in self.__dict__.items() if hasattr(v, "to")})

    def on_images(self, images: Tensor) -> "Pool":
        """The part on (K,) images, which are renumbered from 0."""
        images = images.to(self.image.device)
        image, rows = _rows_of(self.image, images)
        truth = self.truth
        if truth is not None:
            truth_image, truth_rows = _rows_of(truth.image, images)
            truth = replace(truth.take(truth_rows), image=truth_image, images=Images(range(len(images))))
        return self.take(rows).with_(
            image=image,
            present=self.present[images],
            sizes=None if self.sizes is None else self.sizes[images],
            pixels=None if self.pixels is None else [self.pixels[index] for index in images.tolist()],
            proposals=None if self.proposals is None else self.proposals.on_images(images),
            truth=truth,
        )

    def chunks(self, rows: int) -> Iterator[tuple[int, "Pool"]]:
        """Runs of whole images with about ``rows`` boxes each, and the first image of each."""
        if len(self) <= rows:
            yield 0, self
            return
        for run in image_runs(self.image.bincount(minlength=self.image_count), round(len(self) / rows)):
            yield run.start, self.on_images(torch.arange(run.start, run.stop, device=self.image.device))

    @property
    def objects(self) -> GroundTruth:
        if self.truth is None:
            raise InputError("this step needs ground truth")
        return self.truth

    @property
    def object_group(self) -> Tensor:
        """(M,) the ``group`` of each object."""
        return self.objects.labels + self.classes * self.objects.image

    def detections(self) -> Detections:
        """The boxes with class indices as labels, on the images of ``truth``, for evaluation."""
        return Detections(
            boxes=self.boxes.detach(),
            scores=self.scores.detach(),
            labels=self.labels,
            image=self.image,
            images=self.objects.images,
            classes=self.objects.classes,
            geometry=self.geometry,
        )

    def outcomes(self, protocol: Protocol) -> Tensor:
        """(N, T) int8 from greedy matching: 1 true positive, 0 false positive, -1 ignored."""
        truth = self.objects
        found = self.boxes.detach(), self.scores.detach(), self.group
        objects = truth.boxes.to(self.boxes.dtype), self.object_group, truth.crowd
        return outcomes(*found, *objects, protocol, self.geometry)

    def nearest_objects(self) -> tuple[Tensor, Tensor]:
        """(N,) each box's largest IoU with an object of its class, crowds too, and its row (-1: none)."""
        objects = self.objects.boxes.to(self.boxes.dtype)
        return best_overlap(self.boxes, self.group, objects, self.object_group, self.geometry)


def rows_per_run(device: torch.device, sources: int) -> int:
    """How many boxes pass through the stages at a time. It bounds memory, and suits a CPU's cache."""
    return (1 << 18 if device.type == "cpu" else 1 << 23) // max(4, sources)


def image_runs(boxes: Tensor, count: int) -> list[range]:
    """Cut images with (I,) numbers of boxes into at most ``count`` runs, of about as many boxes each."""
    run = (boxes.cumsum(0) - 1).relu() * count // boxes.sum().clamp(min=1)
    ends = run.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    return [range(low, high) for low, high in pairwise([0, *ends])] or [range(0)]


def join_pools(whole: Pool, parts: Sequence[tuple[int, Pool]]) -> Pool:
    """Put what became of ``whole.chunks`` together again."""
    if len(parts) == 1:
        return parts[0][1]
    pools = [part.with_(image=part.image + first).__dict__ for first, part in parts]
    return whole.with_(
        **{n: None if pools[0][n] is None else torch.cat([p[n] for p in pools]) for n in _ROWS}
    )


def indexed_truth(truth: GroundTruth, classes: dict[int, str]) -> GroundTruth:
    """``truth`` as a pool holds it, with positions in ``classes``, a layout's, as labels."""
    own, index = truth.classes, {label: position for position, label in enumerate(classes)}
    if not own.numbered:  # the layout may have the sources' ids in place of made-up labels
        index = {label: index[to] for label, to in match_names(own.names, own, Classes(classes)).items()}
    labels = relabel(truth.labels, index)[0]
    indexed = replace(truth, labels=labels, classes=Classes(dict(enumerate(classes.values()))), extras={})
    return indexed.take(truth.image.argsort(stable=True))


def _rows_of(image: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    start = torch.searchsorted(image, wanted)
    return expand_ranges(start, torch.searchsorted(image, wanted, right=True) - start)
