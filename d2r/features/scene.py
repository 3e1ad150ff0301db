"""What a box's image says of it: its place, its size for its class, and the evidence for classes."""

import torch
from torch import Tensor, nn

from d2r.pipeline.pool import Pool

_EMBEDDING = 12


class Scene(nn.Module):
    """(``width``, N) columns, held within the ranges seen at fit time.

    Attributes:
        familiar: (C,) from 0 to 1, how far the objects of a class suffice to learn anything about it alone.
        embedding: describes the box's class, and in its second half the classes that the image shows.
        usual_sides: (2, C) the mean logarithm of a class's widths and heights.
    """

    familiar: Tensor
    usual_sides: Tensor
    seen: Tensor

    def __init__(self, detectors: int, classes: int) -> None:
        super().__init__()
        measured = 13 + detectors
        self.width = measured + _EMBEDDING
        self.embedding = nn.Parameter(0.1 * torch.randn(_EMBEDDING, classes))
        self.register_buffer("familiar", torch.zeros(classes))
        self.register_buffer("usual_sides", torch.zeros(2, classes))
        self.register_buffer("seen", torch.zeros(2, measured, 1))
        self.measuring = False

    def fit(self, pool: Pool, half_familiar: float) -> None:
        """``half_familiar`` is the number of objects at which a class is half familiar."""
        truth = pool.objects
        objects = truth.labels.bincount(minlength=pool.classes)
        self.familiar.copy_(trust(objects.double(), half_familiar))
        sides = (truth.boxes[:, 2:] - truth.boxes[:, :2]).T.clamp_min(1e-6).log().to(self.familiar.dtype)
        by_class = torch.zeros_like(self.usual_sides).index_add_(1, truth.labels, sides)
        by_class = by_class / objects.clamp_min(1)
        self.usual_sides.copy_(torch.lerp(sides.mean(1, keepdim=True).nan_to_num(), by_class, self.familiar))

    def forward(self, pool: Pool, corners: Tensor, sides: Tensor) -> list[Tensor]:
        """The columns in blocks, for (2, 2, N) corners and (2, N) sides."""
        scores, group, (images, detectors) = pool.scores, pool.group, pool.present.shape
        groups = images * pool.classes
        best = scores.new_zeros(detectors * groups)
        best = best.scatter_reduce_(0, torch.add(group, pool.source, alpha=groups), scores, "amax")
        best = best.view(detectors, images, -1)
        evidence = best.sum(0) / pool.present.sum(1, keepdim=True, dtype=scores.dtype).clamp_min(1)
        others = evidence.sum(1, keepdim=True) - evidence
        classes = torch.cat([others.log1p(), best.view(-1, pool.classes)])
        classes = classes.view(-1, groups).index_select(1, group)

        low, high = corners.unbind()
        low = torch.maximum(low, -high)  # a box far out in the negative is not at the border
        if pool.sizes is None:
            margins = torch.stack([low, sides])
            place = sides.new_zeros(4, len(pool))
        else:
            limits = pool.sizes.flip(1).T.index_select(1, pool.image).type_as(sides)
            known = limits.sign()
            margins = torch.stack([low, torch.lerp(sides, limits - high, known)])
            place = (margins * (known / limits.clamp_min(1e-6))).view(4, -1)
        touching, size = (margins / sides).clamp(-0.125, 0.125), sides.log()
        unusual = size - self.usual_sides.index_select(1, pool.labels)
        measured = torch.cat([size, unusual, touching.view(4, -1), place, classes]).type_as(scores)
        if self.measuring:
            self.seen = torch.stack(measured.aminmax(dim=1, keepdim=True))
            self.seen[0, 8:12].clamp_(max=0)  # the place on an image of unknown size
        own, shown = (self.embedding * self.familiar).chunk(2)
        own, shown = own.index_select(1, pool.labels), shown.mm(evidence.T).index_select(1, pool.image)
        return [measured.clamp(*self.seen.unbind()), own, shown]


def trust(objects: Tensor, half: float) -> Tensor:
    """From 0 to 1 as labelled objects grow, and a half at ``half``."""
    return objects**2 / (objects**2 + half**2)
