"""labelme annotations: one JSON file an image."""

import codecs
import math
from pathlib import Path

import msgspec

from d2r.errors import InputError
from d2r.io.folders import ids_of
from d2r.io.formats.drawn import Drawings, bounds
from d2r.io.formats.rows import Rows, image_file
from d2r.io.formats.streams import read_bytes
from d2r.io.options import Request

_BOXLESS = ("point", "points", "line", "linestrip")
_ROTATED = ("rotation", "oriented_rectangle")


class _Shape(msgspec.Struct, gc=False):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape] | None = None
    image_path: str | None = None
    image_height: float | None = None
    image_width: float | None = None


def read(request: Request) -> Rows:
    drawings = Drawings()
    for name, path in zip(ids_of(request.files), request.files.values(), strict=True):
        file = _decode(path)
        if file.shapes is not None:  # the rest is somebody else's JSON
            _add_shapes(drawings, file.shapes, path)
            drawings.end_image(name, image_file(name, file.image_path), file.image_height, file.image_width)
    if not drawings.ids:
        raise InputError(f"{request.path}: holds no labelme annotations")
    return drawings.rows(request.path)


def _decode(path: Path) -> _File:
    try:
        return msgspec.json.decode(read_bytes(path).removeprefix(codecs.BOM_UTF8), type=_File, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path}: is not labelme JSON: {error}") from None


def _add_shapes(drawings: Drawings, shapes: list[_Shape], path: Path) -> None:
    """Shapes with one label and one group are the parts of one object."""
    objects: dict[tuple[str, object], list[tuple[float, float]]] = {}
    for number, shape in enumerate(shapes, 1):
        points = shape.points
        if shape.shape_type in _BOXLESS:
            drawings.boxless[shape.shape_type] += 1
            continue
        if len(points) < 2:
            raise InputError(f"{path}: shape {number} has fewer than two points")
        if shape.shape_type == "circle":
            (x, y), radius = points[0], math.dist(points[0], points[1])
            points = [(x - radius, y - radius), (x + radius, y + radius)]
        drawings.rotated += shape.shape_type in _ROTATED
        group = (number,) if shape.group_id is None else shape.group_id
        objects.setdefault((shape.label, group), []).extend(points)
    drawings.names += [label for label, _ in objects]
    drawings.coordinates.extend(value for points in objects.values() for value in bounds(points))
