"""The arguments of one call, tables or lists of results, as runs of images whose rows are in one pool."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from d2r.data.adapters import flatten
from d2r.data.classes import Classes
from d2r.data.images import ImageId, Images, InMemoryImages, is_channels_first, union
from d2r.data.tables import Detections, require_shape
from d2r.errors import InputError
from d2r.geometry import Geometry
from d2r.io.shards import are_replicates, join_shards
from d2r.pipeline.pool import Pool, image_runs, rows_per_run


class Input(NamedTuple):
    """One table or list of results: a source's position, and which of its replicates this is."""

    source: int
    replicate: int
    value: Any


class Batch:
    """Every input of a call, on the same ``count`` images.

    Attributes:
        names: of the sources.
        boxes: how many all inputs have.
        requires_grad: whether any input's boxes or scores do.
        held_on: where the boxes are until ``rows`` takes them.
        classes: what each input says of its labels.
        images: the images, if the inputs are tables.
        sizes: (I, 2) heights and widths.
        fields: for lists that have further fields, each result as a dict, by image and then by input.
    """

    boxes: int
    requires_grad: bool
    classes: list[Classes]
    images: Images | None = None
    sizes: Tensor | None = None
    pixels: Sequence[Tensor | Path] | None = None
    fields: Sequence[Mapping[str, Any] | None] | None = None

    def __init__(
        self, names: Sequence[str], inputs: list[Input], count: int, device: torch.device, geometry: Geometry
    ) -> None:
        self.names, self.inputs, self.count = names, inputs, count
        self.device, self.held_on, self.geometry = device, device, geometry

    @staticmethod
    def of(
        found: Mapping[str, Any],
        names: Sequence[str],
        proposals: range,
        images: Any,
        sizes: Any,
        device: torch.device,
        geometry: Geometry,
    ) -> "Batch":
        """Check the form of a call's arguments. ``proposals`` are the positions of those in ``names``."""
        inputs = [
            Input(source, replicate, value)
            for source, name in enumerate(names)
            for replicate, value in enumerate(_replicates(name, found[name]))
        ]
        run = [value for _, _, value in inputs if value is not None]
        tables = [value for value in run if isinstance(value, Detections)]
        batch: Batch
        if tables or (isinstance(images, Images) and not run):
            if len(tables) < len(run):
                raise InputError("give every source as Detections, or every source as a list of results")
            listed = images if isinstance(images, Images) else union([table.images for table in tables])
            batch = _Tables(names, inputs, listed, device, geometry)
        else:
            count = _length(names, inputs, sizes if images is None else images)
            batch = _Lists(names, inputs, count, device, geometry, proposals)
        batch._describe(batch.images if images is None else images, sizes)
        return batch

    @property
    def ids(self) -> Sequence[ImageId]:
        """What messages call each image."""
        return range(self.count) if self.images is None else self.images.ids

    def chunks(self) -> Iterator[tuple[int, Pool]]:
        """The first image and the ``rows`` of each run of images, so that few are copied at a time."""
        count = round(self.boxes / rows_per_run(self.device, len(self.inputs)))
        for run in image_runs(self._boxes_an_image(), count) if count > 1 else [range(self.count)]:
            yield run.start, self.rows(run)

    def rows(self, run: range) -> Pool:
        """The unchecked rows of some images, by image and then by input.

        ``labels`` are the inputs' own, ``source`` is a position in ``inputs``, and ``origin`` is the row as
        it was given: in its image's result, or in its table.
        """
        raise NotImplementedError

    def _boxes_an_image(self) -> Tensor:
        raise NotImplementedError

    def _describe(self, images: Any, sizes: Any) -> None:
        if isinstance(images, Images):
            sizes = images.sizes if sizes is None else sizes
            self.pixels = images.pixels if isinstance(images, InMemoryImages) else images.paths
        elif images is not None:
            if not all(map(is_channels_first, images)):
                raise InputError("images must be (channels, height, width) tensors; or give only image_sizes")
            self.pixels, sizes = list(images), [i.shape[1:] for i in images] if sizes is None else sizes
        if sizes is not None:
            self.sizes = (sizes if isinstance(sizes, Tensor) else _size_table(sizes)).to(self.device)
            if (shape := tuple(self.sizes.shape)) != (self.count, 2):
                raise InputError(f"there are results for {self.count} images, but sizes of shape {shape}")
        if self.pixels is not None and len(self.pixels) != self.count:
            raise InputError(f"there are results for {self.count} images, but {len(self.pixels)} images")


class _Lists(Batch):
    """The counts are on the host, where a NumPy call costs a fraction of a torch one."""

    def __init__(
        self,
        names: Sequence[str],
        inputs: list[Input],
        count: int,
        device: torch.device,
        geometry: Geometry,
        proposals: range,
    ) -> None:
        super().__init__(names, inputs, count, device, geometry)
        lists = [
            [None] * count
            if own is None
            else map(_as_proposals, own, repeat(geometry))
            if source in proposals
            else own
            for source, _, own in inputs
        ]
        results, width = list(chain.from_iterable(zip(*lists, strict=True))), len(inputs)
        *self.columns, counts, self.classes, self.fields = flatten(
            results,
            device,
            lambda at: f"{names[inputs[at % width].source]}: image {at // width}",
            width,
            geometry,
        )
        boxes, scores, _ = self.columns
        self.boxes, self.requires_grad = len(scores), boxes.requires_grad or scores.requires_grad
        self.counts = np.array(counts, dtype=np.int64)
        self.present = np.array([result is not None for result in results], dtype=bool).reshape(-1, width)

    def rows(self, run: range) -> Pool:
        width = len(self.inputs)
        boxes, scores, labels, counts = (*self.columns, self.counts)
        if len(run) < self.count:
            start, counts = counts[: run.start * width].sum(), counts[run.start * width : run.stop * width]
            boxes, scores, labels = (column[start : start + counts.sum()] for column in self.columns)
        places = np.array([*divmod(np.arange(len(counts)), width), counts - counts.cumsum()]).repeat(
            counts, 1
        )
        places[2] += np.arange(places.shape[1])
        image, source, row = torch.from_numpy(places).to(self.device).unbind()
        present = torch.from_numpy(self.present[run.start : run.stop]).to(self.device)
        return Pool(boxes, scores, labels, image, source, row, 0, present, geometry=self.geometry)

    def _boxes_an_image(self) -> Tensor:
        return torch.from_numpy(self.counts.reshape(self.count, -1).sum(1))


