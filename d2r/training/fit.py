"""``d2r.fit``: a Lightning run that leaves the process as it found it."""

import logging
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities import rank_zero_only
from tqdm import tqdm

from d2r.data.device import choose_device
from d2r.data.tables import Detections, GroundTruth
from d2r.evaluation.protocol import Protocol
from d2r.fusion.fuser import Fuser
from d2r.pipeline.progress import bars
from d2r.pipeline.stage import Stage
from d2r.training.datamodule import FusionDataModule
from d2r.training.module import FusionModule
from d2r.training.preparation import seeded
from d2r.training.split import Groups


def fit(
    found: Mapping[str, Detections | Sequence[Detections]],
    truth: GroundTruth,
    method: str | Sequence[Stage] = "net",
    *,
    protocol: str | Protocol = "coco",
    iou: float | None = None,
    cap: int | None = None,
    proposals: Sequence[str] = (),
    context: Sequence[str] = (),
    features: Sequence[Stage] = (),
    backbone: str | None = None,
    hold_out: float = 0.15,
    groups: Groups | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool | Literal["bar"] = True,
    **options: Any,
) -> Fuser:
    """Learn to fuse the sources on the images of ``truth``, which the detectors must not have trained on.

    ``FusionModule`` and ``FusionDataModule`` describe the arguments; ``options`` are the method's own. It
    runs on ``device``, by default the GPU if there is one, and the fuser comes back on the CPU. ``progress``
    shows a bar and then the held-out figures on standard error; ``"bar"`` leaves out the figures.
    """
    device = choose_device(device)
    with seeded(seed, device), _undisturbed(device), tempfile.TemporaryDirectory() as empty:
        module = FusionModule(method, options, protocol, iou, cap, features, backbone)
        data = FusionDataModule(
            found, truth, proposals=proposals, context=context, hold_out=hold_out, groups=groups, seed=seed
        )
        trainer = Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index or 0],
            plugins=[LightningEnvironment()],  # so that a cluster's variables do not make it distributed
            default_root_dir=empty,  # under SLURM it would resume from another run's checkpoint
            callbacks=[_Progress()] if progress else [],
            max_epochs=-1,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        with _stopping_as_usual(trainer), bars(bool(progress)):
            trainer.fit(module, datamodule=data)
    fuser = module.fuser.requires_grad_(False).eval().cpu()
    if progress is True and fuser.held_out:
        print(fuser.summary(), file=sys.stderr)
    return fuser


class _Progress(Callback):
    """One bar on standard error, if that is a terminal; Lightning's own write to standard output."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        self.bar: Any = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if module.plan:
            self.bar = tqdm(total=module.epochs, desc="fitting", unit="epoch", leave=False, disable=None)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if self.bar is not None:
            if (score := trainer.callback_metrics.get("val_mAP")) is not None:
                self.bar.set_postfix_str(f"held-out mAP {100 * score:.2f}", refresh=False)
            self.bar.update()

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, module)


@contextmanager
def _stopping_as_usual(trainer: Trainer) -> Iterator[None]:
    """Lightning turns Ctrl-C into an exit and then ignores it for good, and SIGTERM into a success."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, handler)
            raise stop.__context__ from None
        raise SystemExit(128 + signal.SIGTERM if trainer.received_sigterm else stop.code) from None


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Set what a fit needs of the process's global state, and put it back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        for logger in map(logging.getLogger, ("pytorch_lightning", "lightning_fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        stack.callback(setattr, rank_zero_only, "rank", getattr(rank_zero_only, "rank", 0))
        if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
            # With several threads, the gradient of indexing is otherwise summed in no fixed order.
            memory = torch.utils.deterministic
            stack.callback(setattr, memory, "fill_uninitialized_memory", memory.fill_uninitialized_memory)  # type: ignore[attr-defined]
            stack.callback(torch.use_deterministic_algorithms, False)
            memory.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield
