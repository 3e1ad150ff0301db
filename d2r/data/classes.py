"""Class ids and names, and how they line up between a detector and the ground truth."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from d2r.errors import InputError

ClassMap = Mapping[int | str, int | str | None]
"""A user's map from a detector's label or class name to the ground truth's; ``None`` leaves it out."""

NO_CLASS = -1
"""The label of boxes from a file without classes. It lines up with a ground truth's only class."""

_SYNONYMS = {
    "aeroplane": "airplane",
    "hairdryer": "hairdrier",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


@dataclass(frozen=True)
class Classes:
    """What a source says about its labels.

    Attributes:
        names: the name of each label, where known.
        numbered: false if the source has only names, and its labels were made up for it.
        groups: the supercategory of each label, where known.
        given: if an offset or a map was applied on reading, the label that each of the file's class ids
            and names now has; ``None`` for one that was left out.
    """

    names: Mapping[int, str] = field(default_factory=dict)
    numbered: bool = True
    groups: Mapping[int, str] = field(default_factory=dict)
    given: Mapping[int | str, int | None] | None = None

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "Classes":
        """Number names from 1, in sorted order."""
        return cls(dict(enumerate(sorted(set(names)), 1)), numbered=False)

    def name(self, label: int) -> str | None:
        """A label's name, unless it has none or a stand-in such as ``3`` or ``LABEL_3``."""
        name = self.names.get(label)
        if name and self.numbered and re.fullmatch(rf"((label|class)[_ ]?)?{label}", name, re.I):
            return None
        return name or None


def spelling(name: str) -> str:
    """What the usual spellings of a class have in common: ``Dining table`` and ``diningtable``."""
    plain = re.sub(r"[\s_/-]", "", _caseless(name))
    return _SYNONYMS.get(plain, plain)


def _caseless(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def match_classes(labels: Iterable[int], source: Classes, truth: Classes) -> dict[int, int | None]:
    """The ground truth's label for each of a source's; ``None`` for a class that it does not have.

    Classes that both sides name line up by name, the closest spelling first. The others line up by id.
    """
    tables: list[dict[str, list[int]]] = [{}, {}, {}]
    keys: list[Callable[[str], str]] = [str, _caseless, spelling]
    for table, key in zip(tables, keys, strict=True):
        for label, name in truth.names.items() if source.names else ():
            table.setdefault(key(name), []).append(label)

    def match(label: int) -> int | None:
        name = source.names.get(label)
        for table, key in zip(tables, keys, strict=True):
            same = table.get(key(name), []) if name else []
            if len(same) == 1:
                return same[0]
            if source.numbered and label in same:
                return label
            if same and name != "N/A":
                raise InputError(
                    f"class {name!r} could be {same[0]} or {same[1]}; say which with a class map"
                )
        if label in truth.names:
            return label if source.numbered and not (source.name(label) and truth.name(label)) else None
        return next(iter(truth.names)) if label == NO_CLASS and len(truth.names) == 1 else None

    return {label: match(label) for label in labels}


def relabel(labels: Tensor, mapping: Mapping[int, int | None]) -> tuple[Tensor, Tensor]:
    """(N,) labels through a map, and the mask of those for which it has a value."""
    values, inverse = labels.unique(return_inverse=True)
    mapped = [mapping.get(value) for value in values.tolist()]
    known = labels.new_tensor([value is not None for value in mapped], dtype=torch.bool)
    return labels.new_tensor([value or 0 for value in mapped])[inverse], known[inverse]
