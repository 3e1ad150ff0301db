"""The default method on padded tensors, for ``torch.export``, ``torch.compile``, CUDA graphs and ONNX."""

from copy import deepcopy
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from d2r.data.classes.catalogue import LEFT_OUT
from d2r.data.device import without_autocast
from d2r.errors import InputError
from d2r.geometry import CUBOID
from d2r.pipeline.layout import Layout, Source
from d2r.pipeline.pool import Pool
from d2r.pipeline.stage import forward_through
from d2r.rankers import net

if TYPE_CHECKING:
    from d2r.fusion.fuser import Fuser

_NEW, _NEW_AND_OWN = -2, -3  # in place of a class index; the second is a class that no other source has
_MOST_IDS = 1 << 20


class Padded(NamedTuple):
    """For each of B images, N rows, best first. Padding comes last, with a score of 0 and an index of -1.

    Attributes:
        boxes: (B, N, D).
        scores, labels: (B, N).
        index: (B, N) the input row that each box descends from.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    index: Tensor  # type: ignore[assignment]


class StaticFuser(nn.Module):
    """A copy of a fuser that takes and gives tensors whose shapes depend on no value.

    It cannot raise, so it takes a box that is empty or holds a NaN for padding.
    """

    indices: Tensor
    offsets: Tensor
    labels: Tensor
    candidates: Tensor

    def __init__(self, fuser: "Fuser") -> None:
        super().__init__()
        _require_static(fuser)
        layout = fuser.layout
        self.stages = deepcopy(fuser.stages)
        self.geometry, self.listed = layout.geometry, layout.listed
        self.all_candidates = all(source.candidate for source in layout.detectors)
        known = [class_indices(source, layout) for source in layout.detectors]
        ids = [label for own in known for label in own] or [0]
        if max(ids) - min(ids) > _MOST_IDS:
            raise InputError(
                f"class ids that span over {_MOST_IDS:,} cannot be exported; these reach {max(ids):,}"
            )
        self.below = min(ids) - 1  # the table's first and last columns stand for all ids beyond it
        indices = torch.empty(len(known), max(ids) + 2 - self.below, dtype=torch.int64)
        for row, source, own in zip(indices, layout.detectors, known, strict=True):
            row.fill_(LEFT_OUT if layout.listed else _NEW_AND_OWN if source.offset is None else _NEW)
            row[[label - self.below for label in own]] = row.new_tensor(list(own.values()))
        self.register_buffer("indices", indices)
        self.register_buffer("offsets", torch.tensor([source.offset or 0 for source in layout.detectors]))
        self.register_buffer("labels", torch.tensor([*fuser.classes, 0]))
        self.register_buffer("candidates", torch.tensor([source.candidate for source in layout.detectors]))
        self.requires_grad_(False).eval().to(next(fuser.buffers()).device, torch.float32)

    def forward(
        self,
        boxes: Tensor,
        scores: Tensor,
        labels: Tensor,
        source: Tensor,
        image_sizes: Tensor | None = None,
        present: Tensor | None = None,
    ) -> Padded:
        """Fuse B images of N rows each.

        Args:
            boxes: (B, N, D).
            scores: (B, N).
            labels: (B, N) each detector's own class ids.
            source: (B, N) positions in ``Fuser.sources``; -1 is padding.
            image_sizes: (B, 2) heights and widths; 0 is unknown.
            present: (B, S) bool, false for a detector that was not run.
        """
        images, _, width = boxes.shape
        present = (
            self.candidates.new_ones(images, len(self.candidates))
            if present is None
            else present.expand(images, -1)
        )
        boxes, scores, labels, source = (column.flatten(0, 1) for column in (boxes, scores, labels, source))
        pool, labels = self.pool(boxes, scores, labels, source, present, image_sizes)
        with without_autocast(boxes.device):
            pool = forward_through(self.stages, pool)
        assert pool.real is not None and pool.candidate is not None
        scores = torch.where(pool.real & pool.candidate, pool.scores, -1).view(images, -1)
        scores, order = scores.sort(descending=True, stable=True)
        boxes = pool.clipped().view(images, -1, width).gather(1, order.unsqueeze(2).expand(-1, -1, width))
        labels = labels.view(images, -1).gather(1, order)
        return Padded(boxes, scores.relu(), labels, torch.where(scores < 0, -1, order))

    def pool(
        self,
        boxes: Tensor,
        scores: Tensor,
        ids: Tensor,
        source: Tensor,
        present: Tensor,
        sizes: Tensor | None,
    ) -> tuple[Pool, Tensor]:
        """The B * N rows as a padded pool, and their output labels."""
        boxes, scores, row = boxes.float(), scores.float(), torch.arange(ids.shape[0], device=ids.device)
        images, real, source = present.shape[0], source >= 0, source.clamp(min=0)
        indices, labels, classes = self._classes(ids, source, images)
        finite = (boxes.sum(1) + scores).abs() < torch.inf
        real = real & finite & self.geometry.valid(boxes) & (indices != LEFT_OUT)
        boxes = torch.where(
            real.unsqueeze(1), boxes, torch.arange(boxes.shape[1], device=ids.device)
        )  # any valid box
        pool = Pool(
            self.geometry.canonical(boxes),
            scores,
            indices.clamp(min=0),
            row // (ids.shape[0] // images),
            source,
            row,
            classes,
            present,
            sizes,
            None if self.all_candidates else self.candidates.index_select(0, source),
            geometry=self.geometry,
            real=real,
        )
        return pool, labels

    def _classes(self, ids: Tensor, source: Tensor, images: int) -> tuple[Tensor, Tensor, int]:
        """(B * N,) class indices and output labels, and a bound on the indices."""
        (sources, columns), known = self.indices.shape, len(self.labels) - 1
        place = source * columns + (ids - self.below).clamp(0, columns - 1)
        indices = self.indices.view(-1).index_select(0, place)
        labels = self.labels.index_select(0, indices.clamp(min=0))
        if self.listed:
            return indices, labels, known
        shifted = ids + self.offsets.index_select(0, source)
        new = torch.where(indices == _NEW, shifted, -2 - (source + sources * ids))
        labels = torch.where(indices < LEFT_OUT, new, labels)
        alike = labels.view(images, -1, 1) == labels.view(images, 1, -1)
        first_alike = alike.float().argmax(2).view(-1)
        return torch.where(indices < LEFT_OUT, known + first_alike, indices), labels, known + alike.shape[1]


def class_indices(source: Source, layout: Layout) -> dict[int, int]:
    """The class index of each id of a source. One that had only names takes the output labels for ids."""
    labels = list(layout.classes | layout.others)
    if not source.labels and source.names:
        return {label: index for index, label in enumerate(labels)}
    if source.offset is None:
        return source.labels
    unmet = LEFT_OUT if layout.listed else _NEW_AND_OWN  # a made-up label is no id
    shifted = {
        label - source.offset: unmet if label in layout.made_up else at for at, label in enumerate(labels)
    }
    return shifted | source.labels


def _require_static(fuser: "Fuser") -> None:
    if fuser.layout.proposals:
        raise InputError(f"a fuser with proposals ({fuser.layout.proposals[0].name}) cannot be exported")
    if fuser.layout.geometry is CUBOID:
        raise InputError("a fuser of 3D boxes cannot be exported: the vote on headings is not in the graph")
    others = [stage for stage in fuser.stages if type(stage) not in net.PARTS]
    if not isinstance(last := (others or fuser.stages)[-1], net.NeighbourNet) or others:
        raise InputError(
            f"the stage {last.part!r} cannot be exported. Only the net method can, without pixels or"
            " features, and as d2r 0.2 or later fits it"
        )
