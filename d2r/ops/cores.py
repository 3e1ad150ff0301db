"""Giving each CPU core its own part of a job.

torch shares out one operator at a time, and leaves small ones, sorts and scatters to a single core. Whole
parts keep every core busy, since operators release the GIL.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache
from threading import Event, Lock, main_thread
from typing import TypeVar

import torch

Part = TypeVar("Part")
Done = TypeVar("Done")

_MOST_THREADS = 8  # each holds a part in memory


def threads_for(parts: int) -> int:
    """Up to ``torch.get_num_threads()``."""
    if parts < 2 or not main_thread().is_alive():  # once it has ended, executors take no work
        return 1
    return min(parts, torch.get_num_threads(), _MOST_THREADS)


def on_threads(work: Callable[[Part], Done], parts: Iterable[Part], threads: int) -> list[Done]:
    """``work`` on each part, which must need no gradient. The parts are made in turn, as threads come free.

    The calling thread only waits: after each of its operators, torch's own threads would spin on the cores.
    """
    if threads == 1:
        return list(map(work, parts))
    numbered, turn, stop = enumerate(parts), Lock(), Event()
    done: dict[int, Done] = {}

    def take_parts() -> None:
        try:
            while not stop.is_set():
                with turn:
                    taken = next(numbered, None)
                if taken is None:
                    break
                done[taken[0]] = work(taken[1])
        finally:
            stop.set()

    workers = _workers(os.getpid())
    running = [workers[at].submit(copy_context().run, take_parts) for at in range(threads)]
    try:
        wait(running)
    finally:
        stop.set()  # on Ctrl-C
    for future in running:
        future.result()
    return [done[at] for at in range(len(done))]


@cache
def _workers(process: int) -> list[ThreadPoolExecutor]:
    """They stay, since a new thread must fault its memory in again. A forked ``process`` needs its own."""
    default, workers = torch.get_num_threads(), [ThreadPoolExecutor(1, "d2r") for _ in range(_MOST_THREADS)]
    for worker in workers:
        worker.submit(torch.get_num_threads)  # or its first operator would apply the default again
        worker.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(default)  # a thread's setting also becomes that of all later threads
    return workers
