"""Class ids and names, and how they line up between a detector and the ground truth."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

ClassMap = Mapping[int | str, int | str | None]
"""A user's map from a detector's label or class name to the ground truth's; ``None`` leaves it out."""


@dataclass(frozen=True)
class Classes:
    """What a source says about its labels.

    Attributes:
        names: the name of each label, where known.
        numbered: false if the source has only names, and its labels were made up for it.
        groups: the supercategory of each label, where known.
    """

    names: Mapping[int, str] = field(default_factory=dict)
    numbered: bool = True
    groups: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "Classes":
        """Number names from 1, in sorted order."""
        return cls(dict(enumerate(sorted(set(names)), 1)), numbered=False)


def match_classes(labels: Iterable[int], source: Classes, truth: Classes) -> dict[int, int | None]:
    """The ground truth's label for each of a source's; ``None`` for a class that it does not have."""
    by_name = {name.casefold(): label for label, name in truth.names.items()}
    if source.names:
        return {label: by_name.get(source.names.get(label, "").casefold()) for label in labels}
    return {label: label if label in truth.names else None for label in labels}
