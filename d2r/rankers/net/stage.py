"""The default method as a stage: it runs the network on a pool, and adapts it with or without labels."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from d2r.errors import InputError
from d2r.pipeline.calibrate import bounded_logit, trust
from d2r.pipeline.layout import Layout
from d2r.pipeline.pool import Pool
from d2r.pipeline.stage import Plan, Stage
from d2r.rankers.net.grid import Grid
from d2r.rankers.net.losses import outcome_loss, placement_loss
from d2r.rankers.net.model import IOU_KNOTS, Adapter, Boxes, Fused, Network, widened
from d2r.rankers.net.neighbours import Neighbours
from d2r.rankers.net.recalibration import Recalibration
from d2r.rankers.net.scene import Scene, class_evidence
from d2r.rankers.net.statistics import (
    SCORE_RANGE,
    STATISTICS,
    detector_statistics,
    known_classes,
    score_range,
)

WEIGHTS = Path(__file__).with_name("general.safetensors")
_COPY_IOU = 0.95  # a box that lands this close to a better one adds nothing
_SAMPLE = 50_000  # boxes, for the statistics
_LOWEST_SHARE = (
    0.25  # of the ranking goes to the lowest IoU alone: it costs no mAP, and helps F1 and calibration
)
_DECAY = (0.8, 2.0)  # of the adapter's layers in an epoch: the least, and the most
_DECAY_OBJECTS = 2400  # between those it is this over the number of objects, as a prior would weigh
_FINE_TUNING = 0.15  # the general layers' share of the learning rate


class NeighbourNet(Stage, part="neighbour-net"):
    """Refines and re-scores each box from its neighbours. Its input scores must be probabilities.

    Unfitted, it is the general fuser. A fit measures each detector's statistics. With labels it also trains
    an adapter and fine-tunes the general weights, the more slowly the fewer objects there are.

    Attributes:
        width: of the adapter's hidden layer.
        trusted_objects: the number of objects at which the layers learn at half their rate.
        detector_dropout: the share of training images from which a detector is withheld.
    """

    ranks = True
    general = True

    width: int = 32
    epochs: int = 6
    learning_rate: float = 0.02
    trusted_objects: float = 400.0
    detector_dropout: float = 0.1

    def build(self, layout: Layout) -> Layout:
        if min(self.width, self.epochs) < 1:
            raise InputError(f"width and epochs must be at least 1, not {self.width} and {self.epochs}")
        self.asked = sorted({round(value, 6) for value in layout.protocol.thresholds})
        self.thresholds = layout.protocol.with_coco_thresholds()
        self.lowest = self.thresholds.index(self.asked[0])
        self.protocol = replace(layout.protocol, thresholds=self.thresholds)
        detectors, classes = len(layout.detectors), len(layout.classes)
        self.network = Network()
        with torch.no_grad():
            for name, weight in self.network.named_parameters():
                weight.copy_(_general_weights(WEIGHTS)[name])
        self.scene = Scene(detectors, classes, layout.geometry)
        widths = len(layout.geometry.coordinates), self.scene.width, len(layout.columns), self.width
        self.adapter = Adapter(detectors, classes, *widths)
        self.recalibration, self.grid = Recalibration(), Grid(layout.geometry)
        self.labelled, self._seen = False, layout.knows()
        self.statistics: Tensor
        self.score_range: Tensor
        self.lacks: Tensor
        self.blend: Tensor
        self.interpolation: Tensor
        self.register_buffer("statistics", torch.zeros(len(STATISTICS), detectors))
        self.register_buffer("score_range", torch.zeros(len(SCORE_RANGE)))
        self.register_buffer("lacks", torch.zeros(detectors, classes, dtype=torch.bool))
        blend = [(1 - _LOWEST_SHARE) * (value in self.asked) / len(self.asked) for value in self.thresholds]
        blend[self.lowest] += _LOWEST_SHARE
        self.register_buffer("blend", torch.tensor(blend), persistent=False)
        self.register_buffer("outward", torch.tensor(layout.geometry.outward)[:, None], persistent=False)
        self.register_buffer("interpolation", _interpolation(self.thresholds), persistent=False)
        return replace(layout, columns=())

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.labelled, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.labelled = bool(state)

    def fit(self, pool: Pool, held_out: Pool) -> None:
        sample = pool.on_images(torch.arange(0, pool.image_count, len(pool) // _SAMPLE + 1, device="cpu"))
        self.lacks.copy_(~known_classes(pool, self.lacks.new_tensor(self._seen).T))
        self.statistics.copy_(detector_statistics(sample, ~self.lacks).T)
        self.score_range.copy_(score_range(sample))
        self.labelled = pool.truth is not None
        if self.labelled:
            self.objects_an_image = max(int((~pool.objects.crowd).sum()), 1) / pool.image_count
            self.scene.fit(pool)
            self.grid.fit(pool.objects.boxes[~pool.objects.crowd])
            if len(sample):
                parts = self.scene, self.adapter.box, self.adapter.score
                for part in parts:
                    part.measuring = True
                self._run(sample)
                for part in parts:
                    part.measuring = False

    def plan(self, pool: Pool) -> Plan:
        images = min(max(pool.image_count // 24, 2), 32)
        rate, steps = self.learning_rate, math.ceil(pool.image_count / images)
        objects = (~pool.objects.crowd).sum().double()
        trusted = float(trust(objects, self.trusted_objects))
        decay = float((_DECAY_OBJECTS / objects).clamp(*_DECAY))

        def optimizer(parameters: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
            tables = [*self.network.parameters(recurse=False), *self.adapter.parameters(recurse=False)]
            general = [p for layer in self.network.children() for p in layer.parameters()]
            layers = [p for p in parameters.values() if not any(p is q for q in (*general, *tables))]
            groups = [
                {"params": general, "lr": _FINE_TUNING * trusted * rate, "weight_decay": 0},
                {"params": tables, "lr": (0.25 + trusted) * rate, "weight_decay": 0},
                {"params": layers, "lr": trusted * rate, "weight_decay": decay / (steps * rate)},
            ]
            return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

        return Plan(self.epochs, images, optimizer, anneal=True)

    def forward(self, pool: Pool) -> Pool:
        if pool.real is not None:
            pool = pool.with_(scores=torch.where(pool.real, pool.scores, 0))  # so it is no one's neighbour
        elif not len(pool):
            return pool
        fused = self._run(pool)
        probabilities = (self.interpolation @ fused.logits).sigmoid()
        scores = self._scores(pool, probabilities)
        scores = self.recalibration(scores) if self.labelled else scores
        boxes, kept = self.grid(fused.boxes), _kept(pool, fused)
        return pool.with_(
            boxes=boxes, scores=scores, probabilities=probabilities.T, candidate=kept, features=None
        )

    def step(self, pool: Pool) -> tuple[Pool, Tensor | None]:
        pool, loss = self.loss(pool)
        # A crowded batch counts for more than a sparse one, but not in proportion: its objects are alike.
        expected, objects = self.objects_an_image * pool.image_count, 1 + (~pool.objects.crowd).sum()
        return pool, None if loss is None else loss / (expected * objects).sqrt()

    def loss(self, pool: Pool, ranking_share: float = 0.0) -> tuple[Pool, Tensor | None]:
        """The fused boxes and their summed loss. ``outcome_loss`` explains ``ranking_share``."""
        pool = self._with_dropout(pool)
        if not len(pool):
            return pool, None
        fused = self._run(pool)
        pool = pool.with_(boxes=pool.with_(boxes=fused.boxes).clipped(), features=None)
        votes = fused.votes.detach() if pool.candidate is None else fused.votes.detach()[pool.candidate]
        loss = placement_loss(pool.candidates(), votes, votes.new_tensor(self.asked))
        kept = _kept(pool, fused).nonzero()[:, 0]
        pool, logits = pool.take(kept), self.interpolation @ fused.logits.index_select(1, kept)
        pool = pool.with_(scores=self._scores(pool, logits.detach().sigmoid()))
        outcomes = pool.outcomes(self.protocol).T
        loss = loss + outcome_loss(logits, outcomes, ranking_share)
        return pool, loss + outcome_loss(bounded_logit(pool.scores)[None], outcomes[self.lowest, None])

    def _scores(self, pool: Pool, probabilities: Tensor) -> Tensor:
        """(T, N) -> (N,)."""
        if len(self.asked) == 1:
            return probabilities[self.lowest]
        offsets: Tensor | float = 0.0
        if self.labelled:
            labels, classes = pool.labels_within(len(self.scene.class_trust))
            offsets = widened(2 * self.adapter.class_offsets * self.scene.class_trust, classes)
            offsets = offsets.index_select(0, labels)
        ranking, own = self.blend @ probabilities, probabilities[self.lowest]
        return self.network.probability(ranking, own, self.score_range, offsets)

    def _run(self, pool: Pool) -> Fused:
        detectors = pool.present.shape[1]
        labels, classes = pool.labels_within(self.lacks.shape[1])
        knows = ~widened(widened(self.lacks, classes).T, detectors).T
        present, knows = pool.present.T.type_as(pool.scores), knows.type_as(pool.scores)
        voters = present.index_select(1, pool.image) * knows.index_select(1, labels)
        top, evidence = class_evidence(pool)
        own_evidence = evidence.view(-1).index_select(0, pool.group)
        statistics = widened(self.statistics, detectors)
        boxes = Boxes(pool.boxes, pool.scores, pool.labels, pool.source, voters, own_evidence, pool.candidate)
        nothing = voters[:0]
        adapter, scene = (self.adapter, self.scene(pool, top, evidence)) if self.labelled else (None, nothing)
        features = nothing if pool.features is None else pool.features.T
        return self.network(
            boxes, Neighbours(pool), statistics, pool.geometry, self.outward, adapter, scene, features
        )

    def _with_dropout(self, pool: Pool) -> Pool:
        """Withhold a detector, or the size, from some images, as a caller may."""
        images, detectors = pool.present.shape
        draws = torch.rand(3, images, 1, device=pool.present.device)
        if pool.sizes is not None:
            pool = pool.with_(sizes=pool.sizes * (draws[2] >= self.detector_dropout))
        withheld = (draws[0] * detectors).long() == torch.arange(detectors, device=draws.device)
        withheld &= (draws[1] < self.detector_dropout) & (pool.present.sum(1, keepdim=True) > 1)
        return pool.with_(present=pool.present & ~withheld).take(~withheld[pool.image, pool.source])


@cache
def _general_weights(path: Path) -> dict[str, Tensor]:
    return load_file(path)


def _interpolation(thresholds: tuple[float, ...]) -> Tensor:
    """(T, len(IOU_KNOTS)) weights of a line through the two nearest knots."""
    rows = []
    for value in thresholds:
        upper = min(max(sum(knot < value for knot in IOU_KNOTS), 1), len(IOU_KNOTS) - 1)
        step = (value - IOU_KNOTS[upper - 1]) / (IOU_KNOTS[upper] - IOU_KNOTS[upper - 1])
        rows.append([{upper - 1: 1 - step, upper: step}.get(knot, 0.0) for knot in range(len(IOU_KNOTS))])
    return torch.tensor(rows)


def _kept(pool: Pool, fused: Fused) -> Tensor:
    """(N,) the candidates that are no copy of a better box."""
    kept = fused.duplicate_iou < _COPY_IOU
    return kept if pool.candidate is None else kept & pool.candidate
