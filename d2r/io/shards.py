"""Several files that make up one detector's output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from d2r.data.classes import Classes, relabel
from d2r.data.images import Images, union
from d2r.data.tables import Detections
from d2r.errors import InputError


def concatenate(parts: Sequence[Detections]) -> Detections:
    """The rows of all parts, in order, with their images and classes lined up."""
    if not parts:
        none = torch.zeros(0, dtype=torch.int64, device="cpu")
        boxes = none.double().view(0, 4)
        return Detections(boxes=boxes, scores=none.double(), labels=none, image=none, images=Images([]))
    if len(parts) == 1:
        return parts[0]
    images = union([part.images for part in parts])
    parts = _same_classes([part.on(images) for part in parts])
    columns: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts])
        for name in ("boxes", "scores", "labels", "image")
    }
    return replace(parts[0], **columns)


def _same_classes(parts: list[Detections]) -> list[Detections]:
    filled = [part for part in parts if len(part) or part.classes.names] or parts
    named = {item for part in filled for item in part.classes.names.items()}
    if all(part.classes.numbered for part in filled) and len(dict(named)) == len(named):
        given = {old: new for part in parts for old, new in (part.classes.given or {}).items()}
        classes = Classes(dict(sorted(named)), groups=filled[0].classes.groups, given=given or None)
        return [replace(part, classes=classes) for part in parts]
    if any(set(part.labels.unique().tolist()) - set(part.classes.names) for part in filled):
        raise InputError("some parts of one source name their classes and others only number them")
    classes = Classes.from_names(name for _, name in named)
    labels = {name: label for label, name in classes.names.items()}
    maps = [{old: labels[name] for old, name in part.classes.names.items()} for part in parts]
    given = {
        old: None if new is None else mapping.get(new)
        for part, mapping in zip(parts, maps, strict=True)
        for old, new in (part.classes.given or {}).items()
    }
    classes = replace(classes, given=given or None)
    return [
        replace(part, labels=relabel(part.labels, mapping)[0], classes=classes)
        for part, mapping in zip(parts, maps, strict=True)
    ]


def join_shards(parts: Sequence[Detections], paths: Sequence[object]) -> Detections:
    """``concatenate``, for files that share no image, or (VOC results) no class."""
    whole = concatenate(parts)
    if len(parts) == 1 or _differ_in_classes(parts):
        return whole
    owner = whole.image.new_full((len(whole.images),), -1)
    for number, image in enumerate(whole.image.split([len(part) for part in parts])):
        if len(shared := image[owner[image] >= 0]):
            raise repeated_image(
                whole.images.ids[int(shared[0])], paths[int(owner[shared[0]])], paths[number]
            )
        owner[image] = number
    return whole


def repeated_image(name: object, first: object, second: object) -> InputError:
    return InputError(f"{first} and {second} both have boxes on image {name!r}; shards must not overlap")


def are_replicates(parts: Sequence[Detections]) -> bool:
    """Whether the files are runs over the same images: each has boxes on most of those of the fullest."""
    if len(parts) == 1 or _differ_in_classes(parts):
        return False
    seen = sorted((part.images.take(part.image.unique()) for part in parts), key=len)
    shared = [int((seen[-1].locate(images) >= 0).sum()) for images in seen[:-1]]
    return all(count > 0.5 * len(images) for count, images in zip(shared, seen, strict=False))


def _differ_in_classes(parts: Sequence[Detections]) -> bool:
    names = [name for part in parts for name in part.classes.names.values()]
    return not any(part.classes.numbered for part in parts) and len(set(names)) == len(names)
