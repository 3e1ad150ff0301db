"""Fits, validates, tests and predicts on two gloo processes, and writes what each saw."""

import json
from pathlib import Path

import torch
from pytorch_lightning import Callback, Trainer

import d2r
from d2r.evaluation.evaluate import mean_ap

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
# By gradient in batches, by a line search on the whole set, and without a gradient.
METHODS = ("net", "detect2rank", "naive1")


class LastBatchOfOne(d2r.FusionDataModule):
    def serve(self, fit, held_out, images_per_batch):
        super().serve(fit, held_out, images_per_batch and (fit.image_count - 1) // 8)


class FirstEpoch(Callback):
    """Notes the objects of each batch that this process trains on, by their left edge."""

    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, pool, index):
        if trainer.current_epoch == 0:
            self.batches.append(pool.objects.boxes[:, 0].tolist() if pool.image_count else None)


def fitted(method, data, **options):
    module, seen = d2r.FusionModule(method), FirstEpoch()
    trainer = Trainer(**QUIET, **options, max_epochs=-1, callbacks=[seen])
    trainer.fit(module, datamodule=data)
    return trainer, module, seen.batches


def predicts_the_same(trainer, module, found, images):
    (predicted,) = trainer.predict(module, d2r.FusionDataModule(found, predict_images=images))
    pairs = zip(
        predicted.columns().values(), module.fuser(found, images=images).columns().values(), strict=True
    )
    return predicted.images.ids == images.ids and all(
        a.shape == b.shape and a.allclose(b, atol=1e-3) for a, b in pairs
    )


def main():
    torch.set_num_threads(1)
    found, truth = d2r.simulate(192)
    # The second process gets 20 of the 41 test images, and they have no boxes.
    found = {name: table.take(table.image < 172) for name, table in found.items()}
    fit, test = truth.subset(range(1, 152)), truth.subset(range(152, 193))
    data = LastBatchOfOne(found, fit, test_truth=test, hold_out=22 / 151)
    unseen, unseen_truth = d2r.simulate(1000, seed=1)
    report = {}
    for method in METHODS:
        trainer, module, batches = fitted(method, data, devices=2, strategy="ddp")
        during = {"during the fit": float(trainer.callback_metrics["val_mAP"])} if method == "naive1" else {}
        two = trainer.validate(module, data, verbose=False)[0] | trainer.test(module, data, verbose=False)[0]
        held_out, tested = (
            module.fuser.held_out["fused"],
            mean_ap(module.fuser(found, images=test.images), test),
        )
        one = {"val_mAP": held_out, "test_mAP": tested, "test_mAP_torchmetrics": tested}
        shards = test.images, test.images.take(torch.tensor([0]))
        report[method] = {
            "batches": batches,
            "two processes": two | during,
            "same weights": one | dict.fromkeys(during, held_out),
            "same predictions": [predicts_the_same(trainer, module, found, images) for images in shards],
            "unseen": mean_ap(module.fuser(unseen), unseen_truth),
        }
    rank = trainer.global_rank
    for method in METHODS if rank == 0 else ():  # without the other process, so a collective call would fail
        _, module, batches = fitted(method, data, devices=1)
        report[method]["alone"] = {"batches": batches, "unseen": mean_ap(module.fuser(unseen), unseen_truth)}
    Path(f"rank-{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
