"""The LightningModule that fits any method."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from d2r.evaluation.metric import MeanAP
from d2r.evaluation.protocol import Protocol
from d2r.fusion.fuser import Fuser
from d2r.fusion.methods import stages_of
from d2r.pipeline.pool import Pool, indexed_truth
from d2r.pipeline.stage import Plan, Stage, run_stages
from d2r.training.datamodule import FusionDataModule
from d2r.training.early_stopping import BestEpoch
from d2r.training.survey import survey


class FusionModule(LightningModule):
    """Fits a fuser to a ``FusionDataModule``. After ``Trainer.fit`` it is ``self.fuser``.

    Stages that need no gradient are fitted in ``setup``, one after another. The rest train together.

    Args:
        method: a method's name, or a list of stages.
        options: the named method's options.
        protocol: ``coco``, ``voc07`` or ``voc12``.
        iou: one IoU threshold in place of the protocol's.
        cap: the most detections an image and class that count, in place of the protocol's.
        features: further features for the method's ranker.
    """

    def __init__(
        self,
        method: str | Sequence[Stage] = "net",
        options: dict[str, Any] | None = None,
        protocol: str | Protocol = "coco",
        iou: float | None = None,
        cap: int | None = None,
        features: Sequence[Stage] = (),
    ) -> None:
        super().__init__()
        self.protocol = Protocol.named(protocol, iou=iou, cap=cap)
        self.unbuilt = stages_of(method, options or {}, features)
        self.plan: Plan | None = None

    @property
    def data(self) -> FusionDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def epochs(self) -> int:
        planned, limit = self.plan.epochs if self.plan else 1, self.trainer.max_epochs
        return planned if limit is None or limit < 0 else min(planned, limit)

    @torch.no_grad()
    def setup(self, stage: str) -> None:
        data = self.data
        layout = survey(data.found, data.truth, self.protocol, data.proposals, data.context)
        device = self.trainer.strategy.root_device
        self.fuser = Fuser(layout, self.unbuilt).to(device)
        self.metric = MeanAP(len(layout.classes), self.protocol).to(device)
        whole = self.fuser.pool(data.found, data.truth.images)[0]
        whole = whole.with_(truth=indexed_truth(data.truth, layout.classes).to(device))
        fit, held_out = whole.on_images(data.fit_images), whole.on_images(data.held_out_images)
        if not held_out.objects.crowd.all():
            for index, source in enumerate(layout.detectors):
                self.fuser.held_out[source.name] = self._score(held_out.take(held_out.source == index))
        self.fixed = 0
        for part in self.fuser.stages:
            part.fit(fit, held_out)
            if plan := part.plan(fit):
                self.plan = plan
                break
            fit, held_out = run_stages([part], fit), run_stages([part], held_out)
            self.fixed += 1
        for part in self.fuser.stages[: self.fixed]:
            part.requires_grad_(False)
        self.best = BestEpoch(int((~held_out.objects.crowd).sum()))
        data.serve(fit, held_out, self.plan.images_per_batch if self.plan else None)

    def configure_optimizers(self) -> Any:
        if self.plan is None:
            return None
        optimizer = self.plan.optimizer({n: p for n, p in self.fuser.named_parameters() if p.requires_grad})
        if not self.plan.anneal:
            return optimizer
        size = (self.plan.images_per_batch or self.data.fit_pool.image_count) * self.trainer.world_size
        steps = self.epochs * math.ceil(self.data.fit_pool.image_count / size)
        rate = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(10 * (step + 1), steps - step) / steps
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}

    def training_step(self, pool: Pool, index: int) -> Tensor | None:
        losses = []
        for part in list(self.fuser.stages)[self.fixed :]:
            pool, loss = part.step(pool)
            if loss is not None:
                losses.append(loss)
        return torch.stack(losses).sum() if losses else None

    def validation_step(self, pool: Pool, index: int) -> None:
        self.metric.update(self._finish(pool).detections(), pool.objects)

    def on_validation_epoch_end(self) -> None:
        score = float(self.metric.compute()["mAP"])
        self.metric.reset()
        self.log("val_mAP", score, prog_bar=True)
        if self.plan and self.plan.early_stopping and not self.trainer.sanity_checking:
            self.trainer.should_stop |= self.best.update(score, self.fuser)

    def on_train_epoch_end(self) -> None:
        self.trainer.should_stop |= self.current_epoch + 1 >= self.epochs

    @torch.no_grad()
    def on_train_end(self) -> None:
        self.best.restore(self.fuser)
        if self.fuser.held_out:
            fused = self._finish(self.data.held_out_pool)
            self.fuser.held_out["fused"] = self._score(fused)
            self.fuser.operating_points.measure(fused)

    def _finish(self, pool: Pool) -> Pool:
        return run_stages(list(self.fuser.stages)[self.fixed :], pool).candidates()

    def _score(self, pool: Pool) -> float:
        metric = MeanAP(pool.classes, self.protocol).to(pool.boxes.device)
        metric.update(pool.detections(), pool.objects)
        return float(metric.compute()["mAP"])
