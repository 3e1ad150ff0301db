"""What a box's image says of it: its size, its place, and the evidence for each class."""

import torch
from torch import Tensor, nn

from d2r.geometry import Geometry
from d2r.pipeline.calibrate import trust
from d2r.pipeline.pool import Pool
from d2r.rankers.net.model import widened

CLASS_EMBEDDING = 6
_HALF_TRUSTED = 50.0  # objects of a class at which its own terms count half


def class_evidence(pool: Pool) -> tuple[Tensor, Tensor]:
    """(S, I, C) each detector's best score for each image and class, and the (I, C) mean of those run."""
    images, detectors = pool.present.shape
    groups = images * pool.classes
    top = pool.scores.new_zeros(detectors * groups)
    top = top.scatter_reduce_(0, pool.source * groups + pool.group, pool.scores, "amax")
    top = top.view(detectors, images, pool.classes)
    return top, top.sum(0) / pool.present.sum(1, keepdim=True).clamp_min(1)


def placement(pool: Pool) -> Tensor:
    """(P, N) where each box lies, and the logarithms of its sides.

    Where is, on an image, its four margins as shares of the image and of itself; elsewhere, its coordinates.
    """
    log_sides = pool.geometry.sides(pool.boxes).T.contiguous().log()
    if not pool.geometry.on_image:
        return torch.cat([pool.boxes.T, log_sides]).type_as(pool.scores)
    low, high = pool.geometry.bounds(pool.boxes).T.contiguous().view(2, 2, -1)
    sides = high - low
    low = torch.maximum(low, -high)  # a box far out in the negative is not at the border
    if pool.sizes is None:
        margins, place = torch.stack([low, sides]), sides.new_zeros(4, sides.shape[1])
    else:
        limits = pool.sizes.flip(1).T.index_select(1, pool.image).type_as(sides)
        known = limits.sign()
        margins = torch.stack([low, torch.lerp(sides, limits - high, known)])
        place = (margins * (known / limits.clamp_min(1e-6))).view(4, -1)
    touching = (margins / sides).clamp(-0.125, 0.125).view(4, -1)
    return torch.cat([place, touching, log_sides]).type_as(pool.scores)


class Scene(nn.Module):
    """(``width``, N) inputs of the adapter, held within the ranges seen at fit time.

    Attributes:
        class_trust: (C,) from 0 to 1, how far a class's objects suffice to learn about it alone.
        own_class: embeds the box's class.
        shown_classes: embeds the classes that the image shows.
    """

    class_trust: Tensor
    least: Tensor
    most: Tensor

    def __init__(self, detectors: int, classes: int, geometry: Geometry) -> None:
        super().__init__()
        coordinates = len(geometry.coordinates)
        measured = (8 if geometry.on_image else coordinates) + coordinates // 2 + detectors
        self.detectors = detectors
        self.width = measured + 2 * CLASS_EMBEDDING
        self.own_class = nn.Parameter(0.1 * torch.randn(CLASS_EMBEDDING, classes))
        self.shown_classes = nn.Parameter(0.1 * torch.randn(CLASS_EMBEDDING, classes))
        self.register_buffer("class_trust", torch.zeros(classes))
        self.register_buffer("least", torch.zeros(measured, 1))
        self.register_buffer("most", torch.zeros(measured, 1))
        self.measuring = False

    def fit(self, pool: Pool) -> None:
        objects = pool.objects.labels.bincount(minlength=pool.classes)
        self.class_trust.copy_(trust(objects.double(), _HALF_TRUSTED))

    def forward(self, pool: Pool, top: Tensor, evidence: Tensor) -> Tensor:
        """``top`` and ``evidence`` are those of ``class_evidence``."""
        top_of_class = top[: self.detectors].flatten(1).index_select(1, pool.group)
        measured = torch.cat([placement(pool), top_of_class])
        if self.measuring:
            self.least, self.most = measured.aminmax(dim=1, keepdim=True)
            self.least[:4].clamp_(max=0)  # the place on an image of unknown size
        classes = len(self.class_trust)
        labels, columns = pool.labels_within(classes)
        own = widened(self.own_class * self.class_trust, columns)
        shown = (self.shown_classes * self.class_trust) @ evidence[:, :classes].T
        by_class = [own.index_select(1, labels), shown.index_select(1, pool.image)]
        return torch.cat([measured.clamp(self.least, self.most), *by_class])
