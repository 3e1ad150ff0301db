"""The fuser: named detections in, one fused list out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn

from d2r.data.classes import Classes
from d2r.data.images import Images, union
from d2r.data.tables import Detections, split_by_image
from d2r.errors import InputError
from d2r.fusion import file
from d2r.fusion.intake import Intake, Joined, check_names
from d2r.fusion.operating_points import OperatingPoint, OperatingPoints
from d2r.ops.boxes import clip
from d2r.ops.groups import best_first, position_in_run
from d2r.pipeline.layout import Layout
from d2r.pipeline.pool import Pool
from d2r.pipeline.stage import Stage, run_stages

if TYPE_CHECKING:
    import pandas as pd


class Fuser(nn.Module):
    """A fitted sequence of stages. Make one with ``d2r.fit`` or ``Fuser.load``.

    Attributes:
        held_out: the mAP of each detector, and of ``"fused"``, on the images held out from the fit.
    """

    labels: Tensor

    def __init__(self, layout: Layout, stages: Sequence[Stage]) -> None:
        super().__init__()
        self.layout = layout
        self.held_out: dict[str, float] = {}
        self.intake = Intake(layout.detectors, layout)
        self.proposal_intake = Intake(layout.proposals, layout, proposals=True) if layout.proposals else None
        self.register_buffer("labels", torch.tensor(list(layout.classes)), persistent=False)
        self.operating_points = OperatingPoints(layout.protocol)
        for stage in stages:
            layout = stage.build(layout)
        self.stages = cast(Sequence[Stage], nn.ModuleList(stages))

    @property
    def sources(self) -> list[str]:
        """The names that a call needs. An output's ``source`` is a position in this list."""
        return [source.name for source in (*self.layout.detectors, *self.layout.proposals)]

    @property
    def classes(self) -> dict[int, str]:
        """The name of each output label."""
        return dict(self.layout.classes)

    def forward(
        self,
        found: Mapping[str, Any],
        *,
        images: Images | Sequence[Tensor] | None = None,
        image_sizes: Tensor | Sequence[Sequence[int]] | None = None,
        min_score: float | None = None,
        max_detections: int | None = None,
        iou: float | None = None,
        refine: bool = True,
    ) -> Any:
        """Fuse the sources' boxes. Each image's boxes come back best first.

        Args:
            found: by source name, ``Detections`` or a list with one result an image. ``None``, for a source
                or for one of its results, says that the detector was not run.
            images: for ``Detections``, the ``Images`` to fuse; for lists, a (3, H, W) tensor an image.
            image_sizes: (I, 2) heights and widths. Where sizes are known, boxes are clipped.
            min_score: leave out boxes scored below this.
            max_detections: keep at most this many boxes an image.
            iou: score by the probability of a true positive at this IoU.
            refine: false returns each box where its detector put it, so that its mask still fits.

        Returns:
            ``Detections`` for ``Detections``, else a dict an image, with ``boxes``, ``scores``, ``labels``,
            ``source`` and ``index``.
        """
        pool, joined, listed = self.pool(found, images, image_sizes)
        with torch.autocast(pool.boxes.device.type, enabled=False):
            pool = run_stages(self.stages, pool).candidates()
        if iou is not None:
            pool = pool.with_(scores=self._chance_at(pool, iou))
        if min_score is not None:
            pool = pool.take(pool.scores >= min_score)
        rows = best_first(pool.scores, pool.image)
        if max_detections is not None:
            rows = rows[position_in_run(pool.image) < max_detections]
        image, origin = pool.image.index_select(0, rows), pool.origin.index_select(0, rows)
        boxes = pool.boxes.index_select(0, rows) if refine else joined.boxes[origin].to(pool.boxes.dtype)
        columns = {
            "boxes": boxes if pool.sizes is None else clip(boxes, pool.sizes.index_select(0, image)),
            "scores": pool.scores.index_select(0, rows),
            "labels": self.labels.index_select(0, pool.labels.index_select(0, rows)),
            "source": joined.source.index_select(0, origin),
            "index": joined.index.index_select(0, origin),
        }
        if listed is None:
            return split_by_image(image, columns, pool.image_count)
        return Detections(**cast(Any, columns), image=image, images=listed, classes=Classes(self.classes))

    def stream(self, batches: Iterable[Mapping[str, Any]], **options: Any) -> Iterator[Any]:
        """Fuse batch after batch, holding one at a time."""
        for found in batches:
            yield self(found, **options)

    def pool(
        self,
        found: Mapping[str, Any],
        images: Images | Sequence[Tensor] | None = None,
        image_sizes: Tensor | Sequence[Sequence[int]] | None = None,
    ) -> tuple[Pool, Joined, Images | None]:
        """What the first stage gets, the rows that it came from and, for ``Detections``, their images."""
        check_names(found, self.sources)
        given = {name: value for name, value in found.items() if value is not None}
        tables = [value for value in given.values() if isinstance(value, Detections)]
        intakes = [self.intake, self.proposal_intake] if self.proposal_intake else [self.intake]
        listed, pixels, sizes = None, cast(Sequence[Tensor | Path] | None, images), image_sizes
        if tables or isinstance(images, Images):
            if len(tables) < len(given):
                raise InputError("give every source as Detections, or every source as a list of results")
            listed = images if isinstance(images, Images) else union([table.images for table in tables])
            joined = [intake.from_tables(found, listed) for intake in intakes]
            if images is None or isinstance(images, Images):
                pixels = _files(listed)
                sizes = listed.sizes if sizes is None else sizes
        else:
            lengths = {name: len(results) for name, results in given.items()}
            if len(set(lengths.values())) != 1:
                raise InputError(f"every source needs one result an image, but their lengths are {lengths}")
            joined = [intake.from_results(found, max(lengths.values())) for intake in intakes]
        if sizes is None and images is not None and not isinstance(images, Images):
            sizes = [image.shape[-2:] for image in images]
        dtype = self.operating_points.scores.dtype
        pool, *proposals = (intake(rows, dtype) for intake, rows in zip(intakes, joined, strict=True))
        if sizes is not None:
            pool.sizes = torch.as_tensor(sizes, device=pool.boxes.device).to(dtype).reshape(-1, 2)
        for what, column in (("sizes", pool.sizes), ("images", pixels)):
            if column is not None and len(column) != pool.image_count:
                raise InputError(f"there are results for {pool.image_count} images, but {len(column)} {what}")
        pool.pixels, pool.proposals = pixels, next(iter(proposals), None)
        return pool, joined[0], listed

    def threshold(self, precision: float, iou: float | None = None) -> OperatingPoint:
        """The ``min_score`` that reached ``precision`` on the held-out images, and its recall there.

        A box counts as right at ``iou``, by default the protocol's lowest threshold.
        """
        return self.operating_points.at_precision(precision, iou)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all."""
        file.write(Path(path), self.describe(), self.state_dict())

    @classmethod
    def load(cls, path: str | PathLike[str], parts: Iterable[Any] = ()) -> Self:
        """Read a saved fuser onto the CPU. ``parts`` are your own features and losses, if it has any."""
        with file.reading(Path(path)) as (description, state):
            return cls.restore(description, state, parts)

    def describe(self) -> dict[str, Any]:
        """Everything but the tensors, as plain data."""
        return file.describe(self.layout, self.stages, self.held_out)

    @classmethod
    def restore(
        cls, description: dict[str, Any], state: Mapping[str, Tensor], parts: Iterable[Any] = ()
    ) -> Self:
        """The reverse of ``describe`` and ``state_dict``."""
        with torch.random.fork_rng(devices=[]):
            fuser = cls(*file.rebuild(description, parts))
        fuser.load_state_dict(state)
        fuser.held_out = dict(description["held_out"])
        return fuser.requires_grad_(False).eval()

    def to_pandas(self) -> "pd.DataFrame":
        """The held-out mAP of each detector and of the fused boxes."""
        import pandas as pd

        return pd.Series(self.held_out, name="held-out mAP", dtype=float).rename_axis("source").to_frame()

    def __repr__(self) -> str:
        stages = " > ".join(stage.part for stage in self.stages)
        return f"Fuser({self.sources}, {len(self.labels)} classes, {self.layout.protocol.name}: {stages})"

    def _repr_html_(self) -> str:
        from html import escape

        return f"<p>{escape(repr(self))}</p>{self.to_pandas().to_html()}"

    def _chance_at(self, pool: Pool, iou: float) -> Tensor:
        known = getattr(self.stages[-1], "thresholds", None)
        if pool.chances is None or known is None:
            raise InputError("only the net method gives the probability at a chosen IoU")
        if not known[0] <= iou <= known[-1]:
            raise InputError(
                f"this fuser knows IoU {known[0]:g} to {known[-1]:g}; fit with iou={iou:g} for that"
            )
        upper = next(index for index in range(1, len(known)) if known[index] >= iou)
        step = (iou - known[upper - 1]) / (known[upper] - known[upper - 1])
        return torch.lerp(pool.chances[:, upper - 1], pool.chances[:, upper], step)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow ``.to``, but not into half precision, which would move boxes by whole pixels."""

        def keeping_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if moved.dtype in (torch.float16, torch.bfloat16) else moved

        return super()._apply(keeping_precision, recurse)


def _files(images: Images) -> list[Path] | None:
    if images.folder is None:
        return None
    files = images.files or [None] * len(images)
    return [images.folder / (file or str(name)) for name, file in zip(images.ids, files, strict=True)]
