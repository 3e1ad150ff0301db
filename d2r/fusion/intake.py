"""The boundary: named inputs are checked once and become one pool."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from d2r.data.adapters import flatten
from d2r.data.align import relabel
from d2r.data.classes import Classes, match_classes
from d2r.data.images import Images
from d2r.data.tables import Detections
from d2r.errors import InputError
from d2r.ops.boxes import at_least_float32, has_area
from d2r.pipeline.layout import Layout, Source
from d2r.pipeline.pool import Pool

log = logging.getLogger("d2r")

MAX_BOXES_AN_IMAGE = 1_000_000
_LEFT_OUT, _UNKNOWN = -2, -3


class Joined(NamedTuple):
    """The inputs' rows, one source after another. ``Pool.origin`` points into these.

    Attributes:
        labels: class indices, or a negative code.
        image: -1 for a box on an image that is not wanted.
        index: the row as it was given: in its image's result, or in its ``Detections``.
        present: (I, S) bool.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    image: Tensor
    source: Tensor
    index: Tensor
    present: Tensor


def check_names(given: Collection[str], expected: Sequence[str]) -> None:
    missing = [name for name in expected if name not in given]
    if missing or len(given) != len(expected):
        unknown = [name for name in given if name not in expected]
        faults = [f"{kind} {names}" for kind, names in (("missing", missing), ("unknown", unknown)) if names]
        raise InputError(f"the fuser expects the sources {list(expected)}: {'; '.join(faults)}")


