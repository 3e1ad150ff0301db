"""``d2r.fit``: a Lightning run that leaves the process as it found it."""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from tqdm import tqdm

from d2r.data.tables import Detections, GroundTruth
from d2r.evaluation.protocol import Protocol
from d2r.fusion.fuser import Fuser
from d2r.pipeline.stage import Stage
from d2r.training.datamodule import FusionDataModule
from d2r.training.module import FusionModule
from d2r.training.split import Groups


def fit(
    found: Mapping[str, Detections],
    truth: GroundTruth,
    method: str | Sequence[Stage] = "net",
    *,
    protocol: str | Protocol = "coco",
    iou: float | None = None,
    cap: int | None = None,
    proposals: Sequence[str] = (),
    context: Sequence[str] = (),
    features: Sequence[Stage] = (),
    hold_out: float = 0.15,
    groups: Groups | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = True,
    **options: Any,
) -> Fuser:
    """Learn to fuse the sources on the images of ``truth``, which the detectors must not have trained on.

    ``FusionModule`` and ``FusionDataModule`` describe the arguments; ``options`` are the method's own. It
    runs on ``device``, by default the GPU if there is one, and the fuser comes back on the CPU.
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    with _undisturbed(seed, device):
        module = FusionModule(method, options, protocol, iou, cap, features)
        data = FusionDataModule(
            found, truth, proposals=proposals, context=context, hold_out=hold_out, groups=groups, seed=seed
        )
        Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index or 0],
            plugins=[LightningEnvironment()],  # so that a cluster's variables do not make it distributed
            callbacks=[_Progress()] if progress else [],
            max_epochs=-1,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, datamodule=data)
    fuser = module.fuser.requires_grad_(False).eval().cpu()
    if progress and fuser.held_out:
        width = max(map(len, fuser.held_out))
        rows = [f"  {name:<{width}}  {100 * score:6.2f}" for name, score in fuser.held_out.items()]
        heading = f"{module.protocol.name} mAP on {len(data.held_out_images):,} held-out images:"
        print(heading, *rows, sep="\n", file=sys.stderr)
    return fuser


class _Progress(Callback):
    """One bar on standard error; Lightning's own write to standard output."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = tqdm(total=module.epochs, desc="fitting", unit="epoch", leave=False)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if (score := trainer.callback_metrics.get("val_mAP")) is not None:
            self.bar.set_postfix_str(f"held-out mAP {100 * score:.2f}", refresh=False)
        self.bar.update()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.bar.close()


@contextmanager
def _undisturbed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch and quieten Lightning, then put both back."""
    loggers = {
        logger: logger.level for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric"))
    }
    gpus = [device.index or 0] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus),
        warnings.catch_warnings(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)
