"""``Detections`` and ``GroundTruth``: one row a box, for a batch or a whole data set."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from d2r.data.classes import Classes
from d2r.data.images import ImageId, Images
from d2r.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BoxTable:
    """Columns that are indexed and moved together.

    Attributes:
        boxes: (N, 4) pixel ``xyxy``, float32 or float64.
        labels: (N,) int64, as the source numbers its classes.
        image: (N,) int64 positions in ``images``.
        images: the images, those without boxes too.
        classes: the names of the labels.
        extras: further (N, ...) columns.
    """

    boxes: Tensor
    labels: Tensor
    image: Tensor
    images: Images
    classes: Classes = field(default_factory=Classes)
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.boxes.ndim != 2 or self.boxes.shape[1] != 4:
            raise InputError(f"boxes must have shape (N, 4), not {tuple(self.boxes.shape)}")
        for name, column in self.columns().items():
            if len(column) != len(self.boxes):
                raise InputError(f"there are {len(self.boxes)} boxes but {len(column)} {name}")

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        classes = len(self.classes.names) or len(self.labels.unique())
        return f"{type(self).__name__}({len(self):,} boxes, {len(self.images):,} images, {classes} classes)"

    def _repr_html_(self) -> str:
        return f"<p>{self!r}</p>{self.take(slice(10)).to_pandas().to_html()}"

    def columns(self) -> dict[str, Tensor]:
        """Every column that is there, extras included."""
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)} | {**self.extras}

    def _with(self, columns: dict[str, Any]) -> Self:
        extras = {name: columns.pop(name) for name in self.extras}
        return replace(self, **columns, extras=extras)

    def take(self, rows: Tensor | slice) -> Self:
        """The boxes at some rows, or under a mask."""
        return self._with({name: column[rows] for name, column in self.columns().items()})

    def to(self, device: torch.device | str) -> Self:
        return self._with({name: column.to(device) for name, column in self.columns().items()})

    def on(self, images: Images) -> Self:
        """The boxes that lie on ``images``, referring to that list."""
        if images is self.images:
            return self
        image = images.locate(self.images).to(self.image.device)[self.image]
        moved = replace(self, image=image, images=images)
        return moved.take(image >= 0) if (image < 0).any() else moved

    def to_list(self) -> list[dict[str, Tensor]]:
        """One dict of columns an image, in the order of ``images``, as torchvision has them."""
        columns = self.take(self.image.argsort(stable=True)).columns()
        return split_by_image(columns.pop("image"), columns, len(self.images))

    def to_pandas(self) -> "pd.DataFrame":
        """One row a box, with image ids, class names and every column that has one value a box."""
        import pandas as pd

        columns = {name: column.detach().cpu().numpy() for name, column in self.columns().items()}
        frame = pd.DataFrame(columns.pop("boxes"), columns=["x1", "y1", "x2", "y2"])
        frame.insert(0, "image_id", pd.Series(self.images.ids, dtype=object).to_numpy()[columns.pop("image")])
        frame["label"] = columns.pop("labels")
        if self.classes.names:
            frame["class"] = frame["label"].map(self.classes.names)
        for name, column in columns.items():
            if column.ndim == 1:
                frame["score" if name == "scores" else name] = column
        return frame


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Detections(BoxTable):
    """A detector's boxes, or fused ones.

    Attributes:
        scores: (N,) probabilities or margins; higher is better.
        source: (N,) for fused boxes, the position in ``fuser.sources`` of the detector it descends from.
        index: (N,) for fused boxes, the row of that detector's input.
        covers: the images that the detector was run on. ``None`` is all of them.
    """

    scores: Tensor
    source: Tensor | None = None
    index: Tensor | None = None
    covers: Images | None = None

    def subset(self, ids: Iterable[ImageId]) -> Self:
        """The boxes on the images with these ids. An image without boxes still counts."""
        return self.on(Images(list(dict.fromkeys(ids))).described_by(self.images))

    def covering(self, ids: Iterable[ImageId]) -> Self:
        """Declare that the detector was run only on these images, so its silence elsewhere means nothing."""
        return replace(self, covers=Images(list(dict.fromkeys(ids))))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroundTruth(BoxTable):
    """Labelled objects. ``classes`` names every label, those without objects too.

    Attributes:
        crowd: (N,) bool: crowd or difficult, so neither missed nor counted when found.
        area: (N,) the area that decides an object's COCO size range, where it is not the box's.
    """

    crowd: Tensor
    area: Tensor | None = None

    def subset(self, ids: Iterable[ImageId]) -> Self:
        """The objects on the images with these ids. An id that is not here is an error."""
        return self.on(self.images.select(ids))


def split_by_image(image: Tensor, columns: Mapping[str, Tensor], size: int) -> list[dict[str, Tensor]]:
    """Cut columns, whose rows are sorted by (N,) ``image``, into one dict for each of ``size`` images."""
    if size <= 1:
        return [dict(columns)][:size]
    counts = torch.bincount(image, minlength=size).tolist()
    pieces = [column.split_with_sizes(counts) for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*pieces, strict=True)]
