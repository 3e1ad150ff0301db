"""Images whose pixels are tensors, not files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from d2r.data.images import Images


@dataclass(frozen=True, eq=False, repr=False)
class InMemoryImages(Images):
    """``Images`` with a (3, H, W) tensor for each."""

    pixels: Sequence[Tensor] = ()

    def take(self, rows: Tensor) -> "InMemoryImages":
        part = super().take(rows)
        assert isinstance(part, InMemoryImages)
        return replace(part, pixels=[self.pixels[row] for row in rows.tolist()])
