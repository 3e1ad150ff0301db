"""Giving each CPU core its own part of a job.

torch shares out one operator at a time, and leaves small ones, sorts and scatters to a single core. Whole
parts keep every core busy, since operators release the GIL.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from itertools import islice
from threading import Lock
from typing import Generic, TypeVar

import torch

Part = TypeVar("Part")
Done = TypeVar("Done")

_MOST_THREADS = 8  # each holds a part in memory


def threads_for(parts: int) -> int:
    """Up to ``torch.get_num_threads()``."""
    return min(parts, torch.get_num_threads(), _MOST_THREADS) if parts > 1 else 1


def on_threads(work: Callable[[Part], Done], parts: Iterable[Part], threads: int) -> list[Done]:
    """``work`` on each part, which must need no gradient. The parts are made in turn, as threads come free.

    The calling thread only waits: after each of its operators, torch's own threads would spin on the cores.
    """
    running: list[Future[None]] = []
    if threads > 1:
        job = _Job(work, parts)
        with suppress(RuntimeError):  # once Python has begun to exit, executors take no work
            for worker in _workers(os.getpid())[:threads]:
                running.append(worker.submit(copy_context().run, job.take_parts))
    if not running:
        return list(map(work, parts))
    try:
        wait(running)
    finally:
        job.stopped = True  # on Ctrl-C
    if job.errors:
        raise job.errors[min(job.errors)]
    return [job.done[number] for number in range(len(job.done))]


class _Job(Generic[Part, Done]):
    """Results and errors by the number of their part, so that neither depends on the threads' timing."""

    def __init__(self, work: Callable[[Part], Done], parts: Iterable[Part]) -> None:
        self.work, self.parts, self.taken, self.turn, self.stopped = work, iter(parts), 0, Lock(), False
        self.done: dict[int, Done] = {}
        self.errors: dict[int, BaseException] = {}

    def take_parts(self) -> None:
        while not (self.stopped or self.errors):
            try:
                with self.turn:
                    number, self.taken = self.taken, self.taken + 1
                    part = list(islice(self.parts, 1))
                if not part:
                    return
                self.done[number] = self.work(part.pop())
            except BaseException as error:
                self.errors[number] = error


@cache
def _workers(process: int) -> list[ThreadPoolExecutor]:
    """They stay, since a new thread must fault its memory in again. A forked ``process`` needs its own."""
    default, workers = torch.get_num_threads(), [ThreadPoolExecutor(1, "d2r") for _ in range(_MOST_THREADS)]
    for worker in workers:
        worker.submit(torch.get_num_threads)  # or its first operator would apply the default again
        worker.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(default)  # a thread's setting also becomes that of all later threads
    return workers
