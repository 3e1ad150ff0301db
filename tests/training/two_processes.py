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


class FirstEpoch(Callback):
    """Notes the objects that this process trains on, by their left edge."""

    def __init__(self):
        self.edges = []

    def on_train_batch_start(self, trainer, module, pool, index):
        if trainer.current_epoch == 0:
            self.edges += pool.objects.boxes[:, 0].tolist()


def fitted(method, data, **options):
    module, seen = d2r.FusionModule(method), FirstEpoch()
    trainer = Trainer(**QUIET, **options, max_epochs=-1, callbacks=[seen])
    trainer.fit(module, datamodule=data)
    return trainer, module, sorted(seen.edges)


def main():
    torch.set_num_threads(1)
    found, truth = d2r.simulate(452)
    # 129 fit images leave a last batch of one, and the second half of the 301 test images has no boxes.
    found = {name: table.take(table.image < 302).covering(truth.images.ids) for name, table in found.items()}
    fit, test = truth.subset(range(1, 152)), truth.subset(range(152, 453))
    data = d2r.FusionDataModule(found, fit, test_truth=test, hold_out=22 / 151)
    report = {"figures": {}}
    for method in METHODS:
        trainer, module, edges = fitted(method, data, devices=2, strategy="ddp")
        report.setdefault("trained on", edges)
        during = {"during the fit": float(trainer.callback_metrics["val_mAP"])} if method == "naive1" else {}
        two = trainer.validate(module, data, verbose=False)[0] | trainer.test(module, data, verbose=False)[0]
        (predicted,), fused = trainer.predict(module, data), module.fuser(found, images=test.images)
        held_out, tested = module.fuser.held_out["fused"], mean_ap(fused, test)
        one = {"val_mAP": held_out, "test_mAP": tested, "test_mAP_torchmetrics": tested}
        pairs = zip(predicted.columns().values(), fused.columns().values(), strict=True)
        report["figures"][method] = {
            "two processes": two | during,
            "same weights": one | dict.fromkeys(during, held_out),
            "predictions are equal": predicted.images.ids == test.images.ids
            and all(a.shape == b.shape and a.allclose(b, atol=1e-3) for a, b in pairs),
        }
    if trainer.is_global_zero:  # while the other process is gone or idle, so any collective call would fail
        alone = {m: d2r.fit(found, fit, m, hold_out=22 / 151, device="cpu", progress=False) for m in METHODS}
        report["alone"] = {m: mean_ap(alone[m](found, images=test.images), test) for m in METHODS}
        report["alone"]["trained on"] = sorted(fit.boxes[torch.isin(fit.image, data.fit_images), 0].tolist())
    Path(f"rank-{trainer.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
