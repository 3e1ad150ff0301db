"""How much of a gain in mAP could be the luck of the images: a paired bootstrap."""

from collections.abc import Mapping

import torch
from torch import Tensor

from d2r.evaluation.matched import Matched

_FEWEST_UNITS = 10  # with fewer, a bootstrap interval is much too narrow
_Z_95 = 1.96


def gain_intervals(
    results: Mapping[str, Matched],
    baseline: str,
    units: Tensor | None = None,
    resamples: int = 200,
    seed: int = 0,
) -> dict[str, tuple[float, float]]:
    """95% intervals for each result's mAP minus the baseline's; none if there are under 10 units.

    Every result is scored on the same draws of the images. The interval is the gain plus and minus 1.96
    standard deviations over the draws, which needs far fewer draws than percentiles do.

    Args:
        results: on the same ground truth.
        units: (I,) a number for each image. Images with the same one, such as a video's, are drawn together.
    """
    truth = results[baseline].truth
    units = torch.arange(len(truth.images), device="cpu") if units is None else units.cpu()
    distinct, units = units.unique(return_inverse=True)
    if len(distinct) < _FEWEST_UNITS or resamples < 2:
        return {}
    generator = torch.Generator().manual_seed(seed)
    gains = []
    for draw in range(resamples + 1):  # the first is the images as they are
        drawn = torch.randint(len(distinct), distinct.shape, generator=generator, device="cpu")
        weights = drawn.bincount(minlength=len(distinct))[units].to(truth.image.device) if draw else None
        scores = torch.stack([result.average_precision(weights).nanmean() for result in results.values()])
        gains.append(scores - scores[list(results).index(baseline)])
    gain, draws = gains[0], torch.stack(gains[1:])
    margin = _Z_95 * draws[~draws.isnan().any(1)].std(0)
    bounds = zip((gain - margin).tolist(), (gain + margin).tolist(), strict=True)
    return {name: pair for name, pair in zip(results, bounds, strict=True) if name != baseline}
