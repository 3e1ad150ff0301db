"""The way in: a batch's rows are checked once, and become the pool that the first stage gets."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from d2r.data.classes.catalogue import LEFT_OUT, UNLISTED, Catalogue
from d2r.errors import InputError
from d2r.fusion import dropped
from d2r.fusion.batch import Batch
from d2r.fusion.numbering import ENOUGH_IMAGES, check_numbering
from d2r.fusion.replicates import merge_replicates
from d2r.geometry import ALIGNED, at_least_float32
from d2r.ops.groups import distinct
from d2r.ops.heading import vote_on_headings
from d2r.pipeline.layout import Source
from d2r.pipeline.pool import Pool

MAX_BOXES_AN_IMAGE = 1_000_000
BOXES_A_THREAD = 16_384  # with fewer it would mostly wait for the GIL
_PROBABILITIES = (-0.05, 1.5)  # rounding and sums of scores overshoot a little
_FEW_OUTSIDE, _FEW_INVERTED = 0.05, 0.25  # shares of stray boxes that a sound detector stays under


Mode = Callable[[], AbstractContextManager[object]]


class Chunk(NamedTuple):
    """The ``pool`` of the images from ``first`` on, the ``rows`` it came from, and the classes so far."""

    first: int
    rows: Pool
    pool: Pool
    catalogue: Catalogue


class Intake:
    """Turns the chunks of one batch into pools.

    Attributes:
        sources: the detectors and then that many ``proposals``, as ``batch.names`` has them.
        catalogue: the classes so far. It is replaced, not changed, when a chunk has a new one.
        warned: the sources whose inverted boxes the fuser has warned of, in any call.
    """

    def __init__(
        self,
        batch: Batch,
        sources: Sequence[Source],
        proposals: int,
        catalogue: Catalogue,
        dtype: torch.dtype,
        warned: set[str],
    ) -> None:
        self.warned = warned
        self.batch, self.sources, self.dtype, self.detectors = batch, sources, dtype, len(sources) - proposals
        self.of_input = [sources[own.source] for own in batch.inputs]
        self.catalogue = catalogue.meet(list(zip(self.of_input, batch.classes, strict=True)))

    def chunks(self, threads: int, mode: Mode) -> Iterator[Chunk]:
        """In order, since a chunk can add classes. ``mode`` is for autograd.

        A chunk is divided among the threads only after its checks, which need many images.
        """
        for first, rows in self.batch.chunks():
            with mode():
                pool = self.pool(rows, first)
                size = max(math.ceil(len(pool) / threads), BOXES_A_THREAD)
                turned = threads > 1 and not pool.geometry.fills_bounds  # their IoU takes twice the memory
                parts = list(pool.chunks(size // 2 if turned else size))
            for start, part in parts:
                yield Chunk(first + start, rows, part, self.catalogue)

    def pool(self, rows: Pool, first: int = 0) -> Pool:
        """The usable ones of ``batch.rows``, from image ``first`` on. ``origin`` points into those."""
        batch = self.batch
        boxes, scores = at_least_float32(rows.boxes), rows.scores.to(self.dtype)
        self._check_values(rows, boxes, scores, first)
        labels = self.class_indices(rows, first)
        usable = rows.geometry.valid(boxes) & (labels >= 0)
        kept = usable.nonzero().view(-1)
        image, source, classes = rows.image, rows.source, len(self.catalogue.names)
        if len(kept) < len(scores):
            self._count_dropped(rows, rows.with_(labels=labels).take(~usable))
            boxes, scores, labels, image, source = (
                column.index_select(0, kept) for column in (boxes, scores, labels, image, source)
            )
        boxes = rows.geometry.canonical(boxes)  # so that no result depends on how a detector writes an angle
        pool = Pool(boxes, scores, labels, image, source, kept, classes, rows.present, geometry=rows.geometry)
        if len(batch.inputs) > len(self.sources):
            pool = merge_replicates(pool, batch.inputs, [source.score_deciles[0] for source in self.sources])
        if self.detectors < len(self.sources):
            pool = self._with_proposals_apart(pool)
        if not all(candidate := [source.candidate for source in self.sources[: self.detectors]]):
            pool.candidate = torch.tensor(candidate, device=batch.device)[pool.source]
        if batch.sizes is not None:
            pool.sizes = batch.sizes[first : first + pool.image_count].to(scores)
            if pool.geometry is ALIGNED:
                self._count_outside(pool, pool.sizes)
        if batch.pixels is not None:
            pool.pixels = batch.pixels[first : first + pool.image_count]
        return pool

    def class_indices(self, rows: Pool, first: int = 0) -> Tensor:
        """(N,) or a negative code. Bare ids are checked on a batch's first chunk, and where one is new."""
        width, known = len(self.of_input), self.catalogue.known
        values, places = distinct(rows.source + width * rows.labels)
        keys = values.tolist()
        indices = [known[key % width].get(key // width) for key in keys]
        doubtful = first == 0 and rows.image_count >= ENOUGH_IMAGES
        if None in indices:
            self.catalogue = self.catalogue.copy()
            for at in (at for at, index in enumerate(indices) if index is None):
                label, position = divmod(keys[at], width)
                indices[at] = 0 if position in self._classless else self.catalogue.index_of(position, label)
                doubtful |= bool(self.of_input[position].labels)
        labels = torch.from_numpy(np.array(indices, dtype=np.int64)).to(places.device).index_select(0, places)
        if doubtful:
            check_numbering(rows, labels, self.catalogue, self.of_input)
        return labels

    def headed(self, fused: Pool, pool: Pool, rows: Pool) -> Tensor:
        """The ``fused`` 3D boxes with the headings that ``pool``'s boxes, as ``rows`` has them, vote for."""
        bounded = torch.tensor([own.gives_probabilities for own in self.sources], device=self.batch.device)
        strength = torch.where(bounded[pool.source], pool.scores, pool.scores.sigmoid())
        return vote_on_headings(fused.boxes, fused.group, rows.boxes[pool.origin], pool.group, strength)

    def _check_values(self, rows: Pool, boxes: Tensor, scores: Tensor, first: int) -> None:
        def where(row: int) -> str:
            name, image = self.of_input[int(rows.source[row])].name, first + int(rows.image[row])
            return f"{name}: image {self.batch.ids[image]!r}: row {int(rows.origin[row])}"

        if not len(rows):
            return
        if len(rows) > MAX_BOXES_AN_IMAGE and (counts := rows.image.bincount()).max() > MAX_BOXES_AN_IMAGE:
            raise InputError(
                f"image {self.batch.ids[first + int(counts.argmax())]!r} has {int(counts.max()):,} boxes;"
                f" the limit is {MAX_BOXES_AN_IMAGE:,}"
            )
        low, high = (bound.item() for bound in scores.detach().aminmax())
        if not math.isfinite(boxes.sum().item() + low + high):
            refuse_non_finite(boxes, scores, where)
        if low < _PROBABILITIES[0] or high > _PROBABILITIES[1]:
            bounded = [
                self.sources[own.source].gives_probabilities and own.source < self.detectors
                for own in self.batch.inputs
            ]
            outside = scores != scores.clamp(*_PROBABILITIES)
            outside &= torch.tensor(bounded, device=scores.device)[rows.source]
            for row in outside.nonzero()[:1, 0].tolist():
                fix = (
                    "this source gave probabilities at fit time: give it on the same scale, or refit"
                    if self.of_input[int(rows.source[row])].extent
                    else "only probabilities can be fused without a fit: d2r.fit(found) takes any scale"
                )
                raise InputError(f"{where(row)} has a score of {scores[row].item():.4g}, but {fix}")

    @cached_property
    def _classless(self) -> set[int]:
        """The inputs that are proposals without classes."""
        inputs = enumerate(self.batch.inputs)
        return {at for at, own in inputs if own.source >= self.detectors and not self.of_input[at].knows}

    def _with_proposals_apart(self, pool: Pool) -> Pool:
        detected, proposals = pool.source < self.detectors, pool.take(pool.source >= self.detectors)
        source = proposals.source - self.detectors
        classless = torch.tensor(
            [not own.knows for own in self.sources[self.detectors :]], device=source.device
        )
        labels = proposals.labels.masked_fill(classless[source], -1)
        proposals = replace(
            proposals, labels=labels, source=source, present=pool.present[:, self.detectors :]
        )
        return replace(pool.take(detected), present=pool.present[:, : self.detectors], proposals=proposals)

    def _count_dropped(self, rows: Pool, unusable: Pool) -> None:
        """The labels of the ``unusable`` rows are their ``class_indices``."""
        names, source, labels = [own.name for own in self.of_input], unusable.source, unusable.labels
        if rows.geometry is ALIGNED:
            self._warn_of_inverted(names, rows.source, source[(ALIGNED.sides(unusable.boxes) < 0).any(1)])
        if dropped.is_noted(dropped.EMPTY):
            dropped.note(dropped.EMPTY, names, source[labels >= 0])
            dropped.note(dropped.LEFT_OUT, names, source[labels == LEFT_OUT])
        if labels.min().item() == UNLISTED:
            dropped.note(dropped.UNLISTED, names, source[labels == UNLISTED])

    def _warn_of_inverted(self, names: list[str], source: Tensor, inverted: Tensor) -> None:
        """Once for each source: a real detector inverts a box now and then, which is many of a few."""
        boxes, counts = (own.bincount(minlength=len(names)).tolist() for own in (source, inverted))
        with dropped.summed() as tally:
            silenced = self.warned - set(tally.get(dropped.INVERTED, ()))  # a pending warning still counts
            for at, name in enumerate(names):
                if counts[at] > _FEW_INVERTED * boxes[at] and name not in silenced:
                    self.warned.add(name)
                    dropped.note(dropped.INVERTED, names, inverted[inverted == at])

    def _count_outside(self, pool: Pool, sizes: Tensor) -> None:
        height, width = sizes.masked_fill(sizes <= 0, torch.inf).index_select(0, pool.image).unbind(1)
        outside = (pool.boxes[:, 0] > width) | (pool.boxes[:, 1] > height)
        if int(outside.sum()) > _FEW_OUTSIDE * len(pool):
            dropped.note(dropped.OUTSIDE, [own.name for own in self.sources], pool.source[outside])


def refuse_non_finite(boxes: Tensor, scores: Tensor, where: Callable[[int], str]) -> None:
    for row in (~(boxes.isfinite().all(1) & scores.isfinite())).nonzero()[:1, 0].tolist():
        raise InputError(f"{where(row)} has NaN or infinity")
