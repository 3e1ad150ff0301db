"""The default method as one ONNX file, which is checked against the fuser before it is written."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from d2r.errors import InputError
from d2r.fusion.static import StaticFuser, class_indices
from d2r.io.atomic import replacing, require_replaceable
from d2r.pipeline.stage import forward_through

try:
    import onnx
    import onnxruntime

    from d2r.fusion.onnx_operators import OPSET, TRANSLATIONS
except ImportError as error:
    raise InputError(f"exporting needs {error.name}: install d2r with its `export` extra") from None

if TYPE_CHECKING:
    from d2r.fusion.fuser import Fuser

_PADDING = 2  # rows that always stay, since operators treat sizes of 0 and 1 apart
_COLUMNS = ("boxes", "scores", "labels", "source")
_OUTPUTS = (
    "fused_boxes",
    "fused_scores",
    "fused_labels",
    "index",
)  # ONNX lets no input and output share a name


def export(fuser: "Fuser", path: Path) -> None:
    require_replaceable(path)
    fuser = deepcopy(fuser).to("cpu", torch.float32).eval()
    defaults = {"image_size": torch.zeros(2), "present": torch.ones(len(fuser.sources), dtype=torch.bool)}
    model, scene = _OneImage(fuser).eval(), _scene(fuser)
    with _quietly():
        program = torch.onnx.export(
            model,
            (*scene.values(), *defaults.values()),
            input_names=[*scene, *defaults],
            output_names=_OUTPUTS,
            dynamic_shapes=[{0: "N"}] * len(scene) + [None] * len(defaults),
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v.numpy(), k) for k, v in defaults.items())
    _remove_traces(proto.graph)
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in _metadata(fuser).items()})
    onnx.checker.check_model(content := proto.SerializeToString())
    _check(content, fuser, scene)
    with replacing(path) as new:
        new.write_bytes(content)


class _OneImage(StaticFuser):
    """N rows in, and the fused boxes out, without padding. Unlike a batch, one image can drop rows."""

    def forward(  # type: ignore[override]
        self, boxes: Tensor, scores: Tensor, labels: Tensor, source: Tensor, size: Tensor, present: Tensor
    ) -> tuple[Tensor, ...]:
        boxes, scores, labels, source = (
            torch.cat([column.new_full((_PADDING, *column.shape[1:]), -1), column])
            for column in (boxes, scores, labels, source)
        )
        pool, labels = self.pool(boxes, scores, labels, source, present.unsqueeze(0), size.unsqueeze(0))
        *before, network = self.stages
        pool = forward_through(before, pool)
        assert pool.real is not None
        # The floor leaves about half of the boxes, and so a quarter of the dense search.
        rows = (pool.real | (pool.origin < _PADDING)).nonzero().view(-1)
        torch._check(rows.shape[0] >= _PADDING)
        pool = network(pool.take(rows).with_(image=torch.zeros_like(rows)))
        kept = pool.real & pool.candidate
        scores, order = torch.where(kept, pool.scores, -1).topk(kept.sum().item())  # ONNX's is stable
        rows = rows.index_select(0, order)
        return pool.clipped().index_select(0, order), scores, labels.index_select(0, rows), rows - _PADDING


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, which no user can act on."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


def _remove_traces(graph: Any) -> None:
    """The exporter notes a stack trace on each node, with the paths of this computer."""
    for part in (graph, *graph.node, *graph.value_info, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")


def _metadata(fuser: "Fuser") -> dict[str, Any]:
    labels = list(fuser.classes)
    ids = {source.name: class_indices(source, fuser.layout) for source in fuser.layout.detectors}
    return {
        "sources": fuser.sources,
        "classes": fuser.classes,
        "source_labels": {
            name: {id_: labels[at] for id_, at in own.items() if at >= 0} for name, own in ids.items()
        },
        "shape": fuser.layout.shape,
    }


def _scene(fuser: "Fuser", objects: int = 6, copies: int = 2) -> dict[str, Tensor]:
    """The ``_COLUMNS`` of a made-up image, with each detector's own scores and class ids."""
    layout, random = fuser.layout, torch.Generator().manual_seed(0)
    geometry, width = layout.geometry, len(layout.geometry.coordinates)
    anchor = 20.0 * torch.arange(1, width + 1)
    centres = geometry.decode(0.4 * torch.rand(objects, width, generator=random), anchor).repeat(copies, 1)
    parts = []
    for position, source in enumerate(layout.detectors):
        known = sorted((at, id_) for id_, at in class_indices(source, layout).items() if at >= 0)
        ids = torch.tensor([id_ for _, id_ in known[:2]] or [1, 2])
        low, high = source.score_deciles[len(source.score_deciles) // 2], source.score_deciles[-1]
        boxes = geometry.decode(0.04 * torch.randn(centres.shape, generator=random), centres)
        scores = low + (high - low) * torch.rand(len(boxes), generator=random)
        labels = ids[torch.arange(len(boxes)) % len(ids)]
        parts.append((boxes, scores, labels, torch.full_like(labels, position)))
    return dict(zip(_COLUMNS, map(torch.cat, zip(*parts, strict=True)), strict=True))


def _check(content: bytes, fuser: "Fuser", scene: dict[str, Tensor]) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    for size in (0, 1, len(scene["source"])):
        given = {name: column[:size] for name, column in scene.items()}
        outputs = session.run(None, {name: column.numpy() for name, column in given.items()})
        boxes, scores, labels, index = map(torch.from_numpy, outputs)
        fused = fuser(_as_results(fuser, given))[0]
        rows = fused["index"] + torch.searchsorted(given["source"], fused["source"])
        ours, theirs = index.argsort(), rows.argsort()
        if not (
            torch.equal(index[ours], rows[theirs])
            and torch.equal(labels[ours], fused["labels"][theirs])
            and torch.allclose(scores[ours], fused["scores"][theirs], 0, 1e-4)
            and torch.allclose(boxes[ours], fused["boxes"][theirs], 0, 0.01)
        ):
            raise InputError(f"the ONNX graph differs from the fuser on {size} boxes, so it was not written")


def _as_results(fuser: "Fuser", columns: dict[str, Tensor]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for position, source in enumerate(fuser.layout.detectors):
        result = {name: columns[name][columns["source"] == position] for name in _COLUMNS[:3]}
        found[source.name] = [
            result if source.labels or not source.names else result | {"names": fuser.classes}
        ]
    return found
