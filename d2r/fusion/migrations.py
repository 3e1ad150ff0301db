"""Bring the description and tensors of an older saved fuser up to the present format, a version a step."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from d2r.errors import InputError

FORMAT_VERSION = 2

Description = dict[str, Any]
State = dict[str, Tensor]


def migrate(description: Description, state: Mapping[str, Tensor]) -> tuple[Description, State]:
    """The same fuser in the present format. The arguments are not changed."""
    description, state = deepcopy(description), dict(state)
    while description["format"] != FORMAT_VERSION:
        _STEPS[description["format"]](description, state)
        description["format"] += 1
    for index, stage in enumerate(description["stages"]):
        if stage["part"] == "neighbour-net":  # these two are optional, and by default change nothing
            state.setdefault(f"stages.{index}.grid._extra_state", torch.tensor(0, device="cpu"))
            state.setdefault(f"stages.{index}.recalibration.slopes", torch.ones(10, device="cpu"))
    return description, state


def _from_format_1(description: Description, state: State) -> None:
    layout, class_names = description["layout"], description.pop("class_names")
    for source in (*layout["detectors"], *layout["proposals"]):
        source["names"] = class_names.get(source["name"], {})
    description["gains"] = {}
    _require_intact_end(description, state)
    for index, stage in reversed(list(enumerate(description["stages"]))):
        # These cut each detector's boxes to limits that were learned from the fit images.
        if stage["part"] == "trim" or (stage["part"] == "k-best" and stage["settings"]["k"] is None):
            _remove_stage(description, state, index)
        elif stage["part"] == "k-best":
            del state[f"stages.{index}.kept"]
        elif stage["part"] == "linear":
            del state[f"stages.{index}.probe"]
        elif stage["part"] == "cnn":
            stage["settings"]["dense"] = False


def _require_intact_end(description: Description, state: State) -> None:
    """Format 1 has no checksum, but its file ends in the calibration's flags, which the layout repeats."""
    deciles = [source["score_deciles"] for source in description["layout"]["detectors"]]
    probabilities = [scores[0] >= 0 and scores[-1] <= 1 for scores in deciles]
    for index, stage in enumerate(description["stages"]):
        name = {"calibrate": "logit", "wbf": "calibrate.logit", "weighted-nms": "calibrate.logit"}.get(
            str(stage["part"])
        )
        if name and state[f"stages.{index}.{name}"].tolist() != probabilities:
            raise InputError("is damaged: its tensors contradict its description")


def _remove_stage(description: Description, state: State, removed: int) -> None:
    del description["stages"][removed]
    tensors = {name: state.pop(name) for name in list(state) if name.startswith("stages.")}
    for name, tensor in tensors.items():
        _, index, rest = name.split(".", 2)
        if int(index) != removed:
            state[f"stages.{int(index) - (int(index) > removed)}.{rest}"] = tensor


_STEPS: dict[int, Callable[[Description, State], None]] = {1: _from_format_1}
