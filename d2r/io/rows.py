"""What every reader returns: columns as the file has them, before options and checks."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from d2r.data.classes import Classes
from d2r.data.images import Images

Array = NDArray[Any]
Value = TypeVar("Value", bound=Hashable)


@dataclass(kw_only=True)
class Rows:
    """One row a box, in file order.

    Attributes:
        boxes: (N, 4) float64, in ``box_format``.
        image: (N,) int64 positions in ``images``.
        labels: (N,) int64.
        where: names a row's file and record, for messages.
        normalized: whether coordinates are fractions of the image's size.
        one_based: whether they count pixels from 1, inclusively, as VOC does.
    """

    boxes: Array
    image: Array
    images: Images
    labels: Array
    classes: Classes
    where: Callable[[int], str]
    scores: Array | None = None
    crowd: Array | None = None
    area: Array | None = None
    extras: dict[str, Array] = field(default_factory=dict)
    box_format: str = "xyxy"
    normalized: bool = False
    one_based: bool = False


class Numbering(dict[Any, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: Any) -> int:
        self[key] = len(self)
        return self[key]

    def encode(self, values: Iterable[Any]) -> Array:
        return np.fromiter(map(self.__getitem__, values), np.int64)


def factorize(values: Iterable[Value]) -> tuple[Array, list[Value]]:
    """(N,) codes, and the distinct values in the order that they first come."""
    numbering = Numbering()
    return numbering.encode(values), list(numbering)


def name_labels(codes: Array, names: Sequence[str]) -> tuple[Array, Classes]:
    """Labels for (N,) positions in a list of class names."""
    classes = Classes.from_names(names)
    labels = {name: label for label, name in classes.names.items()}
    return np.array([labels[name] for name in names], dtype=np.int64)[codes], classes
