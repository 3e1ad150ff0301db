"""Write a file or folder so that a failure leaves what was there."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from d2r.errors import InputError


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, with the same name as ``path``; it becomes ``path`` if the block succeeds."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path}: is a folder; give a file name")
    if path.exists() and not path.is_file():  # a pipe or a device must be written to, not replaced
        yield path
        return
    with _beside(path) as (new, target):
        yield new
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)


@contextmanager
def replacing_folder(path: str | PathLike[str], is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield an empty folder that takes the place of ``path`` if the block succeeds.

    Files of an earlier run must not mix with the new ones, so the old folder goes as a whole. It is
    refused unless ``is_ours`` accepts it.
    """
    path = Path(path)
    if path.exists() and not (path.is_dir() and (not any(path.iterdir()) or is_ours(path))):
        raise InputError(f"{path}: exists and is not d2r's output; give a new or empty folder")
    with _beside(path) as (new, target):
        new.mkdir()
        yield new
        old = new.with_name(f"{new.name}.old")
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


@contextmanager
def _beside(path: Path) -> Iterator[tuple[Path, Path]]:
    """A free name on the file system of ``path``, and ``path`` with its links followed."""
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".d2r-", dir=target.parent) as scratch:
            yield Path(scratch, target.name), target
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error
