"""What a fit with labels does before its training by gradient, and the figures that it measures after."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import torch

from d2r.data.classes import Classes, match_names
from d2r.data.verified import with_ignore_regions
from d2r.evaluation.bootstrap import gain_intervals
from d2r.evaluation.matched import Matched
from d2r.evaluation.protocol import Protocol
from d2r.fusion.fuser import Fuser
from d2r.pipeline.pool import Pool, indexed_truth
from d2r.pipeline.stage import Stage
from d2r.training import cross_fitting, curves
from d2r.training.datamodule import FusionDataModule
from d2r.training.pixel_trial import fit_backbones
from d2r.training.steps import fit_fixed_stages, predict
from d2r.training.survey import layout_of
from d2r.training.unlabelled import SAMPLE_IMAGES

_RESAMPLES = 50  # they settle an interval's width to a tenth, and run at every checkpoint


class Preparation:
    """Builds a fuser, fits its stages up to the first with a plan, and hands ``data`` what they put out.

    Args:
        max_epochs: shortens the plan.

    Attributes:
        plan: how to train the ``learning`` stages, which are the rest; ``None`` if there are none.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        data: FusionDataModule,
        protocol: Protocol,
        device: torch.device,
        max_epochs: int | None,
    ) -> None:
        layout = layout_of(data.without_test_images(), data.truth, protocol, data.proposals, data.context)
        self.data, self.protocol = data, protocol
        fit, held_out = self._pools(Fuser(layout, []).to(device), device)
        self.detectors: dict[str, Matched] = {}
        if not held_out.objects.crowd.all():
            for index, source in enumerate(layout.detectors):
                title = "fused (detector)" if source.name == "fused" else source.name
                self.detectors[title] = self._matched(held_out.take(held_out.source == index))
        units = data.units[data.fit_images]
        fuser, first, *pools = fit_backbones(layout, stages, fit, held_out, units, data.seed)
        self.fuser, stages = fuser, list(fuser.stages)
        has_folds = held_out.image_count and cross_fitting.is_worthwhile(stages, held_out.image_count)
        unfitted = deepcopy(fuser) if has_folds else None

        done, plan, *pools = fit_fixed_stages(stages[first:], *pools)
        if plan and max_epochs is not None and max_epochs >= 0:
            plan = replace(plan, epochs=min(plan.epochs, max_epochs))
        self.plan, self.learning = plan, stages[first + done :]
        fuser.train()  # the fixed stages do not run again, and Lightning warns of any in evaluation mode
        data.serve(pools[0], pools[1], plan.images_per_batch if plan else None)
        self.folds = cross_fitting.cross_fit(unfitted, fit, units, plan, data.seed) if unfitted else []

    @torch.no_grad()
    def measure(self) -> None:
        """Note the held-out mAP and the operating points of the present weights in the fuser."""
        fuser, data, training = self.fuser, self.data, self.fuser.training
        home = fuser.operating_points.scores.device
        fuser.eval().to(data.fit_pool.boxes.device)  # after a fit, Lightning has moved it to the CPU
        if recalibration := curves.recalibration_of(fuser):
            recalibration.reset()
        fused, units = predict(self.learning, data.held_out_pool), data.units[data.held_out_images]
        if self.detectors:
            results = self.detectors | {"fused": self._matched(fused)}
            fuser.held_out = {name: result.mean_ap() for name, result in results.items()}
            fuser.held_out_images = fused.image_count
            losses = gain_intervals(results, "fused", units, _RESAMPLES)
            fuser.gains = {name: (-high, -low) for name, (low, high) in losses.items()}
        if self.detectors or self.folds:
            parts = [curves.match(fused, fuser, units)]
            for fold in self.folds:
                parts.append(fold.rescaled(curves.scores_by_row(self._on_fit_images(fold.anchors), fuser)))
            curves.measure(fuser, parts, fused.image_count + sum(fold.images for fold in self.folds))
        elif fuser.iou_thresholds:
            sample = torch.arange(0, len(data.fit_images), len(data.fit_images) // SAMPLE_IMAGES + 1)
            curves.estimate(fuser, self._on_fit_images(sample))
        fuser.train(training).to(home)

    def _pools(self, fuser: Fuser, device: torch.device) -> tuple[Pool, Pool]:
        data, classes = self.data, fuser.layout.classes
        whole = fuser.pool(data.found, data.truth.images)[0]
        labels, own = list(classes), data.truth.classes
        if not own.numbered:  # the layout may have the sources' ids in place of made-up labels
            labels = [to for _, to in sorted(match_names(labels, Classes(classes), own).items())]
        truth = with_ignore_regions(data.truth, whole.image, whole.labels.new_tensor(labels)[whole.labels])
        whole = whole.with_(truth=indexed_truth(truth, classes).to(device))
        return whole.on_images(data.fit_images), whole.on_images(data.held_out_images)

    def _on_fit_images(self, positions: torch.Tensor) -> Pool:
        return predict(self.learning, self.data.fit_pool.on_images(positions))

    def _matched(self, pool: Pool) -> Matched:
        return Matched(pool.detections(), pool.objects, self.protocol)
