"""CVAT for images: one XML file for all images."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from d2r.data.image_ids import without_suffix
from d2r.errors import InputError
from d2r.io.formats import xml
from d2r.io.formats.drawn import Drawings, bounds
from d2r.io.formats.rows import Rows
from d2r.io.options import Request

_ENCLOSING = ("box", "polygon", "ellipse", "mask")
_NOT_PLAIN = "image/*[not(self::box) or @rotation]"
_CORNERS = ("xtl", "ytl", "xbr", "ybr")


def read(request: Request) -> Rows:
    path, drawings = request.path, Drawings()
    pieces = xml.read_in_pieces(path, "image", partial(_read_piece, path))
    for piece, _ in pieces:
        drawings.extend(piece)
    listed = list(dict.fromkeys(name for _, names in pieces for name in names))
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


def _read_piece(path: Path, root: Any, line_of: xml.LineOf) -> tuple[Drawings, list[str]]:
    """The shapes and the class list. Every shape first becomes a plain box, and those are read by column."""
    drawings, count, element = Drawings(), 0, root

    def column(name: str) -> list[str]:
        return root.xpath(f"image/box/@{name}", smart_strings=False)

    try:
        only_boxes = root.xpath("count(image/*) = count(image/box)")  # a predicate takes far longer
        for element in root.xpath("image/box/@rotation/.." if only_boxes else _NOT_PLAIN):
            _make_plain(element, drawings)
        names = iter(column("label"))
        for element in root.iterchildren("image"):
            file, count = element.get("name") or element.get("id", ""), count + len(element)
            drawings.names += islice(names, len(element))
            height, width = (float(element.get(side) or 0) for side in ("height", "width"))
            drawings.end_image(file, file, height, width)
        try:  # four times as quick as float(), but only for numbers as JSON writes them
            columns = [msgspec.convert(column(name), list[float], strict=False) for name in _CORNERS]
            boxes = np.stack([np.fromiter(values, np.float64, count) for values in columns], 1)
            drawings.coordinates.frombytes(boxes.tobytes())
        except (ValueError, msgspec.ValidationError):
            for element in root.iterfind("image/box"):
                drawings.coordinates.extend(_box("box", element.get, drawings))
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"{path}: line {line_of(element)}: <{element.tag}> lacks a value, or one is not a number"
        ) from None
    if len(drawings.names) < count:
        raise InputError(f"{path}: a shape has no label")
    labels = (label for label in root.iterfind("meta//labels/label") if label.findtext("type") != "tag")
    return drawings, [name for label in labels if (name := label.findtext("name"))]


def _make_plain(shape: Any, drawings: Drawings) -> None:
    """Turn it into the upright ``<box>`` around it, or remove it if it encloses nothing."""
    if (kind := shape.tag) in _ENCLOSING:
        shape.attrib.update(zip(_CORNERS, map(repr, _box(kind, shape.get, drawings)), strict=True))
        shape.attrib.pop("rotation", None)
        shape.tag = "box"
        return
    if kind != "tag":
        drawings.boxless[kind] += 1
    shape.getparent().remove(shape)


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
