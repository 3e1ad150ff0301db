"""Learn to fuse and re-rank the outputs of object detectors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from d2r.data.tables import Detections as Detections

# Names load on first use, so that `d2r --help` starts at once and fusing never loads Lightning.
_HOMES = {
    "Classes": "data.classes",
    "Detections": "data.tables",
    "Ensemble": "fusion.ensemble",
    "Feature": "pipeline.stage",
    "Fuser": "fusion.fuser",
    "FusionDataModule": "training.datamodule",
    "FusionModule": "training.module",
    "GroundTruth": "data.tables",
    "Images": "data.images",
    "InputError": "errors",
    "MeanAP": "evaluation.metric",
    "collect": "fusion.collect",
    "compare": "report.compare",
    "evaluate": "evaluation.evaluate",
    "fit": "training.fit",
    "read_detections": "io",
    "read_ids": "io",
    "read_images": "io",
    "read_truth": "io",
    "simulate": "data.simulate",
    "weighted_boxes_fusion": "fusion.drop_in",
    "write_detections": "io",
    "write_truth": "io",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'd2r' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"d2r.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
