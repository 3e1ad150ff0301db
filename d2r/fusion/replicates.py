"""One name given several times: the K models of a K-fold training, or the parts of one output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from d2r.data.images import Images, union
from d2r.data.tables import Detections
from d2r.errors import InputError
from d2r.ops.graph import join, overlaps_between
from d2r.ops.matching import greedy_match

_SAME_OBJECT = 0.5  # the IoU above which two replicates' boxes may be one
_ENOUGH_IMAGES = 20


def has_several(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], list | tuple | Detections)


def joined_shards(name: str, parts: Any) -> Detections:
    """One table from parts that share no image, such as out-of-fold predictions."""
    if isinstance(parts, Detections):
        return parts
    if not has_several(parts) or not all(isinstance(part, Detections) for part in parts):
        raise InputError(f"{name}: give Detections; Detections.from_list makes them from a list of results")
    from d2r.io.shards import join_shards

    bare = [replace(part, extras={}, source=None, index=None) for part in parts]  # as files have them
    whole = join_shards(bare, [f"{name}[{number}]" for number in range(len(parts))])
    shared = [field for field in parts[0].extras if all(field in part.extras for part in parts)]
    if unlike := [field for field in shared if len({part.extras[field].shape[1:] for part in parts}) > 1]:
        raise InputError(f"{name}: the columns {unlike} differ in shape between its parts")
    extras = {field: torch.cat([part.extras[field] for part in parts]) for field in shared}
    covers = union(_images_run_on(parts)) if any(part.covers is not None for part in parts) else None
    return replace(whole, extras=extras, covers=covers)


def replicate_sets(found: Mapping[str, Any]) -> list[dict[str, Any]]:
    """K calls: the k-th has each source's k-th replicate. A source that is given once is in all of them."""
    runs = {}
    for name, value in found.items():
        if not has_several(value):
            runs[name] = [value]
        else:
            runs[name] = [joined_shards(name, value)] if _are_shards(value) else value
    counts = {name: len(values) for name, values in runs.items() if len(values) > 1}
    if len(set(counts.values())) > 1:
        raise InputError(f"sources with replicates need the same number of them, not {counts}")
    sets = range(max(counts.values(), default=1))
    return [{name: values[k % len(values)] for name, values in runs.items()} for k in sets]


def _images_run_on(parts: Sequence[Detections]) -> list[Images]:
    return [part.images if part.covers is None else part.covers for part in parts]


def _are_shards(parts: Sequence[Any]) -> bool:
    if not all(isinstance(part, Detections) for part in parts):
        return False
    lists = _images_run_on(parts)
    if len(union(lists)) == sum(map(len, lists)):
        return True
    # On a few images, replicates may have boxes on different ones by chance.
    lists = [part.images.take(part.image.unique()) for part in parts if len(part)]
    return len(lists) > 1 and len(union(lists)) == sum(map(len, lists)) >= _ENOUGH_IMAGES


def merge(fused: Sequence[dict[str, Tensor]], refine: bool) -> dict[str, Tensor]:
    """Average K sets of fused columns, which include ``image``. The rows come in no order.

    A set's boxes are paired one to one with those so far, strong and close pairs first; K equal sets give
    that set. A score is the mean over the sets, with 0 for one that lacks the box; a box is the mean
    weighted by score. The other columns are those of the best member, and ``replicate`` says which it is.
    """
    labels = torch.cat([columns["labels"] for columns in fused]).unique()
    sets = [
        columns
        | {
            "replicate": torch.full_like(columns["image"], number),
            "group": columns["image"] * len(labels) + torch.searchsorted(labels, columns["labels"]),
        }
        for number, columns in enumerate(fused)
    ]
    best = sets[0]
    boxes, total = best["boxes"], best["scores"]
    for new in sets[1:]:
        old_rows, new_rows = _paired({"boxes": boxes, "scores": total, "group": best["group"]}, new)
        alone = torch.ones_like(new["image"], dtype=torch.bool).index_fill_(0, new_rows, False)
        added = new["scores"][new_rows]
        total = total.index_add(0, old_rows, added)
        step = (added / total[old_rows].clamp_min(1e-30))[:, None] * (
            new["boxes"][new_rows] - boxes[old_rows]
        )
        boxes = torch.cat([boxes.index_add(0, old_rows, step.to(boxes.dtype)), new["boxes"][alone]])
        total = torch.cat([total, new["scores"][alone]])
        leads = added > best["scores"][old_rows]
        best = {name: torch.cat([column, new[name][alone]]) for name, column in best.items()}
        for name, column in best.items():
            column[old_rows[leads]] = new[name][new_rows[leads]].to(column.dtype)
    del best["group"]
    return best | {"boxes": boxes if refine else best["boxes"], "scores": total / len(sets)}


def _paired(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    sizes = len(a["group"]), len(b["group"])
    if not all(sizes):
        return a["group"][:0], b["group"][:0]
    first, second, iou = join(overlaps_between(a["boxes"], a["group"], b["boxes"], b["group"], _SAME_OBJECT))
    # By IoU alone, a strong box could pair with a weak duplicate and an object's score would be split in two.
    merit = iou * a["scores"].detach()[first] * b["scores"].detach()[second]
    order = (first * sizes[1] + second).argsort()  # ties must not depend on the rest of the batch
    order = order[merit[order].argsort(descending=True, stable=True)]
    taken = order[greedy_match(first[order], second[order], *sizes)]
    return first[taken], second[taken]
