"""Images as users have them, in the two forms that the head passes on."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from d2r.data.images import is_channels_first
from d2r.errors import InputError
from d2r.features.pixels import decode, load

Image = Tensor | np.ndarray
"""The user's own (C, H, W) tensor, untouched, or an (H, W, 3) RGB array, so that bytes stay bytes until a
detector needs floats."""

AnyImage = Image | PIL.Image.Image | str | PathLike[str]
AnyImages = AnyImage | Iterable[AnyImage]


def image_list(images: AnyImages) -> list[Image]:
    """From one image, a batch or a list. Files are decoded, and turned as their EXIF says."""
    if not isinstance(images, Iterable) or isinstance(images, str) or getattr(images, "ndim", 4) < 4:
        return [_image(images)]
    return [_image(image) for image in images]


def size_of(image: Image) -> tuple[int, int]:
    """Height and width."""
    height, width = image.shape[1:] if isinstance(image, Tensor) else image.shape[:2]
    return height, width


def crop(image: Image, x1: int, y1: int, x2: int, y2: int) -> Image:
    return image[:, y1:y2, x1:x2] if isinstance(image, Tensor) else image[y1:y2, x1:x2]


def channels_first(image: Image) -> Tensor:
    """(C, H, W) with the same values."""
    if isinstance(image, Tensor):
        return image
    return torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1)


def as_tensor(image: Image) -> Tensor:
    """A tensor as it came; an array as (3, H, W) from 0 to 1."""
    return image if isinstance(image, Tensor) else load(channels_first(image)).contiguous()


def as_bgr(image: Image) -> np.ndarray:
    """(H, W, 3) uint8, as OpenCV has it."""
    import cv2  # only ultralytics is given these, and it brings OpenCV, which is ten times as quick as NumPy

    if isinstance(image, Tensor) or image.dtype != np.uint8:
        pixels = channels_first(image)
        if pixels.dtype != torch.uint8 or len(pixels) != 3:
            pixels = (255 * load(pixels)).round_().clamp_(0, 255).byte()
        image = pixels.permute(1, 2, 0).contiguous().cpu().numpy()
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR)


def _image(image: Any) -> Image:
    if isinstance(image, str | PathLike | PIL.Image.Image):
        image = decode(image if isinstance(image, PIL.Image.Image) else Path(image)).permute(1, 2, 0).numpy()
    if isinstance(image, Tensor):
        if not is_channels_first(image):
            raise InputError(f"an image tensor must be (channels, height, width), not {tuple(image.shape)}")
        return image
    if not isinstance(image, np.ndarray):
        kind = type(image).__name__
        raise InputError(f"an image must be a path, a PIL image, a NumPy array or a tensor, not {kind}")
    array = image[..., None] if image.ndim == 2 else image
    if array.ndim != 3 or array.shape[2] not in (1, 3, 4) or not array.size:
        raise InputError(f"an image array must be (height, width, 3) in RGB order, not {image.shape}")
    array = array / np.float32(65535) if array.dtype == np.uint16 else array
    return np.ascontiguousarray(array.repeat(3, 2) if array.shape[2] == 1 else array[..., :3])
