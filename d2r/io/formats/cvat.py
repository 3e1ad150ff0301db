"""CVAT for images: one XML file for all images."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from d2r.data.image_ids import without_suffix
from d2r.errors import InputError
from d2r.io.formats import xml
from d2r.io.formats.drawn import Drawings, bounds
from d2r.io.formats.rows import Rows
from d2r.io.options import Request

_ENCLOSING = ("box", "polygon", "ellipse", "mask")


def read(request: Request) -> Rows:
    path, drawings, listed = request.path, Drawings(), []
    for part in xml.parts(path, "meta", "image"):
        if part.tag == "image":
            _add_image(part, drawings, path)
        else:
            labels = (label for label in part.iterfind(".//labels/label") if label.findtext("type") != "tag")
            listed += [name for label in labels if (name := label.findtext("name"))]
    if not (files := drawings.ids):
        raise InputError(f"{path}: has no <image>; export the annotations as 'CVAT for images'")
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise InputError(f"{path}: two images are called {repeated[0]!r}; export each task on its own")
    stems = list(map(without_suffix, files))
    uses = Counter(stems)
    drawings.ids = [stem if uses[stem] == 1 else file for stem, file in zip(stems, files, strict=True)]
    rows = drawings.rows(path, listed)
    rows.lists_images = True
    return rows


def _add_image(image: Any, drawings: Drawings, path: Path) -> None:
    element = image
    try:
        for element in image:
            if (kind := element.tag) in _ENCLOSING:
                drawings.names.append(element.get("label", ""))
                drawings.coordinates.extend(_box(kind, element.get, drawings))
            elif kind != "tag":
                drawings.boxless[kind] += 1
        element, file = image, image.get("name") or image.get("id", "")
        drawings.end_image(file, file, *(float(image.get(side) or 0) for side in ("height", "width")))
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"{path}: line {element.sourceline}: <{element.tag}> lacks a value, or one is not a number"
        ) from None


def _box(kind: str, get: Callable[..., Any], drawings: Drawings) -> Sequence[float]:
    if kind == "box":
        box = float(get("xtl")), float(get("ytl")), float(get("xbr")), float(get("ybr"))
        if not (degrees := float(get("rotation", 0))):
            return box
        drawings.rotated += 1
        x, y, rx, ry = (
            (box[0] + box[2]) / 2,
            (box[1] + box[3]) / 2,
            (box[2] - box[0]) / 2,
            (box[3] - box[1]) / 2,
        )
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        rx, ry = rx * cos + ry * sin, rx * sin + ry * cos
    elif kind == "ellipse":
        x, y, rx, ry = (float(get(name)) for name in ("cx", "cy", "rx", "ry"))
        angle = math.radians(float(get("rotation", 0)))
        cos, sin = math.cos(angle), math.sin(angle)
        rx, ry = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    elif kind == "mask":
        left, top, width, height = (float(get(name)) for name in ("left", "top", "width", "height"))
        return left, top, left + width, top + height
    else:
        return bounds([list(map(float, point.split(","))) for point in get("points").split(";")])
    return x - rx, y - ry, x + rx, y + ry
