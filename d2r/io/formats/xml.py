"""Parse an XML file. No entity is expanded, and nothing is fetched."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from lxml import etree

from d2r.errors import InputError
from d2r.io.formats.streams import read_bytes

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


def parts(file: Path, *tags: str) -> Iterator[etree._Element]:
    """The root's children with these tags, one at a time: a whole tree takes ten times the file's memory."""
    with _naming_faults(file):
        root = None
        for _, element in etree.iterparse(BytesIO(read_bytes(file).lstrip()), tag=tags, **_OPTIONS):
            if root is None:
                _refuse_entities(file, root := element.getroottree().getroot())
            if element.getparent() is root:
                yield element
                element.clear()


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
