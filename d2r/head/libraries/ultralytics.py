"""ultralytics' models: a ``YOLO``, its ``predict`` or ``track``, or a ``partial`` of any of them."""

from functools import partial
from inspect import ismethod
from typing import Any

import numpy as np
import torch

from d2r.errors import InputError
from d2r.head.images import Image, as_bgr

_STRIDE = 32
# The floor of its own validation. A mask is as large as the image, so those models get Mask R-CNN's.
_MIN_SCORE, _MIN_SCORE_WITH_MASKS = 0.001, 0.05


def accepts(detector: Any) -> bool:
    return hasattr(type(_model(detector)), "task_map")


def can_scale(detector: Any) -> bool:
    return isinstance(_model(detector).model, torch.nn.Module)  # an exported model has its size built in


def gives_rotated_boxes(detector: Any) -> bool:
    return accepts(detector) and _model(detector).task == "obb"


def run(detector: Any, images: list[Image], scale: float) -> list[Any]:
    model = _model(detector)
    if model.task not in ("detect", "segment", "pose", "obb"):
        raise InputError(f"an ultralytics model for the task {model.task!r} gives no boxes")
    floor = _MIN_SCORE_WITH_MASKS if model.task == "segment" else _MIN_SCORE
    options = {"conf": model.overrides.get("conf") or floor, "verbose": False}
    options |= detector.keywords if isinstance(detector, partial) else {}
    if scale != 1:
        size = options.get("imgsz") or model.overrides.get("imgsz") or 640
        options["imgsz"] = [_STRIDE * max(round(side * scale / _STRIDE), 1) for side in np.resize(size, 2)]
    # It would take a tensor as already resized to the network's input.
    return detector([as_bgr(image) for image in images], **options)


def _model(detector: Any) -> Any:
    function = detector.func if isinstance(detector, partial) else detector
    return function.__self__ if ismethod(function) else function
