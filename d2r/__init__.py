"""Learn to fuse and re-rank the outputs of object detectors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from d2r.data.classes import Classes as Classes
    from d2r.data.images import Images as Images
    from d2r.data.simulate import simulate as simulate
    from d2r.data.tables import Detections as Detections
    from d2r.data.tables import GroundTruth as GroundTruth
    from d2r.errors import InputError as InputError
    from d2r.evaluation.diagnosis import diagnose as diagnose
    from d2r.evaluation.evaluate import evaluate as evaluate
    from d2r.evaluation.evaluate import maximal_map as maximal_map
    from d2r.evaluation.metric import MeanAP as MeanAP
    from d2r.evaluation.protocol import Protocol as Protocol
    from d2r.fusion.drop_in import weighted_boxes_fusion as weighted_boxes_fusion
    from d2r.fusion.fuser import Fuser as Fuser
    from d2r.fusion.head.collect import collect as collect
    from d2r.fusion.head.ensemble import Ensemble as Ensemble
    from d2r.fusion.head.transformers_detector import TransformersDetector as TransformersDetector
    from d2r.fusion.head.views import View as View
    from d2r.fusion.importance import feature_importance as feature_importance
    from d2r.io import read_detections as read_detections
    from d2r.io import read_ids as read_ids
    from d2r.io import read_images as read_images
    from d2r.io import read_proposals as read_proposals
    from d2r.io import read_truth as read_truth
    from d2r.io import stream_detections as stream_detections
    from d2r.io import write_batches as write_batches
    from d2r.io import write_detections as write_detections
    from d2r.io import write_truth as write_truth
    from d2r.pipeline.layout import Layout as Layout
    from d2r.pipeline.pool import Pool as Pool
    from d2r.pipeline.stage import Feature as Feature
    from d2r.report.compare import compare as compare
    from d2r.training.datamodule import FusionDataModule as FusionDataModule
    from d2r.training.fit import fit as fit
    from d2r.training.module import FusionModule as FusionModule

# Names load on first use, so that `d2r --help` starts at once and fusing never loads Lightning.
_HOMES = {
    "Classes": "data.classes",
    "Detections": "data.tables",
    "Ensemble": "fusion.head.ensemble",
    "Feature": "pipeline.stage",
    "Fuser": "fusion.fuser",
    "FusionDataModule": "training.datamodule",
    "FusionModule": "training.module",
    "GroundTruth": "data.tables",
    "Images": "data.images",
    "InputError": "errors",
    "Layout": "pipeline.layout",
    "MeanAP": "evaluation.metric",
    "Pool": "pipeline.pool",
    "Protocol": "evaluation.protocol",
    "TransformersDetector": "fusion.head.transformers_detector",
    "View": "fusion.head.views",
    "collect": "fusion.head.collect",
    "compare": "report.compare",
    "diagnose": "evaluation.diagnosis",
    "evaluate": "evaluation.evaluate",
    "feature_importance": "fusion.importance",
    "fit": "training.fit",
    "maximal_map": "evaluation.evaluate",
    "read_detections": "io",
    "read_ids": "io",
    "read_images": "io",
    "read_proposals": "io",
    "read_truth": "io",
    "simulate": "data.simulate",
    "stream_detections": "io",
    "weighted_boxes_fusion": "fusion.drop_in",
    "write_batches": "io",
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
