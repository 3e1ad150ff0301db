"""Checking where a command will write, before it does its work."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from d2r.errors import InputError


def require_no_input(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise InputError(f"{path}: is also an input, and would be lost; write to another path")


def require_writable_file(path: Path, inputs: Iterable[Path]) -> None:
    require_no_input(path, inputs)
    if path.is_dir():
        raise InputError(f"{path}: is a folder; give a file name")
    if path.exists() and not path.is_file():  # a pipe or a device
        return
    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
