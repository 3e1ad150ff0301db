"""Precision and recall from ranked outcomes.

Precision only rises at a true positive, so a curve is held as those points alone. A *cell* is one curve:
``threshold * classes + class``.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from d2r.evaluation.outcomes import IGNORED, TRUE


class Curves(NamedTuple):
    """(K,) for each true positive, by cell and then best first: the counts down to it, itself included."""

    cell: Tensor
    true: Tensor
    counted: Tensor

    @property
    def precision(self) -> Tensor:
        return self.true / self.counted.clamp_min(1e-30)


class RankedList:
    """(N, T) outcomes of boxes whose (N,) labels are sorted, with better boxes first inside a class.

    The places of the true positives are found once, so that weighing the boxes anew (the bootstrap) is cheap.
    """

    def __init__(self, outcome: Tensor, labels: Tensor, classes: int) -> None:
        self.rows = (outcome.amax(1) > IGNORED).nonzero()[:, 0]
        outcome, labels = outcome.index_select(0, self.rows), labels.index_select(0, self.rows)
        level, row = outcome.t().contiguous().nonzero().unbind(1)
        value = outcome[row, level]
        hit, skipped = (value == TRUE).nonzero()[:, 0], value == IGNORED
        cell = level * classes + labels[row]
        self._hit, self._skipped, self.cell = row[hit], row[skipped], cell[hit]
        self._first_row = _run_starts(labels, classes)[labels[self._hit]]
        self._first_hit = _run_starts(self.cell, outcome.shape[1] * classes)[self.cell]
        self._first_skipped = _run_starts(cell[skipped], outcome.shape[1] * classes)[self.cell]
        self._skipped_before = hit - torch.arange(len(hit), device=hit.device)

    def curves(self, weights: Tensor | None = None) -> Curves:
        """The curves, with each box counted (N,) ``weights`` times."""
        weights = torch.ones_like(self.rows) if weights is None else weights.index_select(0, self.rows)
        seen, found = _totals(weights), _totals(weights.index_select(0, self._hit))
        skipped = _totals(weights.index_select(0, self._skipped))
        counted = seen[1:].index_select(0, self._hit) - seen.index_select(0, self._first_row)
        counted -= skipped.index_select(0, self._skipped_before) - skipped.index_select(
            0, self._first_skipped
        )
        return Curves(self.cell, found[1:] - found.index_select(0, self._first_hit), counted)


def interpolated_precision(curves: Curves, objects: Tensor, levels: int, points: int) -> Tensor:
    """(T, C, points) the best precision at or beyond each recall; NaN for a class without (C,) objects."""
    grid = curves.true.new_tensor(np.linspace(0, 1, points))
    recall = curves.true / objects.clamp_min(1).repeat(levels).index_select(0, curves.cell)
    slot = curves.cell * points + torch.searchsorted(grid, recall, right=True) - 1
    best = grid.new_zeros(levels * len(objects) * points).scatter_reduce_(0, slot, curves.precision, "amax")
    best = best.view(levels, len(objects), points).flip(2).cummax(2).values.flip(2)
    return best.masked_fill((objects == 0)[:, None], torch.nan)


def average_precision(curves: Curves, objects: Tensor, levels: int, points: int | None) -> Tensor:
    """(T, C) AP at ``points`` recalls, or under the whole curve; NaN for a class without (C,) objects."""
    if points is not None:
        return interpolated_precision(curves, objects, levels, points).mean(2)
    offset = 2 * curves.cell  # keeps the running maximum from crossing into the cell before
    envelope = (curves.precision - offset).flip(0).cummax(0).values.flip(0) + offset
    follows = curves.cell == curves.cell.roll(1)
    follows[:1] = False
    gained = curves.true - curves.true.roll(1) * follows
    total = envelope.new_zeros(levels * len(objects)).index_add_(0, curves.cell, envelope * gained)
    return total.view(levels, len(objects)) / objects


def _totals(values: Tensor) -> Tensor:
    """(N + 1,) float64 sums of the first 0 to N values."""
    return torch.nn.functional.pad(values.cumsum(0, dtype=torch.float64), (1, 0))


def _run_starts(values: Tensor, size: int) -> Tensor:
    return torch.searchsorted(values, torch.arange(size, device=values.device))
