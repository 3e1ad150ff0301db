"""The neighbour search: which other boxes the network reads for each box.

It has two forms with one result. The sparse one follows the overlapping pairs. The dense one compares all
pairs of an image, in few operators whose shapes depend on no value.
"""

import torch
from torch import Tensor

from d2r.ops.graph import overlaps
from d2r.ops.nms import winners_and_losers
from d2r.pipeline.pool import Pool

MIN_IOU = 0.2
MAX_DETECTORS = 8
# So that a worse box never hides a better one at IoU over 0.5, which would let a duplicate pass. Under that,
# the better one may be the next object in a crowd.
_BETTER = 8.0
_OTHER_CLASS = 0.03
# On one image of n boxes, the dense form takes about n * n * (detectors + 5) ns. The sparse one takes a
# millisecond or, if most boxes overlap, several.
_DENSE_COST = 2_500_000
_ROW_BITS = (1 << 32) - 1


class Neighbours:
    """K slots for each of a pool's N boxes: the strongest overlap from each detector, then of another class.

    Strength is score times IoU cubed. A detector's slot prefers a box of the same class.

    Attributes:
        rows: (K, N); the box's own where the slot is empty.
        found: (K, N) 0 where the slot is empty, else 1.
        mask: the same, but past ``MAX_DETECTORS`` only the strongest detectors get a slot, and it is over 1
            as far as they stand for the others.
    """

    def __init__(self, pool: Pool) -> None:
        images, detectors = pool.present.shape
        dense = pool.real is not None or (images == 1 and len(pool) ** 2 * (detectors + 5) <= _DENSE_COST)
        strength, rows = (dense_search if dense else sparse_search)(pool)
        self.found = self.mask = strength.sign().type_as(pool.scores)
        if detectors > MAX_DETECTORS:
            best, slots = strength[:-1].topk(MAX_DETECTORS, 0, sorted=False)
            slots = torch.cat([slots, torch.full_like(slots[:1], detectors)])
            self.found, rows = self.found.gather(0, slots), rows.gather(0, slots)
            stands_for = strength[:-1].sum(0) / best.sum(0).clamp_min(1e-30)
            self.mask = self.found * stands_for.type_as(pool.scores)
        self.rows, self._flat_rows, self._geometry = rows, rows.view(-1), pool.geometry
        self._filled = None
        if not (dense or pool.geometry.fills_bounds):  # their IoU is too dear to spend on empty slots
            filled = self.found.view(-1).nonzero().view(-1)
            self._filled = filled, filled % len(pool), self._flat_rows.index_select(0, filled)

    def gather(self, values: Tensor) -> Tensor:
        """(..., N) -> (..., K, N)."""
        return values.index_select(-1, self._flat_rows).view(*values.shape[:-1], *self.rows.shape)

    def compare(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """(D, N) -> the neighbours' (D, K, N) offsets and (K, N) IoU, both 0 in an empty slot."""
        geometry, found = self._geometry, self.found
        if self._filled is None:
            own, theirs = coordinates.T, self.gather(coordinates).permute(1, 2, 0)
            offsets, area = geometry.encode(theirs, own).permute(2, 0, 1), geometry.area(own)
            iou = geometry.iou(theirs, own, self.gather(area) + area)
            return offsets.type_as(found), iou.type_as(found) * found
        slots, *rows = self._filled
        own, theirs = (coordinates.index_select(1, side).T for side in rows)
        pairs = torch.cat([geometry.encode(theirs, own).T, geometry.iou(theirs, own)[None]]).type_as(found)
        pairs = pairs.new_zeros(len(pairs), found.numel()).index_copy_(1, slots, pairs).view(-1, *found.shape)
        return pairs[:-1], pairs[-1]


def dense_search(pool: Pool) -> tuple[Tensor, Tensor]:
    """(S + 1, N) strengths and rows, for images that each have the same number of rows, n."""
    images, detectors = pool.present.shape
    row = torch.arange(pool.scores.shape[0], device=pool.scores.device).view(images, -1)
    # A CPU vectorises arithmetic on planes of floats, and neither comparisons nor strided coordinates.
    boxes = pool.boxes.detach().T.contiguous().view(pool.boxes.shape[1], images, 1, -1).movedim(0, -1)
    scores, labels, source, place = (
        column.detach().type_as(pool.scores).view(images, 1, -1)
        for column in (pool.scores, pool.labels, pool.source, row)
    )
    # (I, n, n): a box, and the other box.
    area, earlier = pool.geometry.area(boxes), (place.mT - place).sign_()
    iou = pool.geometry.iou(boxes.transpose(1, 2), boxes, area.mT + area).type_as(scores)
    iou = torch.threshold_(iou, MIN_IOU, 0).mul_(earlier.abs())  # no box is its own neighbour
    better = earlier.add_((scores - scores.mT).sign_(), alpha=2).clamp_(0, 1)
    same_class = (labels - labels.mT).eq_(0)
    strength = _strength(iou, scores, same_class, better)
    of_detector = (source == torch.arange(detectors, device=row.device).view(-1, 1, 1, 1)).type_as(scores)
    strongest = (strength * of_detector).max(3), strength.mul_(1 - same_class)[None].max(3)
    strength, other = map(torch.cat, zip(*strongest, strict=True))
    return strength.flatten(1), torch.where(strength > 0, other + row[:, :1], row).flatten(1)


def sparse_search(pool: Pool) -> tuple[Tensor, Tensor]:
    """The same for any pool."""
    scores, size, detectors = pool.scores.detach(), len(pool), pool.present.shape[1]
    keys, slots = pool.source.new_zeros(2, detectors, size), pool.source * size
    better = torch.arange(2, device=scores.device, dtype=scores.dtype).unsqueeze(1)
    for pairs in overlaps(pool.boxes, pool.image, MIN_IOU, pool.geometry):
        winner, loser = winners_and_losers(pairs, scores)
        same_class = pool.labels.index_select(0, winner).eq_(pool.labels.index_select(0, loser))
        other = torch.cat([loser, winner])  # each pair from both sides
        strength = _strength(
            pairs.iou, scores.index_select(0, other).view(2, -1), same_class.type_as(scores), better
        )
        slot = slots.index_select(0, other).view(2, -1).add_(same_class, alpha=detectors * size)
        slot = slot.view(-1).add_(torch.cat([winner, loser]))
        keys.view(-1).scatter_reduce_(0, slot, strength_keys(strength.view(-1), other), "amax")
    keys = torch.cat([keys.amax(0), keys[0].amax(0, keepdim=True)])
    return (keys >> 32).int().view(torch.float32), decode_rows(keys)


def _strength(iou: Tensor, score: Tensor, same_class: Tensor, better: Tensor) -> Tensor:
    """``same_class`` and ``better`` are 0 or 1."""
    close = iou.round().mul_(same_class)
    preference = same_class.clamp(min=_OTHER_CLASS).addcmul(close, better, value=_BETTER - 1)
    return preference.mul_(iou**3).mul_(score).float()


def strength_keys(strength: Tensor, row: Tensor) -> Tensor:
    """Integers whose maximum is the strongest offer and carries its row along; the earlier one of equals."""
    bits = strength.float().view(torch.int32).long()  # they order as the floats do
    return (_ROW_BITS - row).add_(bits, alpha=1 << 32)


def decode_rows(keys: Tensor) -> Tensor:
    """(K, N) the rows in ``strength_keys``; a box's own where the key is 0."""
    return torch.where(keys.bool(), ~keys & _ROW_BITS, torch.arange(keys.shape[1], device=keys.device))
