"""``d2r demo``."""

import argparse
import logging
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="of the simulation and the fit (default: 0)")


def run(args: argparse.Namespace) -> None:
    import d2r

    logging.getLogger("d2r").setLevel(logging.WARNING)  # WBF's tuned settings are of no interest here
    half = 400
    found, truth = d2r.simulate(2 * half, seed=args.seed)
    print(f"Simulated data: {len(found)} unlike detectors on {2 * half} images. No real detector is run.")
    fit_truth, truth = truth.subset(truth.images.ids[:half]), truth.subset(truth.images.ids[half:])
    to_fit, found = ({name: found[name].on(side.images) for name in found} for side in (fit_truth, truth))
    shared: dict[str, Any] = {"seed": args.seed, "device": args.device, "progress": False}
    print(f"Fitting on {half} images, then scoring on the other {half}.", flush=True)
    rows = {f"detector {name}": boxes for name, boxes in found.items()}
    rows["WBF, tuned"] = d2r.fit(to_fit, fit_truth, "wbf", hold_out=0, **shared)(found)
    rows["d2r"] = d2r.fit(to_fit, fit_truth, **shared)(found)

    print(f"\n{'':<22}{'COCO AP':>8}{'AP50':>8}")
    for name, boxes in rows.items():
        result = d2r.evaluate(boxes, truth)
        print(f"{name:<22}{100 * result.mAP:8.2f}{100 * result['AP50']:8.2f}")
    print("\nOn your own detectors' files: d2r compare a.json b.json --truth truth.json")
