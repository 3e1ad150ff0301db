"""The DataModule of ``train.py``: files, or the simulation."""

from typing import Any

from d2r import io
from d2r.data.simulate import simulate as simulated
from d2r.errors import InputError
from d2r.io.groups import read_groups
from d2r.io.image_lists import images_to_fuse
from d2r.training.datamodule import FusionDataModule


class FileDataModule(FusionDataModule):
    """Reads detections and their ground truth. The detectors must not have been trained on these images.

    Args:
        sources: each detector's file or folder, or its shards, by name.
        truth: the ground truth's file or folder.
        split: a file of the ids of the images to fit and validate on; by default all but the test images.
        test_split: a file of the ids of the images to test and predict on.
        images: a folder of images, or a COCO file or VOC folder that lists them.
        proposals: each proposal source's file, by name.
        read: the keywords of ``d2r.read_detections`` by source name, and of ``read_truth`` under ``truth``.
        context: the names of the detectors whose boxes inform the ranking but are never output.
        hold_out: the share of the fit images kept back for early stopping.
        groups: a file with lines of ``IMAGE,GROUP``.
        simulate: in place of files, simulate this many images to fit on, and as many to test on.
        seed: of the simulation, the held-out split, the first weights and the order of the batches.
    """

    def __init__(
        self,
        sources: dict[str, str | list[str]] | None = None,
        truth: str | None = None,
        split: str | None = None,
        test_split: str | None = None,
        images: str | None = None,
        proposals: dict[str, str] | None = None,
        read: dict[str, dict[str, Any]] | None = None,
        context: list[str] | None = None,
        hold_out: float = 0.15,
        groups: str | None = None,
        simulate: int = 0,
        seed: int = 0,
    ) -> None:
        if bool(simulate) == bool(sources):
            raise InputError(
                "give --data.sources.NAME=PATH for each detector, or else --data.simulate=IMAGES"
            )
        fit_ids, test_ids = (path and io.read_ids(path) for path in (split, test_split))
        read, listed = read or {}, io.read_images(images) if images else None
        names = [*(sources or ()), *(proposals or ()), "truth"]
        if unknown := [name for name in read if name not in names]:
            raise InputError(f"--data.read: {unknown[0]!r} is not one of {', '.join(names)}")
        whole = io.read_truth(truth, images=listed, **read.get("truth", {})) if truth else None
        if simulate:
            found, whole = simulated(2 * simulate, seed=seed)
            test_ids = list(whole.images.ids[simulate:])
        else:
            known = listed if whole is None else whole.images
            found = {
                name: reader(path, images=known, **read.get(name, {}))
                for reader, paths in ((io.read_detections, sources), (io.read_proposals, proposals))
                for name, path in (paths or {}).items()
            }
        fit_truth = whole.subset(fit_ids) if whole is not None and fit_ids else whole
        test_truth = whole.subset(test_ids) if whole is not None and test_ids else None
        if fit_truth is not None and test_truth is not None:
            untested = test_truth.images.locate(fit_truth.images) < 0
            if fit_ids and not untested.all():
                raise InputError(f"{split} and {test_split} share {int((~untested).sum()):,} images")
            fit_truth = fit_truth.on(fit_truth.images.take(untested.nonzero()[:, 0]))
        to_predict = None
        if whole is None:
            to_predict = images_to_fuse([table.images for table in found.values()], listed, test_ids or None)
        super().__init__(
            found,
            fit_truth,
            test_truth=test_truth,
            predict_images=to_predict,
            proposals=list(proposals or ()),
            context=context or (),
            hold_out=hold_out,
            groups=read_groups(groups, fit_truth.images) if groups and fit_truth is not None else None,
            seed=seed,
        )
