"""What ``d2r fuse`` is timed against: COCO files through json and ensemble-boxes, without torch.

python -m benchmarks.plain_script SETTINGS_AS_JSON IMAGES OUT DETECTIONS...
"""

import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path

from ensemble_boxes import weighted_boxes_fusion


def main(settings: str, images: str, out: str, *paths: str) -> None:
    warnings.simplefilter("ignore")
    options = json.loads(settings)
    sizes = {i["id"]: (i["width"], i["height"]) for i in json.loads(Path(images).read_bytes())["images"]}
    found: dict[int, list[list[list]]] = defaultdict(lambda: [[[] for _ in paths] for _ in range(3)])
    for detector, path in enumerate(paths):
        for record in json.loads(Path(path).read_bytes()):
            (x, y, w, h), (width, height) = record["bbox"], sizes[record["image_id"]]
            boxes, scores, labels = found[record["image_id"]]
            boxes[detector].append([x / width, y / height, (x + w) / width, (y + h) / height])
            scores[detector].append(record["score"])
            labels[detector].append(record["category_id"])
    fused = []
    for image, given in found.items():
        width, height = sizes[image]
        columns = (column.tolist() for column in weighted_boxes_fusion(*given, **options))
        for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
            box = [x1 * width, y1 * height, (x2 - x1) * width, (y2 - y1) * height]
            fused.append({"image_id": image, "category_id": int(label), "bbox": box, "score": score})
    Path(out).write_text(json.dumps(fused))


if __name__ == "__main__":
    main(*sys.argv[1:])
