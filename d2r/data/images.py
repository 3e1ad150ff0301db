"""The list of images that boxes refer to, and how ids line up between two lists."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

ImageId = int | str


@dataclass(frozen=True, eq=False)
class Images:
    """Images by opaque id, with what is known of them.

    Attributes:
        ids: as they came, without repeats.
        files: each image's file name or relative path, where known.
        sizes: (I, 2) heights and widths, on the CPU. 0 is unknown.
        folder: where ``files`` are, if there are pixels.
    """

    ids: Sequence[ImageId]
    files: Sequence[str | None] | None = None
    sizes: Tensor | None = None
    folder: Path | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"Images({len(self):,})"

    def take(self, rows: Tensor) -> "Images":
        """The images at (K,) positions."""
        listed = rows.tolist()
        return replace(
            self,
            ids=[self.ids[row] for row in listed],
            files=None if self.files is None else [self.files[row] for row in listed],
            sizes=None if self.sizes is None else self.sizes[rows.cpu()],
        )

    def locate(self, other: "Images") -> Tensor:
        """(len(other),) the position here of each of ``other``'s images; -1 for one that is not here."""
        if other.ids is self.ids:
            return torch.arange(len(self), device="cpu")
        rows = {_key(name): row for row, name in enumerate(self.ids)}
        return torch.tensor([rows.get(_key(name), -1) for name in other.ids], dtype=torch.int64, device="cpu")

    def select(self, ids: Iterable[ImageId]) -> "Images":
        """The images with these ids, in that order. An id that is not here is an error."""
        from d2r.errors import InputError

        wanted = Images(list(dict.fromkeys(ids)))
        rows = self.locate(wanted)
        if (rows < 0).any():
            raise InputError(f"image {wanted.ids[int(rows.argmin())]!r} is not among the known images")
        return self.take(rows)

    def described_by(self, other: "Images") -> "Images":
        """These images and ids, with the files, folder and missing sizes that ``other`` knows."""
        rows = other.locate(self)
        sizes = self.sizes
        if other.sizes is not None and len(other):
            known = other.sizes[rows] * (rows >= 0)[:, None]
            sizes = known if sizes is None else torch.where(sizes > 0, sizes, known)
        if other.files is None:
            return replace(self, sizes=sizes)
        files = [other.files[row] if row >= 0 else None for row in rows.tolist()]
        return Images(self.ids, files, sizes, other.folder)


def union(lists: Sequence[Images]) -> Images:
    """Every image of any list, once, under the id that it first came with."""
    merged = lists[0]
    for images in lists[1:]:
        new = (merged.locate(images) < 0).nonzero()[:, 0].tolist()
        if new:
            merged = Images([*merged.ids, *(images.ids[row] for row in new)])
    for images in lists:
        merged = merged.described_by(images)
    return merged


def _key(name: ImageId) -> ImageId:
    return int(name) if isinstance(name, str) and name.isdecimal() else name
