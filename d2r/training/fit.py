"""``d2r.fit`` and ``d2r.fuse``."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from typing import Any, Literal

import torch

from d2r.data.device import choose_device
from d2r.evaluation.protocol import Protocol
from d2r.fusion.fuser import Fuser
from d2r.io.tables import as_detections, as_tables
from d2r.pipeline.progress import bars
from d2r.pipeline.stage import Stage
from d2r.rankers.methods import stages_of
from d2r.training.seeding import repeatable, seeded
from d2r.training.split import Groups
from d2r.training.steps import method_stages
from d2r.training.unlabelled import adapt, require_general


def fit(
    found: Mapping[str, Any],
    truth: Any = None,
    method: str | Sequence[Stage] = "net",
    *,
    shape: str | None = None,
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

    Without ``truth``, it adapts the general fuser to the sources' outputs. ``FusionModule`` and
    ``FusionDataModule`` describe the arguments; ``options`` are the method's own. It runs on ``device``, by
    default the GPU if there is one, and the fuser comes back on the CPU. ``progress`` shows a bar and then
    the held-out figures on standard error; ``"bar"`` leaves out the figures. ``shape`` is for inputs that do
    not say theirs, such as arrays.
    """
    device, protocol = choose_device(device), Protocol.named(protocol, iou=iou, cap=cap)
    proposals, context = ([names] if isinstance(names, str) else names for names in (proposals, context))
    with _fitting(seed, device), bars(bool(progress)):
        stages = method_stages(method, options, features, backbone)
        if truth is None:
            require_general(stages, method)
            fuser = adapt(found, stages, protocol, device, proposals, context, shape=shape)
        else:
            from d2r.training.datamodule import FusionDataModule  # Lightning takes seconds to import
            from d2r.training.module import FusionModule
            from d2r.training.trainer import train

            data = FusionDataModule(
                *as_tables(found, truth, shape),
                proposals=proposals,
                context=context,
                hold_out=hold_out,
                groups=groups,
                seed=seed,
            )
            fuser = train(FusionModule(stages, protocol=protocol), data, device, bool(progress))
    if progress is True and fuser.held_out:
        print(fuser.summary(), file=sys.stderr)
    return fuser


def fuse(found: Mapping[str, Any], *, shape: str | None = None, **options: Any) -> Any:
    """Fuse without labels, as ``fit(found)(found, **options)`` does. For many batches, fit once instead.

    A fused box's ``source`` is a position in the sorted names of the sources that are not ``None``.
    """
    if isinstance(found, Mapping):  # the fit refuses anything else
        found = {
            name: as_detections(given, name, shape=shape) if _is_on_disk(given) else given
            for name, given in found.items()
            if given is not None
        }
    device = choose_device(None)
    with _fitting(0, device):
        fuser = adapt(found, stages_of("net", {}), Protocol(), device, thresholds=False, shape=shape)
    return fuser(found, **options)


def _is_on_disk(source: Any) -> bool:
    """A path, or the paths of shards."""
    return isinstance(source[0] if isinstance(source, list | tuple) and source else source, str | PathLike)


@contextmanager
def _fitting(seed: int, device: torch.device) -> Iterator[None]:
    """The same fit whatever the caller's random state and modes."""
    # Without gradients a CPU repeats by itself, and torch takes a second to load the deterministic mode.
    order = nullcontext() if device.type == "cpu" else repeatable()
    with (
        seeded(seed, device),
        order,
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autocast("cpu", enabled=False),  # where a fit on a GPU works out its thresholds
    ):
        yield
