"""Platt calibration (Detect2Rank, eq. 11): each detector's scores become probabilities."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from d2r.evaluation.protocol import Protocol
from d2r.pipeline.agreement import pseudo_labels
from d2r.pipeline.layout import Layout, Source
from d2r.pipeline.pool import Pool
from d2r.pipeline.stage import Stage


class Calibrate(Stage, part="calibrate"):
    """``sigmoid(slope * x + offset)`` for each detector and class; x is a margin, or a probability's logit.

    It is fitted to whether a box is a true positive among its own detector's boxes. A class starts from its
    detector's curve and leaves it only as far as its boxes show, so rare classes are safe. Without
    labels, probabilities stay as they are and margins are fitted to the other detectors' agreement.

    Attributes:
        pull: how strongly a class is drawn to its detector's curve.
        trusted_objects: the number of labelled objects at which probabilities move half way to their curves.
    """

    general = True

    pull: float = 8.0
    trusted_objects: float = 0.0

    def build(self, layout: Layout) -> Layout:
        self.protocol = Protocol.named(layout.protocol, iou=layout.protocol.thresholds[0])
        self.classes = len(layout.classes)
        self.logit: Tensor
        self.curves: Tensor
        self.register_buffer("logit", torch.tensor([s.gives_probabilities for s in layout.detectors]))
        curves = torch.tensor([_first_guess(source) for source in layout.detectors])
        self.register_buffer("curves", curves.repeat_interleave(max(self.classes, 1), 0))
        return layout

    def fit(self, pool: Pool, held_out: Pool) -> None:
        sources = len(self.logit)
        if pool.truth is not None:
            right = self._own_outcomes(pool)
        elif self.logit.all() or not len(pool):
            return
        else:
            right = pseudo_labels(pool).masked_fill(self.logit[pool.source], -1)
        x = self._input(pool).double()
        x, right, source, labels = (
            column[right >= 0] for column in (x, right.double(), pool.source, pool.labels)
        )
        # Margins come in any unit, so standardise them to make one prior suit all.
        count = source.bincount(minlength=sources).clamp_min(1)
        mean = x.new_zeros(sources).index_add_(0, source, x) / count * ~self.logit
        spread = (x.new_zeros(sources).index_add_(0, source, (x - mean[source]) ** 2) / count).sqrt()
        spread = spread.masked_fill(self.logit | (spread == 0), 1)
        x = (x - mean[source]) / spread[source]
        shared = fit_sigmoids(x, right, source, x.new_tensor([1.0, 0.0]).repeat(sources, 1), pull=0.2)
        start = shared.repeat_interleave(pool.classes, 0)
        slope, offset = fit_sigmoids(x, right, source * pool.classes + labels, start, self.pull).unbind(1)
        slope = slope / spread.repeat_interleave(pool.classes)
        curves = torch.stack([slope, offset - slope * mean.repeat_interleave(pool.classes)], 1)
        if pool.truth is not None and self.trusted_objects:
            trusted = trust((~pool.truth.crowd).sum().double(), self.trusted_objects)
            weight = torch.where(self.logit, trusted, 1).repeat_interleave(pool.classes)[:, None]
            curves = curves.new_tensor([1.0, 0.0]).lerp(curves, weight)
        self.curves.copy_(curves)

    def forward(self, pool: Pool) -> Pool:
        labels, classes = pool.labels_within(self.classes)
        curves = self._curves_for(pool.present.shape[1], classes)
        slope, offset = curves.index_select(0, pool.source * classes + labels).unbind(1)
        return pool.with_(scores=(slope * self._input(pool) + offset).sigmoid())

    def gives_probabilities(self, pool: Pool) -> Tensor:
        """(N,) for each box's detector. One that the fit did not have must give them."""
        added = pool.present.shape[1] - len(self.logit)
        return (pad(self.logit, (0, added), value=True) if added else self.logit).index_select(0, pool.source)

    def _curves_for(self, detectors: int, classes: int) -> Tensor:
        """A new class gets the mean of its detector's curves, and a new detector the identity."""
        if len(self.curves) == detectors * classes:
            return self.curves
        curves = self.curves.view(len(self.logit), -1, 2)
        curves = torch.cat([curves, curves.mean(1, keepdim=True)], 1)[:, :classes]
        if added := detectors - len(curves):
            curves = torch.cat([curves, pad(curves.new_ones(added, classes, 1), (0, 1))])
        return curves.reshape(-1, 2)

    def _input(self, pool: Pool) -> Tensor:
        return torch.where(
            self.gives_probabilities(pool), bounded_logit(pool.scores.clamp(0, 1)), pool.scores
        )

    def _own_outcomes(self, pool: Pool) -> Tensor:
        right = torch.zeros_like(pool.labels, dtype=torch.int8)
        for source in range(len(self.logit)):
            own = pool.source == source
            right[own] = pool.take(own).outcomes(self.protocol)[:, 0]
        return right


def _first_guess(source: Source) -> list[float]:
    """Before any fit: probabilities as they are, and margins spread from unlikely to likely."""
    if source.gives_probabilities:
        return [1.0, 0.0]
    middle, highest = source.score_deciles[len(source.score_deciles) // 2], source.score_deciles[-1]
    slope = 7 / max(highest - middle, 1e-6)
    return [slope, -3 - slope * middle]


def trust(objects: Tensor, half: float) -> Tensor:
    """From 0 to 1 as labelled objects grow, and a half at ``half``."""
    return objects**2 / (objects**2 + half**2)


def bounded_logit(probabilities: Tensor) -> Tensor:
    """Finite at 0 and 1, without tying their neighbours."""
    return ((probabilities + 1e-4) / (1.0001 - probabilities)).log()


def fit_sigmoids(x: Tensor, y: Tensor, cell: Tensor, prior: Tensor, pull: float) -> Tensor:
    """(K, 2) slopes and offsets of K logistic regressions of (N,) ``y`` on ``x``, by damped Newton steps.

    Each is drawn to its row of the (K, 2) ``prior``. Slopes stay positive, so no order is reversed.
    """

    def total(values: Tensor) -> Tensor:
        return x.new_zeros(len(prior)).index_add_(0, cell, values)

    def measure(curves: Tensor) -> tuple[Tensor, Tensor]:
        logit = curves[:, 0][cell] * x + curves[:, 1][cell]
        loss = total(binary_cross_entropy_with_logits(logit, y, reduction="none"))
        return logit, loss + pull / 2 * (curves - prior).square().sum(1)

    curves, damping = prior, x.new_ones(len(prior), 1)
    logit, loss = measure(curves)
    for _ in range(50):
        chance = logit.sigmoid()
        error, weight = chance - y, chance * (1 - chance)
        gradient = torch.stack([total(error * x), total(error)], 1) + pull * (curves - prior)
        mixed = total(weight * x)
        hessian = torch.stack([total(weight * x * x) + pull, mixed, mixed, total(weight) + pull], 1)
        tried = curves - damping * torch.linalg.solve(hessian.view(-1, 2, 2), gradient)
        tried[:, 0].clamp_(min=0.02)
        if (tried - curves).abs().max() < 1e-3:
            break
        tried_logit, tried_loss = measure(tried)
        better = tried_loss < loss
        curves, loss = torch.where(better[:, None], tried, curves), torch.minimum(loss, tried_loss)
        logit = torch.where(better[cell], tried_logit, logit)
        damping = torch.where(better[:, None], (2 * damping).clamp(max=1), damping / 4)
    return curves
