"""The steps of a fit that the main run, the fold models and a fit without labels share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from d2r.features.cnn import CnnFeatures
from d2r.pipeline.pool import Pool
from d2r.pipeline.stage import Plan, Stage, run_stages
from d2r.rankers.methods import stages_of


def method_stages(
    method: str | Sequence[Stage], options: Mapping[str, Any], features: Sequence[Stage], backbone: str | None
) -> list[Stage]:
    return stages_of(method, options, [*features, *([CnnFeatures(backbone=backbone)] if backbone else [])])


@torch.no_grad()
def fit_fixed_stages(
    stages: Sequence[Stage], fit: Pool, held_out: Pool
) -> tuple[int, Plan | None, Pool, Pool]:
    """Fit the stages up to the first that learns by gradient. Without labels, none does.

    Returns:
        How many stages are done, the plan for the others, and the two pools as the done stages left them.
    """
    for done, stage in enumerate(stages):
        stage.fit(fit, held_out)
        if fit.truth is not None and (plan := stage.plan(fit)):
            return done, plan, fit, held_out
        stage.requires_grad_(False).eval()
        fit = run_stages([stage], fit)
        held_out = run_stages([stage], held_out) if held_out.image_count else no_images(fit)
    return len(stages), None, fit, held_out


def no_images(pool: Pool) -> Pool:
    """An empty pool with the same columns."""
    return pool.on_images(pool.image[:0])


def batch_loss(stages: Sequence[Stage], pool: Pool) -> Tensor:
    """The sum of the stages' losses. It can be differentiated even where a batch has no boxes."""
    loss = pool.scores.new_zeros((), requires_grad=True)
    for stage in stages:
        if len(pool):
            pool, part = stage.step(pool)
            loss = loss if part is None else loss + part
    return loss


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def annealing(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    """Warm the learning rate up over a tenth of the steps, then lower it to 0."""
    steps = max(steps, 1)
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(min(10 * (step + 1), steps - step), 0) / steps
    )


@torch.no_grad()
def predict(stages: Sequence[Stage], pool: Pool) -> Pool:
    """The boxes that a fuser which ends in these stages puts out."""
    with torch.autocast(pool.boxes.device.type, enabled=False):
        pool = run_stages(stages, pool).candidates() if len(pool) else pool
    return pool.with_(boxes=pool.clipped())
