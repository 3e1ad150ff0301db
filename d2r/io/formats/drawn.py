"""What labelme and CVAT share: shapes that people drew, each with a class name."""

import logging
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from unicodedata import normalize

import numpy as np

from d2r.data.images import Images
from d2r.errors import InputError
from d2r.io.formats.rows import Numbering, Rows, image_sizes, name_labels

log = logging.getLogger("d2r")


@dataclass
class Drawings:
    """The objects of one image after another, as upright ``xyxy`` boxes.

    Attributes:
        rotated: how many were rotated rectangles.
        boxless: how many shapes of each kind were left out, since they enclose nothing.
    """

    ids: list[str] = field(default_factory=list)
    files: list[str | None] = field(default_factory=list)
    sizes: list[tuple[float | None, float | None]] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    coordinates: "array[float]" = field(default_factory=lambda: array("d"))
    rotated: int = 0
    boxless: Counter[str] = field(default_factory=Counter)

    def end_image(self, name: str, file: str | None, height: float | None, width: float | None) -> None:
        self.ids.append(name)
        self.files.append(file)
        self.sizes.append((height, width))
        self.counts.append(len(self.names))

    def extend(self, later: "Drawings") -> None:
        self.counts += (len(self.names) + count for count in later.counts)
        self.ids += later.ids
        self.files += later.files
        self.sizes += later.sizes
        self.names += later.names
        self.coordinates += later.coordinates
        self.rotated += later.rotated
        self.boxless += later.boxless

    def rows(self, path: Path, listed: Sequence[str] = ()) -> Rows:
        """``listed`` are the names of all classes, where the file has them."""
        if self.rotated:
            log.warning("%s: %s rotated boxes are read as the upright ones around them", path, self.rotated)
        if self.boxless:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.boxless.items())
            log.warning("%s: left out shapes that enclose nothing: %s", path, kinds)
        image = np.repeat(np.arange(len(self.ids)), np.diff(self.counts, prepend=0))
        names = Numbering()
        codes = names.encode(self.names)
        names.encode(listed)
        plain = [normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ").strip() for name in names]
        if "" in plain:
            raise InputError(f"{path}: a shape has no label")
        labels, classes = name_labels(codes, plain)
        return Rows(
            boxes=np.asarray(self.coordinates).reshape(-1, 4),
            labels=labels,
            classes=replace(classes, listed=bool(listed)),
            image=image,
            images=Images(self.ids, self.files if any(self.files) else None, image_sizes(self.sizes)),
            where=lambda row: f"{path}: image {self.ids[image[row]]!r}",
        )


def bounds(points: Sequence[Sequence[float]]) -> tuple[float, float, float, float]:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)
