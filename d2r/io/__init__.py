"""Read and write detections and ground truth."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from d2r.data.classes import Classes
from d2r.data.images import ImageId, Images
from d2r.data.tables import Detections, GroundTruth
from d2r.io.atomic import replacing
from d2r.io.rows import factorize, name_labels

AnyPath = str | PathLike[str]


class _Result(msgspec.Struct, gc=False, omit_defaults=True):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float
    category_name: str | None = None


def _xyxy(boxes: list[Any]) -> torch.Tensor:
    array = np.array(boxes, dtype=np.float64).reshape(-1, 4)
    array[:, 2:] += array[:, :2]
    return torch.from_numpy(array)


def read_detections(path: AnyPath, *, format: str | None = None, images: Images | None = None) -> Detections:
    """COCO results, or a folder of VOC result files."""
    path = Path(path)
    if path.is_dir():
        files = sorted(path.glob("*.txt"))
        names = [re.split("[-_]", re.sub("(_det|-st0)$", "", file.stem))[-1] for file in files]
        parts = [np.loadtxt(file, dtype=[("id", "O"), ("v", "f8", 5)], ndmin=1) for file in files]
        table = np.concatenate(parts)
        labels, classes = name_labels(np.repeat(np.arange(len(files)), [len(p) for p in parts]), names)
        image, ids = factorize(table["id"])
        boxes, scores = torch.from_numpy(table["v"][:, 1:] - [1, 1, 0, 0]), table["v"][:, 0].copy()
    else:
        records = msgspec.json.decode(path.read_bytes(), type=list[_Result])
        image, ids = factorize(r.image_id for r in records)
        labels = np.array([r.category_id for r in records], dtype=np.int64)
        classes = Classes({r.category_id: r.category_name for r in records if r.category_name})
        boxes, scores = _xyxy([r.bbox for r in records]), np.array([r.score for r in records])
    return Detections(
        boxes=boxes,
        scores=torch.from_numpy(scores),
        labels=torch.from_numpy(labels),
        image=torch.from_numpy(image),
        images=Images(ids) if images is None else Images(ids).described_by(images),
        classes=classes,
    )


def read_truth(path: AnyPath, *, format: str | None = None, images: Images | None = None) -> GroundTruth:
    """COCO ground truth, or a folder of VOC XML files."""
    path = Path(path)
    if not path.is_dir():
        data = msgspec.json.decode(path.read_bytes())
        listed, objects = data["images"], data["annotations"]
        row = {item["id"]: row for row, item in enumerate(listed)}
        sizes = torch.tensor([[item.get("height", 0), item.get("width", 0)] for item in listed])
        return GroundTruth(
            boxes=_xyxy([o["bbox"] for o in objects]),
            labels=torch.tensor([o["category_id"] for o in objects]),
            image=torch.tensor([row[o["image_id"]] for o in objects]),
            images=Images(list(row), [item.get("file_name") for item in listed], sizes),
            classes=Classes({c["id"]: c["name"] for c in data["categories"]}),
            crowd=torch.tensor([bool(o.get("iscrowd")) for o in objects]),
            area=torch.from_numpy(np.array([o.get("area", o["bbox"][2] * o["bbox"][3]) for o in objects], "f8")),
        )
    from defusedxml.ElementTree import parse

    files = sorted(path.glob("*.xml"))
    roots = [parse(file).getroot() for file in files]
    objects = [(row, o) for row, root in enumerate(roots) for o in root.findall("object")]
    labels, classes = name_labels(*factorize(o.findtext("name") for _, o in objects))
    corners = [[o.find("bndbox").findtext(k) for k in ("xmin", "ymin", "xmax", "ymax")] for _, o in objects]
    sizes = torch.tensor([[int(root.findtext(f"size/{k}")) for k in ("height", "width")] for root in roots])
    return GroundTruth(
        boxes=torch.from_numpy(np.array(corners, dtype=np.float64) - [1, 1, 0, 0]),
        labels=torch.from_numpy(labels),
        image=torch.tensor([row for row, _ in objects]),
        images=Images([file.stem for file in files], [root.findtext("filename") for root in roots], sizes),
        classes=classes,
        crowd=torch.tensor([o.findtext("difficult") == "1" for _, o in objects]),
    )


def read_images(path: AnyPath) -> Images:
    """The images that a ground-truth file lists."""
    return read_truth(path).images


def read_ids(path: AnyPath) -> Sequence[ImageId]:
    """Image ids, one a line."""
    return Path(path).read_text(encoding="utf-8-sig").split()


def write_detections(found: Detections, path: AnyPath, *, format: str | None = None) -> None:
    """COCO results."""
    boxes = found.boxes.detach().double().cpu().numpy().copy()
    boxes[:, 2:] -= boxes[:, :2]
    labels = found.labels.tolist()
    ids = map(found.images.ids.__getitem__, found.image.tolist())
    names = map(found.classes.names.get, labels)
    records = list(map(_Result, ids, labels, boxes.round(6).tolist(), found.scores.tolist(), names))
    with replacing(path) as new:
        new.write_bytes(msgspec.json.encode(records))