class _Tables(Batch):
    images: Images

    def __init__(
        self,
        names: Sequence[str],
        inputs: list[Input],
        images: Images,
        device: torch.device,
        geometry: Geometry,
    ) -> None:
        super().__init__(names, inputs, len(images), device, geometry)
        self.images = images
        tables: list[Detections] = [own.value for own in inputs if own.value is not None]
        self.boxes = sum(map(len, tables))
        self.held_on = next((own.boxes.device for own in tables if not own.boxes.is_cpu), device)
        self.requires_grad = any(own.boxes.requires_grad or own.scores.requires_grad for own in tables)
        self.classes = [Classes() if own.value is None else own.value.classes for own in inputs]
        self.present = torch.zeros(self.count, len(inputs), dtype=torch.bool, device="cpu")
        self.by_image: dict[int, tuple[Tensor, Tensor]] = {}  # each table's images in order, and their rows
        for position, (source, _, table) in enumerate(inputs):
            if table is None:
                continue
            require_shape({names[source]: table}, geometry, "the fuser's")
            same = table.images.ids is images.ids
            image = table.image if same else images.locate(table.images).to(table.image.device)[table.image]
            self.by_image[position] = image.sort(stable=True)
            self.present[:, position] = table.covers is None or table.covers.locate(images) >= 0
            if table.covers is not None:
                self.present[image[image >= 0].cpu(), position] = True  # a box shows that it was run

    def rows(self, run: range) -> Pool:
        empty = torch.zeros(0, dtype=torch.int64, device=self.device)
        parts = [
            [empty.float().view(0, len(self.geometry.coordinates)), empty.float(), empty, empty, empty, empty]
        ]
        for position, (image, rows) in self.by_image.items():
            table = self.inputs[position].value
            within = slice(*torch.searchsorted(image, image.new_tensor([run.start, run.stop])).tolist())
            image, rows = image[within] - run.start, rows[within]
            own = (column.index_select(0, rows) for column in (table.boxes, table.scores, table.labels))
            parts.append([c.to(self.device) for c in (*own, image, torch.full_like(image, position), rows)])
        columns = [torch.cat(column) for column in zip(*parts, strict=True)]
        order = columns[3].argsort(stable=True)
        boxes, scores, labels, image, source, row = (column.index_select(0, order) for column in columns)
        present = self.present[run.start : run.stop].to(self.device)
        return Pool(boxes, scores, labels, image, source, row, 0, present, geometry=self.geometry)

    def _boxes_an_image(self) -> Tensor:
        counts = [(image + 1).bincount(minlength=self.count + 1)[1:] for image, _ in self.by_image.values()]
        return torch.stack([count.cpu() for count in counts]).sum(0)


def _replicates(name: str, value: Any) -> Sequence[Any]:
    """A source's runs over the images: most have one."""
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | Detections)):
        return [value]
    if all(isinstance(part, Detections) for part in value) and not are_replicates(value):
        return [join_shards(value, [f"{name}[{number}]" for number in range(len(value))])]
    return value


def _length(names: Sequence[str], inputs: Sequence[Input], images: Any) -> int:
    run = [(names[source], results) for source, _, results in inputs if results is not None]
    for name, results in run:
        if not isinstance(results, list | tuple) and getattr(results, "ndim", 0) != 3:
            raise InputError(f"{name}: give a list with one result an image, not {type(results).__name__}")
    lengths = {len(results) for _, results in run}
    if len(lengths) > 1:
        each = ", ".join(f"{name} {len(results)}" for name, results in run)
        raise InputError(f"every source needs one result an image, but their lengths are: {each}")
    if not lengths and images is None:
        raise InputError("every source is None, so the number of images is unknown; give image_sizes")
    return lengths.pop() if lengths else len(images)


def _as_proposals(result: Any, geometry: Geometry) -> Any:
    """Proposals may be bare (N, D) boxes, and may lack scores or labels."""
    if isinstance(result, Tensor | np.ndarray) and result.shape[1:] == (len(geometry.coordinates),):
        result = {"boxes": result}
    if not isinstance(result, dict) or "boxes" not in result:
        return result
    count = len(result["boxes"])
    defaults = {"scores": np.ones(count, np.float32), "labels": np.full(count, -1)}
    return result | {name: column for name, column in defaults.items() if name not in result}


def _size_table(sizes: Any) -> Tensor:
    try:
        table = np.array([[float(side) for side in size] for size in sizes])
    except (TypeError, ValueError):
        raise InputError("image_sizes must have a (height, width) for each image") from None
    return torch.from_numpy(table if len(table) else table.reshape(0, 2))
