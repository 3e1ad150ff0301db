"""mAP by torchmetrics and pycocotools, as a figure that owes nothing to d2r's own matcher."""

import numpy as np
import torch
from torchmetrics.detection import MeanAveragePrecision

from d2r.data.tables import Detections, GroundTruth
from d2r.evaluation.protocol import Protocol


def torchmetrics_map(found: Detections, truth: GroundTruth, protocol: Protocol) -> float:
    """By COCO's rules, at the protocol's IoU thresholds and cap. The tables share images and labels."""
    if not len(found):
        return 0.0
    cap = protocol.cap or len(found)
    metric = MeanAveragePrecision(
        # Its own grids are float32, which moves the fourth decimal.
        iou_thresholds=list(protocol.thresholds),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
        max_detection_thresholds=[cap] * 3,
        extended_summary=True,  # its "map" is -1 for a cap other than 100, so read the curves
        sync_on_compute=False,  # its gathering hangs on uneven shards
    )
    metric.warn_on_many_detections = False
    results, objects = found.to("cpu").to_list(), truth.to("cpu").to_list()
    ids = truth.images.ids  # pycocotools ranks equal scores by image id
    order = sorted(range(len(ids)), key=lambda row: int(ids[row]) if str(ids[row]).isdecimal() else 0)
    metric.update(
        [results[row] | {"boxes": results[row]["boxes"].double()} for row in order],
        [
            objects[row] | {"boxes": objects[row]["boxes"].double(), "iscrowd": objects[row]["crowd"].long()}
            for row in order
        ],
    )
    precision: torch.Tensor = metric.compute()["precision"][..., 0, -1]  # (T, recalls, classes), all areas
    return float(precision[precision >= 0].double().mean())
