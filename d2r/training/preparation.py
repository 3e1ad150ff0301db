"""The part of a fit that needs no gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy

import torch

from d2r.evaluation.metric import MeanAP
from d2r.evaluation.protocol import Protocol
from d2r.fusion.fuser import Fuser
from d2r.pipeline.pool import Pool, indexed_truth
from d2r.pipeline.stage import Plan, Stage, run_stages
from d2r.training.datamodule import FusionDataModule
from d2r.training.survey import survey


@torch.no_grad()
def prepare(
    stages: Sequence[Stage], data: FusionDataModule, protocol: Protocol, device: torch.device
) -> tuple[Fuser, int, Plan | None]:
    """Build a fuser, fit its stages up to the first with a plan, and hand ``data`` what they put out.

    Returns:
        The fuser, how many of its stages are done, and the plan for the others.
    """
    layout, class_names = survey(
        data.without_test_images(), data.truth, protocol, data.proposals, data.context
    )
    fuser = Fuser(layout, deepcopy(list(stages)), class_names).to(device)
    whole = fuser.pool(data.found, data.truth.images)[0]
    whole = whole.with_(truth=indexed_truth(data.truth, layout.classes).to(device))
    fit, held_out = whole.on_images(data.fit_images), whole.on_images(data.held_out_images)
    del whole
    if not held_out.objects.crowd.all():
        fuser.held_out_images = held_out.image_count
        for index, source in enumerate(layout.detectors):
            title = "fused (detector)" if source.name == "fused" else source.name
            fuser.held_out[title] = score(held_out.take(held_out.source == index), protocol)
    done, plan = 0, None
    for stage in fuser.stages:
        stage.fit(fit, held_out)
        if plan := stage.plan(fit):
            break
        stage.requires_grad_(False).eval()
        fit, held_out = run_stages([stage], fit), run_stages([stage], held_out)
        done += 1
    fuser.train()  # those stages do not run again in training, and Lightning warns of any in evaluation mode
    data.serve(fit, held_out, plan.images_per_batch if plan else None)
    return fuser, done, plan


def score(pool: Pool, protocol: Protocol) -> float:
    """The mAP of a pool that this process holds whole."""
    metric = MeanAP(pool.classes, protocol, sync_on_compute=False).to(pool.boxes.device)
    metric.update(pool.detections(), pool.objects)
    return float(metric.compute()["mAP"])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, and put its random state back afterwards."""
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield
