"""Telling the user how many boxes a fuser could not use."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

log = logging.getLogger("d2r")

EMPTY, UNKNOWN = "empty or inverted boxes", "boxes with labels that were unknown at fit time"
_LEVELS = {EMPTY: logging.INFO, UNKNOWN: logging.WARNING}  # real detectors give a few empty boxes
_tally: ContextVar[dict[str, Counter[str]] | None] = ContextVar("tally", default=None)


def is_noted(kind: str) -> bool:
    return log.isEnabledFor(_LEVELS[kind])


def note(kind: str, names: Sequence[str], source: Tensor) -> None:
    """Report boxes of one kind, given the (N,) position in ``names`` of the source of each."""
    counts = {name: n for name, n in zip(names, source.bincount().tolist(), strict=False) if n}
    if (tally := _tally.get()) is None:
        _say(kind, counts)
    else:
        tally[kind].update(counts)


@contextmanager
def summed() -> Iterator[None]:
    """One line for each kind when the block ends, in place of one for each batch."""
    if _tally.get() is not None:
        yield
        return
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    token = _tally.set(tally)
    try:
        yield
    finally:
        _tally.reset(token)
    for kind, counts in tally.items():
        _say(kind, counts)


def _say(kind: str, counts: Mapping[str, int]) -> None:
    if counts:
        log.log(_LEVELS[kind], "dropped %s: %s", kind, ", ".join(f"{s} {n:,}" for s, n in counts.items()))
