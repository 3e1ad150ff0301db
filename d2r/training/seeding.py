"""Repeatable fits that leave the process's random state and flags alone."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from d2r.errors import InputError


def check_seed(seed: int) -> None:
    if not -(2**63) <= seed < 2**64:
        raise InputError(f"the seed must fit in 64 bits, and {seed} does not")


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch, and put its random state back afterwards."""
    check_seed(seed)
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


@contextmanager
def repeatable() -> Iterator[None]:
    """Sum in a fixed order. A GPU does not by itself, nor do several threads in the gradient of indexing."""
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    memory: Any = torch.utils.deterministic
    filling, memory.fill_uninitialized_memory = memory.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            # torch 2.9 warns of what cuBLAS does on several streams, and a fit uses one.
            warnings.filterwarnings("ignore", ".*because it uses CuBLAS")
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        memory.fill_uninitialized_memory = filling
