"""Sharing images among processes without padding, so that none is lost or counted twice."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from d2r.data.images import Images

Part = TypeVar("Part")


class Shard:
    """The images at some positions of a list."""

    def __init__(self, whole: Images, positions: Tensor) -> None:
        self.whole, self.positions, self.images = whole, positions, whole.take(positions)


class _Sampler(DistributedSampler[Tensor]):
    """This process's run of each batch of image positions; it may be empty.

    The batches do not depend on the number of processes, and every process takes as many steps. Lightning
    replaces any sampler that is not a ``DistributedSampler`` with one that pads.
    """

    def __init__(self, images: int, batch: int, rank: int, ranks: int, seed: int | None) -> None:
        super().__init__(range(images), ranks, rank, shuffle=seed is not None, seed=seed or 0)  # type: ignore[arg-type]
        self.images, self.batch = images, batch

    def __len__(self) -> int:
        return -(-self.images // self.batch)

    def __iter__(self) -> Iterator[Tensor]:
        order = torch.arange(self.images, device="cpu")
        if self.shuffle:
            random = torch.Generator().manual_seed((self.seed * 1_000_003 + self.epoch) % 2**63)
            order = torch.randperm(self.images, generator=random, device="cpu")
        for start in range(0, self.images, self.batch):
            yield order[start : start + self.batch].tensor_split(self.num_replicas)[self.rank]


class _Taker:
    def __init__(self, take: Callable[[Tensor], Any]) -> None:
        self.take = take

    def __getitem__(self, positions: Tensor) -> Any:
        return self.take(positions)


def sharded(
    take: Callable[[Tensor], Any],
    images: int,
    batch: int | None,
    trainer: Trainer | None,
    seed: int | None = None,
) -> DataLoader[Any]:
    """A loader of ``take(positions)``.

    Args:
        batch: the images of one step, over all processes. ``None`` is all of them.
        trainer: whose processes share each batch. Without one, each process gets all of it.
        seed: shuffles the images anew each epoch.
    """
    rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
    sampler = _Sampler(images, batch or max(images, 1), rank, ranks, seed)
    data: Any = _Taker(take)
    return DataLoader(data, None, sampler=sampler, collate_fn=lambda part: part, generator=torch.Generator())


def gathered(part: Part, trainer: Trainer) -> list[Part]:
    """Every process's ``part``, in the order of their ranks."""
    parts = [part] * trainer.world_size
    if len(parts) > 1:
        torch.distributed.all_gather_object(parts, part)
    return parts
