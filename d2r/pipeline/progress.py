"""Progress bars for the slow steps inside stages, on standard error."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_DELAY = 2
_shown = ContextVar("shown", default=False)


def bar(items: Iterable[T], total: int, title: str, unit: str) -> Iterable[T]:
    """``items``. Inside ``bars(True)`` and on a terminal, a bar appears once they have taken two seconds."""
    return tqdm(
        items, title, total, leave=False, unit=unit, delay=_DELAY, disable=None if _shown.get() else True
    )


@contextmanager
def bars(shown: bool) -> Iterator[None]:
    """Allow or silence ``bar`` inside the block."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)
