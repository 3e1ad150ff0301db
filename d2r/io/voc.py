"""PASCAL VOC annotations: one XML file an image, in pixels that count from 1, inclusively."""

import gc
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLParser
from xml.sax.saxutils import escape

import defusedxml.ElementTree
import numpy as np

from d2r.data.image_ids import without_suffix
from d2r.data.images import Images
from d2r.data.tables import BoxTable, GroundTruth
from d2r.errors import InputError
from d2r.io.folders import file_stems, ids_of, list_files, output_folder
from d2r.io.options import ReadOptions
from d2r.io.outgoing import boxes_of, class_texts
from d2r.io.rows import Array, Rows, class_labels, factorize, image_sizes

POSES = ("Unspecified", "Frontal", "Rear", "Left", "Right")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_TAGS = ("name", "difficult", "truncated", "occluded", "pose")
_FLAGS = {
    "": False,
    "0": False,
    "false": False,
    "no": False,
    "unspecified": False,
    "1": True,
    "true": True,
    "yes": True,
}
_NO_BOX = Element("bndbox")


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A tree has no cycles, and searching it for some takes as long as parsing it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collecting()
def read(path: Path, options: ReadOptions, truth: bool) -> Rows:
    if not truth:
        raise InputError(f"{path}: VOC XML is ground truth; detections are one text file a class")
    files = list_files(path, ".xml")
    paths, ids, names, sizes, counts = [], [], [], [], []
    texts: dict[str, list[str | None]] = {tag: [] for tag in (*_TAGS, *_CORNERS)}
    for stem, file in zip(ids_of(files), files.values(), strict=True):
        root = _parse(file)
        objects = root.findall("object")
        if root.tag.lower() != "annotation" and not objects:
            continue  # somebody else's XML
        boxes = [_NO_BOX if (box := item.find("bndbox")) is None else box for item in objects]
        for tag, column in texts.items():
            column.extend([item.findtext(tag) for item in (boxes if tag in _CORNERS else objects)])
        paths.append(file)
        ids.append(stem)
        names.append(_image_file(stem, root.findtext("filename")))
        sizes.append([_size(root.find("size"), side) for side in ("height", "width")])
        counts.append(len(objects))
    if not ids:
        raise InputError(f"{path}: holds no VOC annotations")
    image = np.repeat(np.arange(len(ids)), counts)

    def where(row: int) -> str:
        return f"{paths[image[row]]}: object {row - sum(counts[: image[row]]) + 1}"

    def decoded(tag: str, convert: Any, expected: str) -> tuple[Array, list[Any]]:
        codes, values = factorize(texts.pop(tag))
        for code, value in enumerate(values):
            try:
                values[code] = convert((value or "").strip())
            except (ValueError, KeyError, IndexError):
                problem = "is missing or empty" if not value else f"is {value!r}, not {expected}"
                raise InputError(f"{where(int((codes == code).argmax()))}: <{tag}> {problem}") from None
        return codes, values

    def values_of(tag: str, convert: Any, expected: str, dtype: type) -> Array:
        codes, values = decoded(tag, convert, expected)
        return np.array(values, dtype=dtype)[codes]

    flags = {
        tag: values_of(tag, lambda text: _FLAGS[text.lower()], "0 or 1", bool)
        for tag in ("difficult", "truncated", "occluded")
        if any(texts[tag])
    }
    if any(texts["pose"]):
        poses = {pose: number for number, pose in enumerate(POSES)}
        flags["pose"] = values_of("pose", lambda text: poses.get(text.title(), 0), "a pose", np.int64)
    labels, classes = class_labels(*decoded("name", lambda text: text[0] and text, "a name"))
    return Rows(
        boxes=np.stack([values_of(tag, _number, "a number", np.float64) for tag in _CORNERS], 1),
        labels=labels,
        classes=classes,
        image=image,
        images=Images(ids, names if any(names) else None, image_sizes(sizes)),
        crowd=flags.pop("difficult", None),
        extras=flags,
        where=where,
        one_based=True,
        lists_images=True,
    )


def _parse(file: Path) -> Element:
    data = file.read_bytes()
    # The safe parser is several times slower, and a file without declarations has no entities to expand.
    plain = b"<!" not in data and b"\0" not in data
    parser = XMLParser() if plain else defusedxml.ElementTree.XMLParser()
    try:
        parser.feed(data.lstrip() if plain else data)
        return parser.close()
    except defusedxml.DefusedXmlException:
        raise InputError(f"{file}: declares XML entities, which d2r does not expand") from None
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{file}: is not valid XML: {error}") from None


def _number(text: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError("the comma may be a decimal point or separate thousands")
    return float(text.replace(",", "."))


def _size(size: Element | None, side: str) -> float:
    try:
        return 0 if size is None else _number(size.findtext(side) or "")
    except ValueError:
        return 0


def _image_file(stem: str, stated: str | None) -> str | None:
    """Only the suffix of ``<filename>`` is trusted: files get renamed, and the tag stays."""
    if not stated or not stated.strip():
        return None
    return without_suffix(stem) + PurePosixPath(stated.strip()).suffix * (
        without_suffix(stated.strip()) != stated.strip()
    )


def write(tables: Iterable[BoxTable], path: Path, truth: bool, fields: object) -> None:
    with output_folder(path, "voc") as folder:
        for table in tables:
            assert isinstance(table, GroundTruth)
            objects: list[list[str]] = [[] for _ in table.images.ids]
            for image, text in zip(table.image.tolist(), _objects(table), strict=True):
                objects[image].append(text)
            sizes = None if table.images.sizes is None else table.images.sizes.long().tolist()
            for row, stem in enumerate(file_stems(table.images)):
                file = table.images.files[row] if table.images.files else None
                head = f"  <filename>{_text(PurePosixPath(file).name)}</filename>\n" if file else ""
                height, width = sizes[row] if sizes else (0, 0)
                head += f"  <size><width>{width}</width><height>{height}</height><depth>3</depth></size>\n"
                folder.create(f"{stem}.xml", f"<annotation>\n{head}{''.join(objects[row])}</annotation>\n")


def _objects(truth: GroundTruth) -> Iterator[str]:
    codes, names = class_texts(truth)
    names = [_text(name) for name in names]
    tags = {"name": [names[code] for code in codes], "difficult": truth.crowd.long().tolist()}
    tags |= {
        tag: truth.extras[tag].long().tolist() for tag in ("truncated", "occluded") if tag in truth.extras
    }
    if "pose" in truth.extras:
        tags["pose"] = [POSES[pose] for pose in truth.extras["pose"].tolist()]
    for row, box in enumerate((boxes_of(truth) + np.array([1, 1, 0, 0])).tolist()):
        about = "".join(f"<{tag}>{values[row]}</{tag}>" for tag, values in tags.items())
        corners = "".join(f"<{tag}>{value:.14g}</{tag}>" for tag, value in zip(_CORNERS, box, strict=True))
        yield f"  <object>{about}<bndbox>{corners}</bndbox></object>\n"


def _text(name: str) -> str:
    if re.search(r"[\x00-\x1f]", name):
        raise InputError(f"{name!r} has a control character, which XML cannot hold")
    return escape(name)
