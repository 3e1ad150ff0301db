"""CVAT for images: one XML file for all images."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from d2r.data.image_ids import without_suffix
from d2r.errors import InputError
from d2r.io.formats import xml
from d2r.io.formats.drawn import Drawings, bounds
from d2r.io.formats.rows import Rows
from d2r.io.options import Request

_ENCLOSING = ("box", "polygon", "ellipse", "mask")


def read(request: Request) -> Rows:
    path, drawings = request.path, Drawings()
    head = xml.scan(path, _Images(path, drawings), "meta", "image")
    labels = () if head is None else head.iterfind(".//labels/label")
    listed = [name for own in labels if own.findtext("type") != "tag" and (name := own.findtext("name"))]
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


class _Images:
    """A parser target that adds the root's images, and the shapes directly in them, to ``drawings``."""

    def __init__(self, path: Path, drawings: Drawings) -> None:
        self.path, self.drawings, self.depth = path, drawings, 0
        self.image: Mapping[str, str] | None = None

    def start(self, tag: str, values: Mapping[str, str]) -> None:
        self.depth += 1
        if self.depth == 3 and self.image is not None:
            if tag in _ENCLOSING:
                try:
                    self.drawings.coordinates += _box(tag, values, self.drawings)
                except (KeyError, ValueError):
                    raise self._fault(f"a <{tag}> lacks a value, or one is not a number") from None
                self.drawings.names.append(values.get("label", ""))
            elif tag != "tag":
                self.drawings.boxless[tag] += 1
        elif self.depth == 2 and tag == "image":
            self.image = values
            self.file = values.get("name") or values.get("id", "")

    def end(self, tag: str) -> None:
        self.depth -= 1
        if self.depth == 1 and self.image is not None:
            try:
                size = [float(self.image.get(side) or 0) for side in ("height", "width")]
            except ValueError:
                raise self._fault("its height or width is not a number") from None
            self.drawings.end_image(self.file, self.file, *size)
            self.image = None

    def close(self) -> None:
        pass

    def _fault(self, problem: str) -> InputError:
        return InputError(f"{self.path}: image {self.file!r}: {problem}")


def _box(kind: str, values: Mapping[str, str], drawings: Drawings) -> Sequence[float]:
    if kind == "box":
        box = float(values["xtl"]), float(values["ytl"]), float(values["xbr"]), float(values["ybr"])
        if "rotation" not in values or not (degrees := float(values["rotation"])):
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
        x, y, rx, ry = (float(values[name]) for name in ("cx", "cy", "rx", "ry"))
        angle = math.radians(float(values.get("rotation", 0)))
        cos, sin = math.cos(angle), math.sin(angle)
        rx, ry = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    elif kind == "mask":
        left, top, width, height = (float(values[name]) for name in ("left", "top", "width", "height"))
        return left, top, left + width, top + height
    else:
        return bounds([list(map(float, point.split(","))) for point in values["points"].split(";")])
    return x - rx, y - ry, x + rx, y + ry
