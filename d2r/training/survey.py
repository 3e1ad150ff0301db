"""Working out a fuser's layout from the fit data."""

from collections.abc import Collection, Mapping

import torch

from d2r.data.align import align, label_map
from d2r.data.tables import Detections, GroundTruth
from d2r.errors import InputError
from d2r.evaluation.protocol import Protocol
from d2r.fusion.drift import extent, score_deciles
from d2r.pipeline.layout import Layout, Source

MAX_SOURCES = 256
MAX_CLASSES = 20_000


def survey(
    found: Mapping[str, Detections],
    truth: GroundTruth,
    protocol: Protocol,
    proposals: Collection[str] = (),
    context: Collection[str] = (),
) -> Layout:
    """Check the sources against the ground truth and describe them. Their order does not matter."""
    classes = dict(sorted(truth.classes.names.items()))
    for count, limit, what in ((len(found), MAX_SOURCES, "sources"), (len(classes), MAX_CLASSES, "classes")):
        if count > limit:
            raise InputError(f"there are {count:,} {what}; the limit is {limit:,}")
    if unknown := [name for name in (*proposals, *context) if name not in found]:
        raise InputError(f"{unknown[0]!r} is not among the sources {list(found)}")
    if not set(found) - {*proposals, *context}:
        raise InputError("there must be at least one detector that is neither context nor proposals")
    if truth.crowd.all():
        raise InputError("the ground truth has no objects on the fit images")
    sources = {
        name: _describe(name, found[name], truth, list(classes), name in proposals, name in context)
        for name in sorted(found)
    }
    detectors = tuple(source for name, source in sources.items() if name not in proposals)
    return Layout(detectors, tuple(sources[name] for name in sorted(proposals)), classes, protocol)


def _describe(
    name: str, table: Detections, truth: GroundTruth, labels: list[int], proposal: bool, context: bool
) -> Source:
    index = {label: position for position, label in enumerate(labels)}
    classless = proposal and bool((table.labels == -1).all())
    aligned = table.on(truth.images) if classless else align(table, truth, name)
    if not len(aligned):
        raise InputError(f"{name} has no boxes on the fit images in the ground truth's classes")
    if classless:
        own = {}
    elif table.classes.numbered:
        mapped = {label: -1 if to is None else index[to] for label, to in label_map(table, truth).items()}
        same_ids = all(to < 0 or labels[to] == label for label, to in mapped.items())
        own = index | mapped if same_ids else mapped  # a class too rare to show up keeps its id
    else:
        by_name = sorted(labels, key=lambda label: truth.classes.names[label])
        own = {number: index[label] for number, label in enumerate(by_name, 1)}
    knows = () if classless else tuple(index[label] for label in torch.unique(aligned.labels).tolist())
    return Source(name, own, knows, not (proposal or context), score_deciles(aligned), extent(aligned))
