"""The sources, classes and protocol that a fuser was fitted for."""

from dataclasses import dataclass

from d2r.evaluation.protocol import Protocol


@dataclass(frozen=True)
class Source:
    """One named input, as it was at fit time.

    Attributes:
        labels: the class index of each of its labels; -1 for a class that is left out.
        knows: the class indices for which it had boxes. Empty for proposals without classes.
        candidate: false if its boxes are only context, and never output.
        score_deciles: its lowest score, the nine deciles and the highest.
        extent: how far right or down its boxes reached, but for outliers.
    """

    name: str
    labels: dict[int, int]
    knows: tuple[int, ...]
    candidate: bool
    score_deciles: tuple[float, ...]
    extent: float

    @property
    def gives_probabilities(self) -> bool:
        return self.score_deciles[0] >= 0 and self.score_deciles[-1] <= 1


@dataclass(frozen=True)
class Layout:
    """What a stage needs to size its parameters.

    Attributes:
        detectors: in the order of ``Pool.source``.
        proposals: in the order of ``Pool.proposals.source``.
        classes: the ground truth's names by label, in the order of ``Pool.labels``.
        columns: the names of the columns of ``Pool.features`` that earlier stages have added.
    """

    detectors: tuple[Source, ...]
    proposals: tuple[Source, ...]
    classes: dict[int, str]
    protocol: Protocol
    columns: tuple[str, ...] = ()

    def knows(self) -> list[list[bool]]:
        """(classes, detectors): whether the detector had boxes of the class."""
        known = [set(source.knows) for source in self.detectors]
        return [[index in classes for classes in known] for index in range(len(self.classes))]
