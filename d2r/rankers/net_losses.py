"""What the default method minimises. Each is a sum over a batch."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from d2r.ops.boxes import iou
from d2r.ops.groups import best_first, group_max, position_in_run
from d2r.pipeline.pool import Pool

_NEAR_IOU = 0.35
_WORTH_BY_RANK = (1.0, 0.5, 0.4, 0.3, 0.2, 0.1)


def placement_loss(refined: Pool, votes: Tensor, spread: bool) -> Tensor:
    """One minus IoU with the nearest object, weighted by the (N,) ``votes`` for each box.

    With ``spread``, an object's later boxes are rewarded only for beating its earlier ones, as in AP. They
    then cover the other likely extents of the object and do not collapse onto the first.
    """
    truth = refined.objects
    overlap, target = refined.nearest_objects()
    rows = (overlap > _NEAR_IOU).nonzero()[:, 0]
    rows = rows[~truth.crowd[target[rows]]]
    rows = rows[best_first(refined.scores[rows], target[rows])]
    target, votes = target[rows], votes[rows]
    reached = iou(refined.boxes[rows], truth.boxes[target].to(refined.boxes.dtype)).to(votes.dtype)
    each = ((1 - reached) * votes.square()).sum()
    if not spread:
        return 4 * each
    rank = position_in_run(target)
    early = rank < len(_WORTH_BY_RANK)
    table = votes.new_zeros(len(truth), len(_WORTH_BY_RANK)).index_put(
        (target[early], rank[early]), reached[early]
    )
    missed = (1 - table.cummax(1).values) @ votes.new_tensor(_WORTH_BY_RANK)
    return each / 2 + 4 * (missed * group_max(votes, target, len(truth)).sqrt()).sum()


def outcome_loss(logits: Tensor, outcomes: Tensor) -> Tensor:
    """Cross entropy of (T, N) logits against (T, N) outcomes, which are 1, 0, or -1 for ignored."""
    right, counted = (outcomes == 1).to(logits.dtype), (outcomes >= 0).to(logits.dtype)
    return 2 * binary_cross_entropy_with_logits(logits, right, counted, reduction="sum") / len(logits)
