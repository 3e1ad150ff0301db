"""From what detectors return, one result an image, to flat columns. No detector's package is imported.

A library is one file with ``accepts(result)`` and ``fields(result)``, and one entry in ``_LIBRARIES``.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from d2r.data.adapters import supervision, torchvision, ultralytics
from d2r.data.classes import Classes, merge_classes, renumber
from d2r.data.results import Result
from d2r.errors import InputError
from d2r.geometry import ALIGNED, SHAPES, Geometry, shape_named

_LIBRARIES = (ultralytics, supervision, torchvision)
_MAIN = ("boxes", "scores", "labels")
_RUN = 256  # torch.cat reads its inputs several times over, and this many stay in the cache
_ONLY_IDS = Classes(listed=False)


class Columns(NamedTuple):
    """(N, D) boxes, (N,) scores and (N,) labels of several results in turn, and how many each had.

    Attributes:
        classes: what each source's results say of their labels.
        fields: each result as a dict, if any has further fields.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    counts: list[int]
    classes: list[Classes]
    fields: Sequence[Mapping[str, Any] | None] | None


def flatten(
    results: Sequence[Any],
    device: torch.device,
    where: Callable[[int], str] = "result {}".format,
    sources: int = 1,
    geometry: Geometry = ALIGNED,
) -> Columns:
    """Join results of any kind that ``as_fields`` knows. ``None`` has no boxes.

    Args:
        where: names the result at a position, for messages.
        sources: how many sources take turns in ``results``.
    """
    given, width = [result for result in results if result is not None], len(geometry.coordinates)
    if (joined := _join(given, device, width)) is None:
        results = list(results)
        for position, result in enumerate(results):
            try:
                if result is not None:
                    results[position] = checked(as_fields(result, geometry), device, geometry=geometry)
            except InputError as error:
                raise InputError(f"{where(position)}: {error}") from None
        given = [result for result in results if result is not None]
        joined = _join(given, device, width)
        assert joined is not None
    boxes, scores, labels, counts = joined
    if len(given) < len(results):
        remaining = iter(counts)
        counts = [0 if result is None else next(remaining) for result in results]
    further = sum(map(len, given)) - len(_MAIN) * len(given)
    if further:
        said = [None if result is None else names_of(result) for result in results]
        further -= sum(isinstance(result.get("names"), Mapping | Classes) for result in given)
    else:
        said = [getattr(result, "classes", None) for result in results]
    labels, classes = shared_classes(labels.long(), counts, said, where, sources)
    return Columns(boxes, scores, labels, counts, classes, results if further else None)


def _join(
    results: list[Any], device: torch.device, width: int
) -> tuple[Tensor, Tensor, Tensor, list[int]] | None:
    """The quick way, for dicts of well-formed tensors; ``None`` for anything else."""
    if not results:
        empty = torch.zeros(0, width, device=device)
        return empty, empty[:, 0], empty[:, 0].long(), []
    if len(results) > 2 * _RUN:
        runs = [_join(results[low : low + _RUN], device, width) for low in range(0, len(results), _RUN)]
        if not all(runs):
            return None
        *tensors, counts = zip(*filter(None, runs), strict=True)
        boxes, scores, labels = map(torch.cat, tensors)
        return boxes, scores, labels, list(chain.from_iterable(counts))
    if not set(map(type, results)) <= {dict, Result}:
        return None
    try:
        parts = [[result[name] for result in results] for name in _MAIN]
        if set(map(type, parts[0])) != {Tensor}:  # a subclass may have another box format
            return None
        values, scored, labelled = (list(map(Tensor.numel, column)) for column in parts)
        boxes = torch.cat(parts[0])
        # One empty vector among its inputs makes torch.cat three times slower.
        scores, labels = (torch.cat(list(compress(column, scored)) or column) for column in parts[1:])
    except (KeyError, TypeError, ValueError, RuntimeError):
        return None
    if boxes.shape[1:] != (width,) or scores.ndim != 1 or labels.ndim != 1 or labels.is_floating_point():
        return None
    if scored != labelled or values != [width * count for count in scored]:
        return None
    return boxes.to(device), scores.to(device), labels.to(device), scored


def names_of(result: Mapping[str, Any]) -> Classes | Mapping[int, str] | None:
    """What a dict says of its labels. A list under ``names`` is a field with a value for each box."""
    if isinstance(names := result.get("names"), Mapping | Classes):
        return names
    classes = getattr(result, "classes", None)
    return Classes(**classes) if isinstance(classes, dict) else classes  # a `Result` that was pickled


def shared_classes(
    labels: Tensor, counts: list[int], said: list[Any], where: Callable[[int], str], sources: int = 1
) -> tuple[Tensor, list[Classes]]:
    """Each source's classes from the ``names_of`` its results, and the (N,) labels in their numbering."""
    shared = []
    for source in range(sources):
        own = said[source::sources]
        if not own or own.count(own[0]) == len(own):
            shared.append(_as_classes(own[0] if own else None, where, source))
            continue
        rows = [at for at in range(source, len(said), sources) if counts[at] or said[at]] or [source]
        try:
            classes, maps = merge_classes([_as_classes(said[at], where, at) for at in rows])
            if any(maps):
                parts = list(labels.split(counts))
                for at, mapping in zip(rows, maps, strict=True):
                    parts[at] = renumber(parts[at], mapping)
                labels = torch.cat(parts)
        except InputError as error:
            raise InputError(f"{where(source)} and on: {error}") from None
        shared.append(classes)
    return labels, shared


