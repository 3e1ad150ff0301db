"""The options that say how to read a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike

from d2r.data.classes import ClassMap
from d2r.data.images import Images
from d2r.errors import InputError

AnyPath = str | PathLike[str]

CHOICES = {
    "format": ("coco", "voc", "yolo", "text", "csv", "parquet", "kaggle"),
    "box_format": ("xyxy", "xywh", "cxcywh", "yxyx"),
    "image_ids": ("names", "numbers"),
    "unlabelled": ("empty", "skip"),
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The keywords of ``read_detections``, ``read_truth`` and ``stream_detections``.

    Attributes:
        format: where it does not follow from the path.
        images: supplies sizes, file names and pixels.
        box_format: what the four numbers are, if not what the format or the column names say.
        normalized: whether coordinates are fractions of the image's size. By default only YOLO's are.
        class_offset: added to every class id, before ``names`` and ``class_map``.
        names: names for class ids that the file does not name: a list, a mapping, ``data.yaml``, a file
            with a name on each line, or ``coco80``, ``coco91`` or ``voc``.
        class_map: from class ids or names to the ground truth's; ``None`` leaves a class out. Also a YAML
            or JSON file, ``old:new,old:new``, ``coco80-to-91`` or ``coco91-to-80``.
        fields: the order of the values in a ``PredictionString``, a text line or a table without a header.
        columns: a table's column for each field, where it has an unusual name: ``{"score": "p"}``.
        image_ids: ``names`` if whole-number ids are file names, ``numbers`` if file names are ids.
        score: the score of every box, for a file without scores.
        unlabelled: whether the ``images`` that ground truth does not mention are ``empty``, or to ``skip``.
        skip_unlisted: leave out normalised boxes on images outside ``images``, instead of refusing them.
    """

    format: str | None = None
    images: Images | None = None
    box_format: str | None = None
    normalized: bool | None = None
    class_offset: int = 0
    names: AnyPath | Sequence[str] | Mapping[int, str] | None = None
    class_map: AnyPath | ClassMap | None = None
    fields: str | Sequence[str] | None = None
    columns: Mapping[str, str] | None = None
    image_ids: str | None = None
    score: float | None = None
    unlabelled: str | None = None
    skip_unlisted: bool = False

    def __post_init__(self) -> None:
        for name in CHOICES:
            check_choice(name, getattr(self, name))


def check_choice(name: str, value: str | None) -> None:
    if value is not None and value not in CHOICES[name]:
        raise InputError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}")
