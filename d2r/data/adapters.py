"""From what detectors return, one result an image, to flat columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from d2r.errors import InputError


class Columns(NamedTuple):
    """(N, 4) boxes, (N,) scores and (N,) labels of several results in turn, and how many each had."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    counts: list[int]


def flatten(results: Sequence[Any], device: torch.device) -> Columns:
    """Join results with ``boxes``, ``scores`` and ``labels``. ``None`` has no boxes."""
    given = [result for result in results if result is not None]
    boxes, scores, labels = ([result[name] for result in given] for name in ("boxes", "scores", "labels"))
    counts = [column.shape[0] for column in scores]
    if counts != [column.shape[0] for column in boxes] or counts != [column.shape[0] for column in labels]:
        raise InputError("a result has different numbers of boxes, scores and labels")
    if len(given) < len(results):
        remaining = iter(counts)
        counts = [0 if result is None else next(remaining) for result in results]
    if not given:
        empty = torch.zeros(0, 4, device=device)
        return Columns(empty, empty[:, 0], empty[:, 0].long(), counts)
    return Columns(
        torch.cat(boxes).to(device), torch.cat(scores).to(device), torch.cat(labels).to(device), counts
    )
