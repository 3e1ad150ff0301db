"""Linear models that boil a box's CNN description down to a few columns.

Hundreds of raw columns overfit any ranker when a class has a few dozen objects. These models learn every
class from all boxes, whatever their label, and from the objects themselves.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from d2r.ops.graph import join, overlaps_between
from d2r.ops.groups import group_max
from d2r.ops.matching import best_overlap
from d2r.pipeline.pool import Pool

_PLACES = ("overlap", "shift x1", "shift y1", "shift x2", "shift y2")
COLUMNS = ("class", "other class", "background", "class in image", "class frequency", *_PLACES)

_NEAR, _ON = 0.3, 0.6  # between these overlaps a box turns from background into its object
_MOST_NEAR, _FEWEST_FAR = 40_000, 5_000
_CLASS_PENALTY, _PLACE_PENALTY = 1.0, 20.0
_BIAS = 3.0  # the constant input: large, so that the penalty barely holds the bias back
_LEAST_LOG = -15.0


class Examples(NamedTuple):
    """K boxes to learn from.

    Attributes:
        rows: (K,) which of the given boxes they are.
        shares: (K, C + 1) how far each is an object of each class, and background.
        places: (K, 5) its overlap with the nearest object, and the way to that one's sides, in box sides.
    """

    rows: Tensor
    shares: Tensor
    places: Tensor

    def where(self, mask: Tensor) -> "Examples":
        return Examples(*(column[mask] for column in self))


def examples(pool: Pool) -> Examples:
    """Of a pool's boxes and then its objects: those near an object, and as many others, drawn at random."""
    truth, classes, objects = pool.objects, pool.classes, pool.objects.boxes.float()
    boxes, image = torch.cat([pool.boxes.float(), objects]), torch.cat([pool.image, truth.image])
    overlap, nearest = best_overlap(boxes, image, objects, truth.image)
    order = torch.randperm(len(boxes), device="cpu").to(boxes.device)
    near, far = order[overlap[order] > _NEAR][:_MOST_NEAR], order[overlap[order] <= _NEAR]
    rows = torch.cat([near, far[: max(len(near), _FEWEST_FAR)]])
    boxes = boxes[rows]
    pairs = join(overlaps_between(boxes, image[rows], objects, truth.image, _NEAR))
    cell = pairs.first * classes + truth.labels[pairs.second]
    shares = group_max(((pairs.iou - _NEAR) / (_ON - _NEAR)).clamp(max=1), cell, len(rows) * classes)
    shares = shares.view(len(rows), classes)
    shares = shares / shares.sum(1, keepdim=True).clamp_min(1)
    shift = (pad(objects, (0, 0, 0, 1))[nearest[rows]] - boxes) / (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    shares = torch.cat([shares, (1 - shares.sum(1, keepdim=True)).relu()], 1)
    return Examples(rows, shares, torch.cat([overlap[rows, None], shift], 1))


def learn(inputs: Tensor, taught: Examples, detected: int) -> Tensor:
    """(D + 1, C + 6) weights for (N, D) inputs: a softmax over the classes, and a ridge fit of the places.

    The rows from ``detected`` on are the objects themselves, whose perfect places would teach nothing.
    """
    x = pad(inputs[taught.rows], (0, 1), value=_BIAS)
    identity = torch.eye(x.shape[1], device=x.device)
    placed = (taught.places[:, 0] > _NEAR) & (taught.rows < detected)
    scatter = x[placed].T @ x[placed] + _PLACE_PENALTY * identity
    places = torch.linalg.solve(scatter.double(), (x[placed].T @ taught.places[placed]).double()).float()

    # In coordinates where the curvature is nearly round, L-BFGS needs few steps.
    size, axes = torch.linalg.eigh(0.02 * x.T @ x + _CLASS_PENALTY * identity)
    axes = axes / size.sqrt()
    x, weight = x @ axes, x.new_zeros(x.shape[1], taught.shares.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=25, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(x @ weight, taught.shares, reduction="sum")
        loss = loss + _CLASS_PENALTY / 2 * (axes @ weight).square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return torch.cat([axes @ weight.detach(), places], 1)


def columns(inputs: Tensor, labels: Tensor, weight: Tensor, frequency: Tensor) -> Tensor:
    """One image's (N, D) inputs and (N,) classes -> (N, len(COLUMNS)). ``frequency`` is (C,)."""
    outputs = torch.addmm(_BIAS * weight[-1], inputs, weight[:-1])
    log_chance = outputs[:, : -len(_PLACES)].log_softmax(1).clamp_min(_LEAST_LOG)
    classes, labels = log_chance[:, :-1], labels[:, None]
    own, other = classes.gather(1, labels), classes.scatter(1, labels, _LEAST_LOG).amax(1, keepdim=True)
    parts = [
        own,
        other,
        log_chance[:, -1:],
        classes.amax(0)[labels],
        frequency[labels],
        outputs[:, -len(_PLACES) :],
    ]
    return torch.cat(parts, 1)
