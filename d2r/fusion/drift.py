"""Refusing whole files that are plainly unlike those that a fuser was fitted on."""

from collections.abc import Mapping

import torch

from d2r.data.tables import Detections
from d2r.errors import InputError
from d2r.pipeline.layout import Layout, Source

_ENOUGH_BOXES, _ENOUGH_IMAGES = 200, 20


def score_deciles(table: Detections) -> tuple[float, ...]:
    scores = table.scores.detach().float()
    sample = scores[:: len(scores) // 20_000 + 1]
    deciles = sample.quantile(torch.linspace(0.1, 0.9, 9, device=scores.device))
    return (float(scores.min()), *deciles.tolist(), float(scores.max()))


def extent(table: Detections) -> float:
    return float(table.boxes.detach()[:: len(table) // 20_000 + 1, 2:].amax(1).float().quantile(0.9))


def check_drift(layout: Layout, found: Mapping[str, Detections | None]) -> None:
    """Raise for a source on another scale, or cut at a higher score. Small inputs prove nothing and pass."""
    growth = {}
    for source in layout.detectors:
        table = found.get(source.name)
        if not isinstance(table, Detections) or len(table) < _ENOUGH_BOXES:
            continue
        counts = table.image.bincount()
        if (counts > 0).sum() < _ENOUGH_IMAGES:
            continue
        # With a cap, busy scenes push the low scores out, which is no fault of the file.
        _check_scores(
            source, score_deciles(table), capped=bool((counts == counts.max()).float().mean() > 0.5)
        )
        growth[source.name] = max(extent(table), 1e-9) / max(source.extent, 1e-9)
    for name, factor in growth.items():
        others = sorted(value for other, value in growth.items() if other != name)
        apart = bool(others) and all(not 1 / 1.8 < factor / other < 1.8 for other in others)
        if apart or not 1 / 20 < factor < 20:
            raise InputError(
                f"{name}: coordinates are {factor:.3g} times those at fit time"
                f"{', unlike the other sources' if apart else ''}: give pixels of the original images"
                " (normalised boxes need the image sizes), or refit"
            )


def _check_scores(source: Source, now: tuple[float, ...], capped: bool) -> None:
    then = source.score_deciles
    if source.gives_probabilities:
        other_scale = now[1] < 0 or now[-2] > 1.05
    else:
        widths = (now[-1] - now[0]) / max(then[-1] - then[0], 1e-9)
        other_scale = (now[0] >= 0 and now[-1] <= 1 and not 0 <= then[5] <= 1) or not 1 / 20 < widths < 20
    if other_scale:
        raise InputError(
            f"{source.name}: scores run from {now[0]:.3g} to {now[-1]:.3g}, but from {then[0]:.3g} to"
            f" {then[-1]:.3g} at fit time: export them on the same scale, or refit"
        )
    if now[0] > then[3] and now[0] - then[0] > 0.02 * (then[-1] - then[0]) and not capped:
        raise InputError(
            f"{source.name}: cut at a score of {now[0]:.3g}, but at {then[0]:.3g} at fit time: export it"
            " with the lower floor, or refit on output that is cut the same way"
        )
