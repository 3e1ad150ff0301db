"""Rotated boxes, 3D boxes and segments on the evaluation halves: accuracy, and speed beside plain WBF.

The shipped network was pretrained on none of these pools.
"""

import argparse
import logging
import warnings
from dataclasses import replace
from functools import partial
from statistics import fmean, median

import ensemble_boxes
import torch

import d2r
from benchmarks import shapely_wbf
from benchmarks.accuracy import apply, best_detector, fit, fused, score
from benchmarks.pools import SHAPED_POOLS, Part, load
from benchmarks.timing import as_lists, duration, seconds, show
from d2r.io.align import align

# The result of a search on the fit halves: weights by sorted name, IoU, and whether scores are calibrated.
SEARCHED = {
    "ships": ((0.3, 6, 3), 0.7, False),
    "kitti": ((2, 0.3, 3, 2), 0.55, True),
    "moments": ((3, 0.3, 2, 3, 3), 0.8, True),
}
LONGEST_CLIP = 150.0  # seconds; ensemble-boxes needs fractions


def accuracy(pool: str, seeds: int) -> list[str]:
    """Tuned WBF is the better of the searched settings and of those that d2r's own search finds."""
    fitting, testing = load(pool, "fit"), load(pool, "eval")
    weights, threshold, calibrated = SEARCHED[pool]
    given = {"weights": dict(zip(fitting.found, weights, strict=True)), "threshold": threshold}
    settings = [{"calibrated": pool == "kitti"}, given | {"calibrated": calibrated}, {"tune": True}]
    default, *tuned = (
        fused(fit(fitting, method="wbf", hold_out=0, **{"tune": False} | own), testing) for own in settings
    )
    rows = [
        [best_detector(fitting, testing, "coco", by_class=False)],
        [default],
        [max(tuned, key=lambda result: result.mAP)],
        [score(apply(d2r.fit(testing.found, progress=False), testing), testing)],
        [fused(fit(fitting, seed=seed), testing) for seed in range(seeds)],
    ]
    return [
        f"{100 * fmean(r.mAP for r in runs):.2f} / {100 * fmean(r.AP50 for r in runs):.1f}" for runs in rows
    ]


def with_probabilities(part: Part) -> Part:
    """What WBF needs: one numbering of the classes, and scores up to 1."""
    found = {name: align(table, part.truth, check=False) for name, table in part.found.items()}
    scaled = {
        name: replace(own, scores=own.scores / own.scores.max().clamp_min(1)) for name, own in found.items()
    }
    return replace(part, found=scaled)


def peer_seconds(part: Part) -> float:
    """The peer gets its input ready-made, and is timed on its calls alone."""
    is_segment = part.truth.geometry.name == "segment"
    peer = ensemble_boxes.weighted_boxes_fusion_1d if is_segment else shapely_wbf.weighted_boxes_fusion
    tables = [
        replace(own, boxes=(own.boxes / LONGEST_CLIP).clamp(0, 1)) if is_segment else own
        for own in part.found.values()
    ]
    images = [
        [[result[field].tolist() for result in results] for field in ("boxes", "scores", "labels")]
        for results in zip(*(table.to_list() for table in tables), strict=True)
    ]
    with warnings.catch_warnings(action="ignore"):  # about each segment without length
        return seconds(lambda: [peer(*image) for image in images])


def speed(pool: str, rounds: int) -> list[str]:
    """d2r gets and returns lists. It takes turns with the peer, since a shared CPU's speed drifts."""
    fitting, testing = load(pool, "fit"), load(pool, "eval")
    testing = replace(testing, found={name: replace(own, extras={}) for name, own in testing.found.items()})
    plain, cpu = with_probabilities(testing), torch.device("cpu")
    lists, shape = as_lists(testing, cpu), SHAPED_POOLS[pool][0]
    calls = [
        partial(d2r.weighted_boxes_fusion, as_lists(plain, cpu), shape=shape),
        partial(d2r.fit(testing.found, progress=False), lists),
        partial(fit(fitting), lists),
    ]
    timed = [(peer_seconds(plain), *(seconds(call, 3) for call in calls)) for _ in range(rounds)]
    peer, *ours = zip(*timed, strict=True)
    ratios = [median(a / b for a, b in zip(peer, own, strict=True)) for own in ours]
    cells = (f"{duration(median(own))}, {ratio:.1f} times" for own, ratio in zip(ours, ratios, strict=True))
    return [f"{sum(map(len, testing.found.values())):,}", duration(median(peer)), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("accuracy", "speed"))
    parser.add_argument("pools", nargs="*", default=list(SHAPED_POOLS))
    parser.add_argument("--seeds", type=int, default=3, help="of the fit with labels")
    parser.add_argument("--rounds", type=int, default=7, help="whose median ratio counts")
    args = parser.parse_args()
    logging.getLogger("d2r").setLevel(logging.ERROR)
    if args.what == "accuracy":
        titles, row = ["best detector", "WBF, defaults", "WBF, tuned"], partial(accuracy, seeds=args.seeds)
    else:
        titles, row = ["boxes", "plain WBF", "d2r's WBF"], partial(speed, rounds=args.rounds)
    show("pool", *titles, "d2r, no labels", "d2r, all labels")
    show(*["---"] * 6)
    for pool in args.pools:
        show(f"`{pool}`", *row(pool))


if __name__ == "__main__":
    main()
