"""Parse an XML file. No entity is expanded, and nothing is fetched."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from lxml import etree

from d2r.errors import InputError
from d2r.io.formats.streams import read_bytes
from d2r.ops.cores import on_threads, threads_for

Done = TypeVar("Done")
LineOf = Callable[[etree._Element], int]

_PIECE = 1 << 18  # bytes
# A start or end tag, or else a comment or CDATA, in which what looks like a tag is none.
_TAG = rb"""(?s)<(?:!--.*?(?:-->|\Z)|!\[CDATA\[.*?(?:]]>|\Z)|(/?%b)(?:\s(?:[^<>"']|"[^<"]*"|'[^<']*')*+)?>)"""

_OPTIONS: dict[str, Any] = {
    "resolve_entities": False,
    "remove_comments": True,
    "remove_pis": True,
    "remove_blank_text": True,
    "collect_ids": False,
}


def new_parser() -> etree.XMLParser:
    """One for many files, but not for two threads."""
    return etree.XMLParser(**_OPTIONS)


def parse(file: Path, parser: etree.XMLParser) -> etree._Element:
    with _naming_faults(file):
        root = etree.fromstring(read_bytes(file).lstrip(), parser)
    _refuse_entities(file, root)
    return root


def read_in_pieces(file: Path, tag: str, read: Callable[[etree._Element, LineOf], Done]) -> list[Done]:
    """``read`` of documents that each have the file's start, a run of its ``tag`` elements, and its end.

    One tree of the whole file would take ten times its memory, and only one core.
    """
    content = read_bytes(file).lstrip()
    cuts = _cuts(content, tag)
    head, tail = content[: cuts[0]], content[cuts[-1] :]

    def read_piece(span: tuple[int, int]) -> Done:
        start, end = span
        root = etree.fromstring(head + content[start:end] + tail, new_parser())
        _refuse_entities(file, root)
        return read(root, lambda element: element.sourceline + content.count(b"\n", cuts[0], start))

    with _naming_faults(file):
        try:
            return on_threads(read_piece, pairwise(cuts), threads_for(len(cuts) - 1))
        except etree.XMLSyntaxError:  # the elements are no siblings, or a message needs the file's own lines
            return [read_piece((cuts[0], cuts[-1]))]


def _cuts(content: bytes, tag: str) -> list[int]:
    """Where the first ``tag`` element starts, where some later ones do, and where the last one ends."""
    tags = [match.span() for match in re.finditer(_TAG % tag.encode(), content) if match[1]]
    starts = [start for start, _ in tags if not content.startswith(b"</", start)]
    if not starts:
        return [0, len(content)]
    cuts, end = starts[:1], tags[-1][1]
    size = max(_PIECE, 10 * (cuts[0] + len(content) - end))
    for start in starts:
        if start >= cuts[-1] + size:
            cuts.append(start)
    return [*cuts, end]


@contextmanager
def _naming_faults(file: Path) -> Iterator[None]:
    try:
        yield
    except etree.XMLSyntaxError as error:
        raise InputError(f"{file}: is not valid XML: {' '.join(error.msg.split())}") from None


def _refuse_entities(file: Path, root: etree._Element) -> None:
    declared = root.getroottree().docinfo.internalDTD
    if declared is not None and (declared.entities() or list(root.iter(etree.Entity))):
        raise InputError(f"{file}: has XML entities, which d2r does not expand")