class Intake(nn.Module):
    """Turns the inputs of some sources, with their own labels, into a pool."""

    keys: Tensor
    indices: Tensor
    candidate: Tensor

    def __init__(self, sources: Sequence[Source], layout: Layout, proposals: bool = False) -> None:
        super().__init__()
        self.sources, self.classes, self.proposals = sources, layout.classes, proposals
        self.has_context = not proposals and not all(source.candidate for source in sources)
        table = sorted(
            (label * len(sources) + position, _LEFT_OUT if index < 0 else index)
            for position, source in enumerate(sources)
            for label, index in source.labels.items()
        )
        keys, indices = zip(*table, (torch.iinfo(torch.int64).max, _UNKNOWN), strict=True)
        self.register_buffer("keys", torch.tensor(keys), persistent=False)
        self.register_buffer("indices", torch.tensor(indices), persistent=False)
        self.register_buffer("candidate", torch.tensor([s.candidate for s in sources]), persistent=False)

    def from_results(self, found: Mapping[str, Sequence[Any] | None], size: int) -> Joined:
        """Join lists with one result for each of ``size`` images."""
        device = self.keys.device
        results = [result for s in self.sources for result in found[s.name] or [None] * size]
        boxes, scores, labels, counts = flatten(results, device)
        count = torch.tensor(counts, dtype=torch.int64, device=device)
        result = torch.repeat_interleave(count, output_size=len(scores))
        index = torch.arange(len(scores), device=device) - (count.cumsum(0) - count).index_select(0, result)
        source = result.div(max(size, 1), rounding_mode="trunc")
        present = torch.tensor([result is not None for result in results], dtype=torch.bool, device=device)
        image = torch.sub(result, source, alpha=size)
        labels = self._class_indices(labels, source)
        return Joined(boxes, scores, labels, image, source, index, present.view(len(self.sources), size).T)

    def from_tables(self, found: Mapping[str, Detections | None], images: Images) -> Joined:
        """Join ``Detections``, whose class names, if they have any, count before their labels."""
        device = self.keys.device
        present = torch.zeros(len(images), len(self.sources), dtype=torch.bool, device=device)
        empty = self.keys[:0]
        parts = [(empty.float().view(0, 4), empty.float(), empty, empty, empty, empty)]
        for position, spec in enumerate(self.sources):
            if (table := found[spec.name]) is None:
                continue
            table = replace(table, extras={}).to(device)
            present[:, position] = (
                True if table.covers is None else table.covers.locate(images).to(device) >= 0
            )
            source = torch.full_like(table.image, position)
            labels = (
                self._by_name(table) if table.classes.names else self._class_indices(table.labels, source)
            )
            image = images.locate(table.images).to(device)[table.image]
            parts.append(
                (table.boxes, table.scores, labels, image, source, torch.arange(len(table), device=device))
            )
        boxes, scores, labels, image, source, index = map(torch.cat, zip(*parts, strict=True))
        if len(images):  # a box on an image shows that the detector was run on it
            present[image[image >= 0], source[image >= 0]] = True
        return Joined(boxes, scores, labels, image, source, index, present)

    def forward(self, joined: Joined, dtype: torch.dtype = torch.float32) -> Pool:
        """The usable rows, by image and then in the order given, with scores in ``dtype``."""
        boxes, scores, labels, image, source, _, present = joined
        boxes, scores = at_least_float32(boxes), scores.to(dtype)
        if not (boxes.detach().sum() + scores.detach().sum()).isfinite():
            self._refuse_non_finite(joined)
        if self.proposals:
            classless = torch.tensor([not spec.knows for spec in self.sources], device=labels.device)
            labels = labels.masked_fill(classless[source], -1)
        rows = (has_area(boxes) & (labels >= -1) & (image >= 0)).nonzero()[:, 0]
        if len(rows) < len(scores):
            self._count_dropped(joined._replace(labels=labels))
        if len(present) > 1:
            rows = rows.index_select(0, image.index_select(0, rows).argsort(stable=True))
        if (
            len(rows) > MAX_BOXES_AN_IMAGE
            and (most := int(image[rows].bincount().max())) > MAX_BOXES_AN_IMAGE
        ):
            raise InputError(f"an image has {most:,} boxes; the limit is {MAX_BOXES_AN_IMAGE:,}")
        boxes, scores, labels, image, source = (
            column.index_select(0, rows) for column in (boxes, scores, labels, image, source)
        )
        candidate = self.candidate[source] if self.has_context else None
        return Pool(
            boxes, scores, labels, image, source, rows, len(self.classes), present, candidate=candidate
        )

    def _class_indices(self, labels: Tensor, source: Tensor) -> Tensor:
        key = torch.add(source, labels.long(), alpha=len(self.sources))
        slot = torch.searchsorted(self.keys, key)
        return self.indices.index_select(0, slot).masked_fill_(
            self.keys.index_select(0, slot) != key, _UNKNOWN
        )

    def _by_name(self, table: Detections) -> Tensor:
        classes = Classes(dict(enumerate(self.classes.values())))
        indices, known = relabel(table.labels, match_classes(table.classes.names, table.classes, classes))
        return indices.masked_fill(~known, _LEFT_OUT)

    def _refuse_non_finite(self, joined: Joined) -> None:
        for row in (~(joined.boxes.isfinite().all(1) & joined.scores.isfinite())).nonzero()[:1, 0].tolist():
            name, image = self.sources[joined.source[row]].name, int(joined.image[row])
            raise InputError(
                f"{name}: row {int(joined.index[row])} (image at position {image}) has NaN or infinity"
            )

    def _count_dropped(self, joined: Joined) -> None:
        wanted = joined.image >= 0
        # Real detectors give a few empty boxes, so those are a note; an unknown label is a warning.
        for level, dropped, what in (
            (logging.INFO, ~has_area(joined.boxes), "empty or inverted boxes"),
            (logging.WARNING, joined.labels == _UNKNOWN, "boxes with labels that were unknown at fit time"),
        ):
            if log.isEnabledFor(level) and (counts := joined.source[dropped & wanted].bincount().tolist()):
                listed = ", ".join(f"{s.name} {n:,}" for s, n in zip(self.sources, counts, strict=False) if n)
                log.log(level, "dropped %s: %s", what, listed)
