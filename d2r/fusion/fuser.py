"""The fuser: named detections in, one fused list out.

A call goes ``batch`` (any input as rows), ``intake`` (rows as a checked pool), the stages, ``selection``, and
``output`` (back in the input's form).
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn

from d2r.data.device import moves_to_working_device, without_autocast
from d2r.data.images import Images
from d2r.errors import InputError
from d2r.evaluation.protocol import Protocol
from d2r.fusion import dropped, file
from d2r.fusion.batch import Batch
from d2r.fusion.description import describe, restore
from d2r.fusion.intake import BOXES_A_THREAD, Chunk, Intake, Mode
from d2r.fusion.operating_points import OperatingPoint, OperatingPoints, probability_at, reaches
from d2r.fusion.output import as_given
from d2r.fusion.selection import MinScore, Selection
from d2r.fusion.static import StaticFuser
from d2r.fusion.uncovered import Fallback, covered
from d2r.geometry import CUBOID
from d2r.ops.cores import on_threads, threads_for
from d2r.pipeline.layout import Layout, Source, check_source_names
from d2r.pipeline.pool import Pool
from d2r.pipeline.stage import Stage, forward_through
from d2r.rankers.methods import stages_of

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("d2r")


class Fuser(nn.Module):
    """A sequence of stages. Make one with ``d2r.fit``, ``Fuser.general`` or ``Fuser.load``.

    Attributes:
        sources: the names that a call needs. An output's ``source`` is a position in this list, which any
            detectors that the call adds continue.
        held_out: the mAP of each detector, and of ``"fused"``, on the ``held_out_images`` kept from the fit.
        gains: by detector, the 95% interval of what fusing gains there.
    """

    def __init__(self, layout: Layout, stages: Sequence[Stage]) -> None:
        super().__init__()
        self.layout = layout
        self.sources = [source.name for source in (*layout.detectors, *layout.proposals)]
        self.held_out: dict[str, float] = {}
        self.held_out_images = 0
        self.gains: dict[str, tuple[float, float]] = {}
        self.operating_points = OperatingPoints(layout.protocol)
        for stage in stages:
            layout = stage.build(layout)
        self.stages = cast(Sequence[Stage], nn.ModuleList(stages))
        self._is_general = all(stage.general for stage in stages) and not layout.proposals
        self._fallback = Fallback(self.layout)
        self._added: set[str] = set()
        self._inverted: set[str] = set()
        # Looking these up on every call would cost as much as many operators.
        self._weights = [module._parameters for module in self.modules() if module._parameters]
        self._catalogue, self._geometry = self.layout.catalogue(), self.layout.geometry

    @classmethod
    def general(cls, sources: Iterable[str], shape: str = "aligned") -> Self:
        """The default method as shipped, for detectors that give probabilities, with any classes."""
        check_source_names(names := sources if isinstance(sources, str) else list(dict.fromkeys(sources)))
        layout = Layout(
            tuple(map(Source.unseen, names)), (), {}, Protocol.named("coco"), listed=False, shape=shape
        )
        with torch.random.fork_rng(devices=[]):
            return cls(layout, stages_of("net", {})).requires_grad_(False).eval()

    @property
    def classes(self) -> dict[int, str]:
        """The name of each output label that the fit saw. An output also names any others."""
        return self.layout.classes | self.layout.others

    @property
    def iou_thresholds(self) -> Sequence[float]:
        """The IoUs between which a call can ask for the probability; none for most methods."""
        return getattr(self.stages[-1], "thresholds", ()) if self.stages else ()

    def forward(
        self,
        found: Mapping[str, Any],
        *,
        images: Images | Sequence[Tensor] | Tensor | None = None,
        image_sizes: Tensor | Sequence[Sequence[int]] | None = None,
        min_score: MinScore = None,
        max_detections: int | None = None,
        iou: float | None = None,
        refine: bool = True,
    ) -> Any:
        """Fuse the sources' boxes. Each image's boxes come back best first.

        Args:
            found: by source name, ``Detections`` or a list with one result an image; or a list of K of
                either, from K replicates. ``None``, for a source or for one of its results, says that the
                detector was not run.
            images: a (3, H, W) tensor an image, or ``Images``, which also choose what to fuse of tables.
            image_sizes: (I, 2) heights and widths. Where sizes are known, boxes are clipped.
            min_score: leave out boxes scored below this. It may be a dict by class label or name, in which
                ``None`` stands for all other classes.
            max_detections: keep at most this many boxes an image.
            iou: score by the probability of a true positive at this IoU.
            refine: false returns each box where its detector put it, so that its mask still fits.

        Returns:
            ``Detections`` for ``Detections``, else a dict an image, with ``boxes``, ``scores``, ``labels``,
            ``source``, ``index`` and the inputs' other fields, and class names in its attribute ``names``.
        """
        selection = Selection(min_score, max_detections, 1 if min_score is None else self._highest_score())
        self._check_iou(iou)
        intake = self._intake(found, images, image_sizes)
        batch = intake.batch
        tracked = self._may_need_gradients(batch)
        # Other stages may be a user's own, and a GPU's stream belongs to the calling thread.
        shared_out = self._is_general and not tracked and batch.held_on.type == "cpu"
        threads = threads_for(min(batch.boxes // BOXES_A_THREAD, batch.count)) if shared_out else 1
        # Inference mode makes every operator call cheaper.
        mode = nullcontext if tracked else torch.inference_mode
        fuse = partial(self._fuse, intake, selection, iou, refine, mode)
        with without_autocast(batch.device), dropped.summed():
            parts = on_threads(fuse, intake.chunks(threads, mode), threads)
        if len(parts) > 1:
            parts = [{name: torch.cat([part.pop(name) for part in parts]) for name in list(parts[0])}]
        return as_given(parts[0], intake.catalogue.classes, batch, intake.detectors)

    def stream(self, batches: Iterable[Mapping[str, Any]], **options: Any) -> Iterator[Any]:
        """Fuse batch after batch, holding one at a time."""
        for found in batches:
            yield self(found, **options)

    def pool(
        self,
        found: Mapping[str, Any],
        images: Images | Sequence[Tensor] | None = None,
        image_sizes: Tensor | Sequence[Sequence[int]] | None = None,
    ) -> tuple[Pool, Pool, Images | None]:
        """What the first stage gets of the covered classes, the rows it came from, and tables' images."""
        intake = self._intake(found, images, image_sizes)
        rows = intake.batch.rows(range(intake.batch.count))
        return covered(intake.pool(rows), len(self.layout.classes)), rows, intake.batch.images

    def check_names(self, names: Collection[str]) -> list[str]:
        """Refuse names that a call cannot have, and return those of the detectors that it adds."""
        missing = [name for name in self.sources if name not in names]
        if not missing and len(names) == len(self.sources):
            return []
        added = [name for name in names if name not in self.sources]
        if missing:
            unknown = f"; unknown {added}" if added else ""
            raise InputError(f"the fuser expects the sources {self.sources}: missing {missing}{unknown}")
        if not self._is_general:
            raise InputError(f"this fuser takes only the sources {self.sources}; refit it to add {added}")
        check_source_names([*self.sources, *added])
        if self.layout.classes and not self._added.issuperset(added):
            self._added.update(added)
            log.warning("the fit has not seen %s; a refit with it would do better", ", ".join(added))
        return added

    def threshold(
        self,
        precision: float | None = None,
        iou: float | None = None,
        *,
        recall: float | None = None,
        beta: float | None = None,
        per_class: bool = False,
    ) -> OperatingPoint:
        """The ``min_score`` for a precision, a recall or the best F-beta, and what it gives.

        A box counts as right at ``iou``, by default the protocol's lowest threshold. Give the call the same
        ``iou``, if it is within ``iou_thresholds``.
        """
        return self.operating_points.threshold(precision, iou, recall=recall, beta=beta, per_class=per_class)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all."""
        file.write(Path(path), describe(self), self.state_dict())

    def export(self, path: str | PathLike[str]) -> None:
        """Write one ONNX file that fuses one image. It is checked against this fuser first."""
        from d2r.fusion.export import export  # needs the `export` extra

        export(self, Path(path))

    def static(self) -> StaticFuser:
        """A copy for padded tensors, which ``torch.export``, ``torch.compile`` and CUDA graphs take whole."""
        return StaticFuser(self)

    @classmethod
    def load(cls, path: str | PathLike[str], parts: Iterable[Any] = ()) -> Self:
        """Read a saved fuser onto the CPU. ``parts`` are your own features and losses, if it has any."""
        with file.reading(Path(path)) as saved:
            return restore(cls, *saved, parts)

    @classmethod
    def from_checkpoint(
        cls, checkpoint: str | PathLike[str] | Mapping[str, Any], parts: Iterable[Any] = ()
    ) -> Self:
        """The fuser in a checkpoint of a ``FusionModule``. Like ``load``, it runs no code from the file."""
        with file.reading_checkpoint(checkpoint) as saved:
            return restore(cls, *saved, parts)

    def describe(self) -> dict[str, Any]:
        """Everything but the tensors, as plain data."""
        return describe(self)

    def summary(self) -> str:
        """The held-out mAP of each detector and of the fused boxes, and the threshold with the best F1."""
        width = max(map(len, self.held_out), default=0)
        heading = f"mAP on {self.held_out_images:,} held-out images ({self.layout.protocol}):"
        lines = [heading if self.held_out else "No labelled images were held out, so there is no mAP."]
        for name, score in self.held_out.items():
            lines.append(f"  {name:<{width}}  {100 * score:6.2f}")
            if name in self.gains:
                low, high = self.gains[name]
                lines[-1] += f"  fusing gains {100 * low:+.2f} to {100 * high:+.2f} (95% interval)"
        return "\n".join([*lines, self.operating_points.summary()]).rstrip()

    def to_pandas(self) -> "pd.DataFrame":
        """The held-out mAP of each detector and of the fused boxes."""
        import pandas as pd

        return pd.Series(self.held_out, name="held-out mAP", dtype=float).rename_axis("source").to_frame()

    def __repr__(self) -> str:
        stages = " > ".join(stage.part for stage in self.stages)
        return f"Fuser({self.sources}, {len(self.classes)} classes, {self.layout.protocol.name}: {stages})"

    def _repr_html_(self) -> str:
        from html import escape

        return f"<p>{escape(repr(self))}</p>{self.to_pandas().to_html()}"

    def _highest_score(self) -> float:
        if self._is_general or self.iou_thresholds:
            return 1
        return max(10, *(source.score_deciles[-1] for source in self.layout.detectors))  # margins

    def _check_iou(self, iou: float | None) -> None:
        if iou is not None and not reaches(known := self.iou_thresholds, iou):
            if not known:
                raise InputError("only the net method gives the probability at a chosen IoU")
            raise InputError(f"this fuser knows IoU {known[0]:g} to {known[-1]:g}; fit with iou={iou:g}")

    def _intake(self, found: Mapping[str, Any], images: Any, sizes: Any) -> Intake:
        if not isinstance(found, Mapping):
            raise InputError(f"give a dict with the sources {self.sources}, not {type(found).__name__}")
        layout, like = self.layout, self.operating_points.scores
        added = [
            Source.unseen(name, 0 if self._catalogue.numbered else None) for name in self.check_names(found)
        ]
        sources = [*layout.detectors, *added, *layout.proposals]
        proposals = range(len(sources) - len(layout.proposals), len(sources))
        batch = Batch.of(
            found, [source.name for source in sources], proposals, images, sizes, like.device, self._geometry
        )
        return Intake(batch, sources, len(proposals), self._catalogue, like.dtype, self._inverted)

    def _fuse(
        self, intake: Intake, selection: Selection, iou: float | None, refine: bool, mode: Mode, chunk: Chunk
    ) -> dict[str, Tensor]:
        """The output columns of one chunk. They are gathered outside ``mode``, to be ordinary tensors."""
        first, rows, given, catalogue = chunk
        with mode():
            pool = self._run(given, iou)
            if refine and self._geometry is CUBOID:
                pool = pool.with_(boxes=intake.headed(pool, given, rows))
            kept = selection.rows(pool, catalogue.classes)
        image, origin = pool.image.index_select(0, kept), pool.origin.index_select(0, kept)
        boxes = pool.boxes[kept] if refine else rows.boxes[origin].to(pool.boxes.dtype)
        labels = catalogue.labels.to(image.device)
        return {
            "boxes": boxes
            if pool.sizes is None
            else pool.geometry.clip(boxes, pool.sizes.index_select(0, image)),
            "scores": pool.scores.index_select(0, kept),
            "labels": labels.index_select(0, pool.labels.index_select(0, kept)),
            "source": rows.source.index_select(0, origin),
            "index": rows.origin.index_select(0, origin),
            "image": image + first if first else image,
        }

    def _run(self, pool: Pool, iou: float | None) -> Pool:
        def scored(stages: Sequence[Stage], part: Pool) -> Pool:
            part = forward_through(stages, part) if len(part) else part
            if iou is None or not len(part):
                return part
            return part.with_(scores=probability_at(part, stages[-1].thresholds, iou))  # type: ignore[arg-type]

        if self._is_general or pool.classes == len(self.layout.classes):
            return scored(self.stages, pool)
        return self._fallback.run(self.stages, pool, scored)

    def _may_need_gradients(self, batch: Batch) -> bool:
        weights = [weight for own in self._weights for weight in own.values() if weight is not None]
        reads_pixels = batch.pixels is not None and not self._is_general
        return reads_pixels or batch.requires_grad or any(weight.requires_grad for weight in weights)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow ``.to``, but not into half precision, which would move boxes by whole pixels."""
        if not moves_to_working_device(fn):
            return self.cpu()

        def keeping_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype in (torch.float16, torch.bfloat16) else moved

        return super()._apply(keeping_precision, recurse)
