"""Small scenes, random and built by hand, and pycocotools as the reference."""

import contextlib
import io

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from d2r.data.classes import Classes
from d2r.data.images import Images
from d2r.data.tables import Detections, GroundTruth

A = [20, 20, 60, 60]
NAMES = Classes({1: "cat", 2: "dog", 3: "car"})
COCO_STATS = "mAP AP50 AP75 AP_small AP_medium AP_large AR1 AR10 AR AR_small AR_medium AR_large".split()  # noqa: SIM905


def scene(boxes, objects, images=1, classes=NAMES):
    """From rows of (image, label, box, score) and (image, label, box[, crowd])."""

    def columns(rows):
        return {
            "image": torch.tensor([row[0] for row in rows], dtype=torch.int64),
            "labels": torch.tensor([row[1] for row in rows], dtype=torch.int64),
            "boxes": torch.tensor([row[2] for row in rows], dtype=torch.float64).view(-1, 4),
            "images": listed,
            "classes": classes,
        }

    listed = Images(list(range(images)))
    found = Detections(**columns(boxes), scores=torch.tensor([row[3] for row in boxes], dtype=torch.float64))
    crowd = torch.tensor([len(row) > 3 and row[3] for row in objects], dtype=torch.bool)
    return found, GroundTruth(**columns(objects), crowd=crowd)


def random_scene(seed, images=6, objects=50, boxes=300):
    """Crowded, on a coarse grid and with few distinct scores, so that overlaps and scores often tie."""
    rng = np.random.default_rng(seed)
    corner = rng.integers(0, 4, (objects, 2)) * 8
    shapes = np.hstack([corner, corner + rng.choice([24, 32, 40, 88, 96, 104], (objects, 1))])
    rows = [
        (rng.integers(images - 1), rng.integers(1, 3), shape.tolist(), bool(rng.random() < 0.15))
        for shape in shapes
    ]
    copies = [
        (
            image if rng.random() < 0.8 else rng.integers(images),
            label if rng.random() < 0.8 else rng.integers(1, 4),
            (shape + rng.integers(-1, 2, 4) * rng.choice([0, 4, 4, 16])).tolist(),
            rng.integers(1, 20) / 20,
        )
        for image, label, shape, _ in (rows[row] for row in rng.integers(objects, size=boxes))
    ]
    return scene(copies, rows, images)


def pycocotools_figures(found, truth, cap=100):
    """The twelve COCO figures and the AP of each class, for aligned tables."""

    def records(table, **more):
        boxes = table.boxes.double()
        columns = {
            "bbox": torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).tolist(),
            "image_id": [table.images.ids[row] for row in table.image.tolist()],
            "category_id": table.labels.tolist(),
            **{name: column.tolist() for name, column in more.items()},
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    area = (truth.boxes[:, 2:] - truth.boxes[:, :2]).prod(1) if truth.area is None else truth.area
    reference = COCO()
    reference.dataset = {
        "info": {},
        "images": [{"id": name} for name in truth.images.ids],
        "categories": [{"id": label} for label in truth.classes.names],
        "annotations": records(truth, id=torch.arange(len(truth)) + 1, iscrowd=truth.crowd.int(), area=area),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        reference.createIndex()
        run = COCOeval(reference, reference.loadRes(records(found, score=found.scores)), "bbox")
        run.params.maxDets = [1, 10, cap]
        run.evaluate()
        run.accumulate()
        run.summarize()
    precision = run.eval["precision"][:, :, :, 0, -1]
    figures = dict(zip(COCO_STATS, (None if value < 0 else value for value in run.stats), strict=True))
    figures["mAP"] = precision[precision >= 0].mean()  # its summary only knows a cap of 100
    return figures, [None if value < 0 else value for value in precision.mean((0, 1))]
