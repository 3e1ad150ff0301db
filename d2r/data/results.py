"""One dict of tensors an image, as torchvision has them."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from d2r.data.classes import Classes


class Result(dict[str, Any]):
    """An image's dict that knows the ``classes`` of its labels.

    They are an attribute and not an item, so code that takes every value for a tensor still works.
    """

    __slots__ = ("classes",)
    classes: Classes

    @property
    def names(self) -> Mapping[int, str]:
        """The name of each label."""
        return self.classes.names

    def copy(self) -> "Result":
        return self | {}

    def __or__(self, other: Any) -> Any:
        joined = Result({**self, **other})
        if hasattr(self, "classes"):
            joined.classes = self.classes
        return joined

    def __reduce__(self) -> tuple[Any, ...]:
        """As a state dict is pickled, so that ``torch.load`` takes it with ``weights_only``."""
        state = {"classes": vars(self.classes)} if hasattr(self, "classes") else None
        return OrderedDict, (), state, None, iter(self.items())


def split_by_image(
    image: Tensor, columns: Mapping[str, Tensor], size: int, classes: Classes | None = None
) -> list[dict[str, Any]]:
    """Cut columns, whose rows are sorted by (N,) ``image``, into one dict for each of ``size`` images."""
    rows: Any = [columns][:size]
    if size > 1:
        counts = torch.bincount(image, minlength=size).tolist()
        # Twice as quick as a split into tracked views, and as safe while the columns are left alone.
        pieces = [column.unsafe_split_with_sizes(counts) for column in columns.values()]
        rows = map(zip, repeat(list(columns)), zip(*pieces, strict=True))
    if classes is None or not (classes.names or classes.given or classes.from_one):
        return list(map(dict, rows))
    results: list[Any] = list(map(Result, rows))
    for result in results:
        result.classes = classes
    return results
