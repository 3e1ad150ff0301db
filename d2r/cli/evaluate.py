"""``d2r evaluate``."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from d2r.cli import reading
from d2r.errors import InputError

if TYPE_CHECKING:
    from d2r.data.images import ImageId, Images
    from d2r.data.tables import Detections


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    parser.add_argument("--per-class", action="store_true", help="also print the AP of each class")


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that ``evaluate`` and ``compare`` share."""
    reading.add_arguments(parser)
    add = parser.add_argument
    add("--truth", required=True, help="the ground truth")
    add("--protocol", default="coco", choices=("coco", "voc07", "voc12"), help="(default: coco)")
    add("--iou", type=float, help="one IoU threshold in place of the protocol's")
    add("--cap", type=int, metavar="N", help="boxes an image and class that count (COCO: 100; VOC: all)")
    add("--json", action="store_true", help="print the figures as JSON, from 0 to 1")
    add("--report", metavar="HTML", help="write a page with the error analysis; --images adds galleries")
    add(
        "--similar",
        action="append",
        type=lambda text: [name.strip() for name in text.split(",")],
        metavar="CLASS,CLASS...",
        help="classes that are alike, for the report (default: supercategories, or the VOC groups)",
    )


def run(args: argparse.Namespace) -> None:
    from d2r.evaluation.evaluate import evaluate
    from d2r.evaluation.protocol import Protocol
    from d2r.report.comparison import Comparison
    from d2r.report.text import evaluations_table

    protocol = Protocol.named(args.protocol, iou=args.iou, cap=args.cap)
    truth = reading.truth(args)
    found: dict[str, Detections] = {}
    for name, runs in reading.sources(args, truth.images).items():
        found |= (
            {f"{name} #{k}": run for k, run in enumerate(runs, 1)}
            if isinstance(runs, tuple)
            else {name: runs}
        )
    if args.split:
        truth = truth.subset(listed_ids(args.split, truth.images))
    if args.report:
        report = Comparison.of_detectors(found, truth, protocol, args.similar)
        results = {name: report[name] for name in found}
    else:
        results = {name: evaluate(table, truth, protocol, name=name) for name, table in found.items()}
    if args.json:
        print_json({name: result.to_dict() for name, result in results.items()})
    else:
        print(
            evaluations_table(results, args.per_class),
            f"{len(truth.images):,} images. {protocol}.",
            sep="\n\n",
        )
    if args.report:
        report.save_report(args.report)


def listed_ids(path: str, images: "Images") -> "Sequence[ImageId]":
    """The ids in a file, which must all be among ``images``."""
    from d2r.io import read_ids

    ids = read_ids(path)
    try:
        return images.select(ids).ids
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def print_json(figures: dict[str, Any]) -> None:
    print(json.dumps(figures, indent=2, allow_nan=False))