def _as_classes(names: Classes | Mapping[int, str] | None, where: Callable[[int], str], at: int) -> Classes:
    if names is None or isinstance(names, Classes):
        return names or _ONLY_IDS
    try:
        return Classes(dict(zip(map(int, names), map(str, names.values()), strict=True)), listed=False)
    except (TypeError, ValueError):
        raise InputError(f"{where(at)}: names must map class ids to names") from None


def shape_of(results: Iterable[Any], shape: str | None = None) -> Geometry:
    """The stated ``shape``, or else the one that the first result is certain of. Bare numbers are upright."""
    if shape is None:
        given = [result for result in results if result is not None]
        # An empty result of supervision's does not say that its boxes would be rotated.
        first: Any = next(chain((own for own in given if isinstance(own, Sized) and len(own)), given), {})
        if isinstance(first, Mapping) or any(library.accepts(first) for library in _LIBRARIES):
            shape = _stated_shape(as_fields(first))
    return ALIGNED if shape is None else shape_named(shape)


def _stated_shape(fields: Mapping[str, Any]) -> str | None:
    return shape if isinstance(shape := fields.get("shape"), str) and shape in SHAPES else None


def as_fields(result: Any, geometry: Geometry = ALIGNED) -> dict[str, Any]:
    """One image's result as a dict, with its values as they came, and ``names`` if it names its labels.

    It takes a library's own kind, a mapping, or an (N, D + 2) array of coordinates, score and label.
    """
    if library := next((library for library in _LIBRARIES if library.accepts(result)), None):
        fields = library.fields(result)
    elif isinstance(result, Mapping):
        fields = dict(result)
    elif isinstance(result, Tensor | np.ndarray):
        columns = (*geometry.coordinates, "score", "label")
        rows = result.reshape(0, len(columns)) if 0 in result.shape else result
        if rows.shape[1:] != (len(columns),):
            raise InputError(
                f"an array must be (N, {len(columns)}), {' '.join(columns)}, not {tuple(rows.shape)}"
                + _other_shape([size - 2 for size in rows.shape[1:]])
            )
        fields = {"boxes": rows[:, :-2], "scores": rows[:, -2], "labels": rows[:, -1]}
    else:
        raise InputError(
            f"a result must be a dict of boxes, scores and labels, an array, supervision Detections or"
            f" ultralytics Results with boxes, not {type(result).__name__}"
        )
    if isinstance(result, Mapping) and (names := names_of(result)):
        fields["names"] = names
    return {name: value for name, value in fields.items() if value is not None}


def checked(
    fields: dict[str, Any], device: torch.device, needs: Sequence[str] = _MAIN, geometry: Geometry = ALIGNED
) -> dict[str, Any]:
    """``fields`` with the ``needs``, of which ``boxes`` is the first, as well-formed tensors."""
    if (stated := _stated_shape(fields)) not in (None, geometry.name):
        raise InputError(f"has {stated} boxes, where {geometry.name} ones are needed")
    tensors: dict[str, Tensor] = {}
    width = len(geometry.coordinates)
    for name in needs:
        if name not in fields and (name == "boxes" or len(tensors["boxes"])):
            raise InputError(f"has no {name!r}; its fields are {list(fields)}")
        try:
            column = _tensor(fields.get(name, ())).to(device)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{name} must be an array of numbers") from None
        if name == "boxes":
            column = column.reshape(0, width) if column.shape[:1] == (0,) else column
            if column.shape[1:] != (width,):
                hint = _other_shape(list(column.shape[1:]))
                raise InputError(f"boxes must have shape (N, {width}), not {tuple(column.shape)}{hint}")
        elif column.shape != tensors["boxes"].shape[:1]:
            raise InputError(f"has {len(tensors['boxes'])} boxes, but {name} of shape {tuple(column.shape)}")
        if name == "labels" and column.is_floating_point() and column.frac().any():
            raise InputError("labels must be whole numbers")
        # An empty list would be float64, and would widen every other result.
        tensors[name] = column.long() if name == "labels" else column if len(column) else column.float()
    return fields | tensors


def _other_shape(width: list[int]) -> str:
    """What boxes with that many values may be, for a message."""
    fitting = (own for own in SHAPES.values() if [len(own.coordinates)] == width)
    return "".join(f"; {' '.join(own.coordinates)} needs shape={own.name!r}" for own in fitting)


def other_fields(fields: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """A result's further fields that have a value for each box: tensors, or lists where not numbers."""
    count, others = len(fields["boxes"]), {}
    for name, value in fields.items():
        is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 0
        if name not in _MAIN and (is_array or isinstance(value, list | tuple)) and len(value) == count:
            numeric = isinstance(value, Tensor) or (
                isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            )
            others[name] = _tensor(value).to(device) if numeric else list(value)
    return others


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.as_subclass(Tensor)
    # torch cannot share an array that is read-only or reversed.
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))
