"""Progress bars for the slow steps inside stages, on standard error."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_shown = ContextVar("shown", default=True)


def bar(items: Iterable[T], total: int, title: str, unit: str) -> Iterable[T]:
    """``items``, with a bar that appears once they have taken two seconds."""
    return tqdm(items, title, total, leave=False, unit=unit, delay=2, disable=not _shown.get())


@contextmanager
def bars(shown: bool) -> Iterator[None]:
    """Allow or silence ``bar`` inside the block."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)
