"""The labelled images of a fit, in batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader

from d2r.data.tables import Detections, GroundTruth
from d2r.pipeline.pool import Pool
from d2r.training.split import Groups, split_images


class FusionDataModule(LightningDataModule):
    """Detections and their ground truth. The detectors must not have been trained on these images.

    Args:
        found: each source's detections, by name.
        proposals: the names of the sources that are region proposals.
        context: the names of the detectors whose boxes inform the ranking but are never output.
        hold_out: the share of the images kept back for early stopping and for the reported figures.
        groups: keeps each group of images on one side of that split.
    """

    def __init__(
        self,
        found: Mapping[str, Detections],
        truth: GroundTruth,
        *,
        proposals: Sequence[str] = (),
        context: Sequence[str] = (),
        hold_out: float = 0.15,
        groups: Groups | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.found, self.truth, self.proposals, self.context, self.seed = (
            found,
            truth,
            proposals,
            context,
            seed,
        )
        self.fit_images, self.held_out_images = split_images(truth.images, hold_out, seed, groups)

    def serve(self, fit: Pool, held_out: Pool, images_per_batch: int | None) -> None:
        """Take the two parts as the stages that need no gradient left them, so those run only once."""
        self.fit_pool, self.held_out_pool, self.images_per_batch = fit, held_out, images_per_batch

    def train_dataloader(self) -> DataLoader[Any]:
        return self._batches(self.fit_pool, self.images_per_batch, shuffle=self.images_per_batch is not None)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._batches(self.held_out_pool, 1024, shuffle=False)

    def _batches(self, pool: Pool, size: int | None, shuffle: bool) -> DataLoader[Any]:
        def collate(images: list[int]) -> Pool:
            whole = len(images) == pool.image_count and not shuffle
            return pool if whole else pool.on_images(torch.tensor(images))

        images: Any = range(pool.image_count)
        random = torch.Generator().manual_seed(self.seed)
        return DataLoader(images, size or len(images), shuffle, collate_fn=collate, generator=random)
