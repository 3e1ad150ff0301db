"""What all backbones share: a frozen, pretrained network that turns images into feature maps."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize, pad

from d2r.errors import InputError

MODES = ("roi", "crop")

_CROPS_A_BATCH = 16


class Backbone(nn.Module):
    """Subclasses give ``load``, ``forward`` and ``embed``. Boxes are ``xyxy`` shares of the image.

    Args:
        mode: ``roi`` passes over the image once, and pools its feature maps in each box. ``crop`` warps each
            box and reads the penultimate layer, as the paper does.
        size: in ``roi``, the image is scaled to about this squared; in ``crop``, the side of a crop.

    Attributes:
        mean, spread: (3, 1, 1) what the network expects of its input; ImageNet's until ``load`` says more.
        stride: the pixels that a cell of the coarsest map spans.
        pooled_maps: how many of the last maps describe a box.
    """

    mean: Tensor
    spread: Tensor
    stride: int
    pooled_maps: int

    def __init__(self, mode: str, size: int) -> None:
        super().__init__()
        if mode not in MODES:
            raise InputError(f"unknown mode {mode!r} for CNN features; the modes are {list(MODES)}")
        self.mode, self.size = mode, size
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("spread", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def train(self, mode: bool = True) -> "Backbone":
        """Stay in evaluation mode, so that training a ranker never moves the batch statistics."""
        return super().train(False)

    def load(self, name: str) -> None:
        """Get the pretrained weights."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> list[Tensor]:
        """(B, 3, H, W) normalised images -> some (B, C, h, w) maps, the finest and earliest first."""
        raise NotImplementedError

    def embed(self, crops: Tensor) -> Tensor:
        """(B, 3, S, S) normalised crops -> (B, D)."""
        raise NotImplementedError

    @torch.no_grad()
    def maps(self, images: Sequence[Tensor]) -> list[list[Tensor]]:
        """The (1, C, h, w) maps of each (3, H, W) image from 0 to 1. Those of one shape are one batch."""
        scaled = [self._scaled(image) for image in images]
        found: dict[int, list[Tensor]] = {}
        for batch in batches_of_equals([image.shape for image in scaled], len(scaled)):
            grids = self(self._normalised(torch.cat([scaled[index] for index in batch])))
            found |= {index: [grid[row, None] for grid in grids] for row, index in enumerate(batch)}
        return [found[index] for index in range(len(images))]

    def describe(self, maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """An image's maps and (N, 4) boxes, N above 0 -> (N, D)."""
        grids = [grid.to(boxes, memory_format=torch.contiguous_format) for grid in maps[-self.pooled_maps :]]
        return torch.cat([_roi_descriptors(grid, boxes) for grid in grids], 1)

    @torch.no_grad()
    def describe_crops(self, image: Tensor, boxes: Tensor) -> Tensor:
        """A (3, H, W) image from 0 to 1 and (N, 4) boxes, N above 0 -> (N, D)."""
        image, side = self._normalised(image.to(self.mean)[None]), self.size
        crops = (_roi_align(image, some, side, samples=0) for some in boxes.split(_CROPS_A_BATCH))
        return _root_normalised(torch.cat([self.embed(crop) for crop in crops]).to(boxes))

    def _scaled(self, image: Tensor) -> Tensor:
        height, width = image.shape[1:]
        scale = min(self.size / (height * width) ** 0.5, 4 * self.size / max(height, width))
        # Whole strides, so that a map spans the image exactly.
        sides = [self.stride * max(3, round(side * scale / self.stride)) for side in (height, width)]
        return interpolate(image.to(self.mean)[None], sides, mode="bilinear", antialias=True)

    def _normalised(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.spread


def batches_of_equals(keys: Sequence[Hashable], most: int) -> list[list[int]]:
    """The positions in ``keys``, in batches of at most ``most`` that have the same key."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return [group[start : start + most] for group in groups.values() for start in range(0, len(group), most)]


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in it, at two or three times the speed. Emulating it is slow."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities: dict[str, bool] = getattr(
        torch.cpu, "get_capabilities", dict
    )()  # an older torch cannot tell
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16"))


def _roi_descriptors(grid: Tensor, boxes: Tensor) -> Tensor:
    """(N, 3 C): what a map holds in each box, and how its halves differ, which shows a misplaced box."""
    cells = _roi_align(grid.contiguous(), boxes, 2, samples=2)
    a, b, c, d = _root_normalised(cells.flatten(1)).view(len(boxes), -1, 4).unbind(2)
    return torch.cat([_root_normalised(cells.mean((2, 3))), (a + c - b - d) / 2, (a + b - c - d) / 2], 1)


def _root_normalised(activations: Tensor) -> Tensor:
    """(N, D) square roots at unit length, so that neither a few channels nor the contrast dominate."""
    return normalize(activations.sign() * activations.abs().sqrt())


def _roi_align(grid: Tensor, boxes: Tensor, cells: int, samples: int) -> Tensor:
    """A (1, C, h, w) map and (N, 4) boxes from 0 to 1 -> (N, C, cells, cells).

    In a fit's deterministic mode on a GPU, ``torchvision.ops.roi_align`` would compile a slow form for the
    sake of its gradient. The kernel's forward pass is deterministic, and no gradient is needed.
    """
    import torchvision  # noqa: F401 (registers the kernel)

    regions = pad(boxes * boxes.new_tensor(grid.shape[:1:-1]).repeat(2), (1, 0))  # all of image 0
    return torch.ops.torchvision.roi_align(grid, regions, 1.0, cells, cells, samples, True)
