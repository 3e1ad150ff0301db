"""Tables for a terminal."""

import math
from collections.abc import Mapping

from d2r.evaluation.evaluate import Evaluation

_SHOWN = ("mAP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large", "AR")


def percent(value: float | None) -> str:
    """A figure in points; a dash for one that is undefined."""
    return "-" if value is None or math.isnan(value) else f"{100 * value:.2f}"


def text_table(columns: Mapping[str, Mapping[str, str]], notes: Mapping[str, str] | None = None) -> str:
    """Aligned columns from ``{column: {row: cell}}``. A row's note follows its name in brackets."""
    lines = [["", *columns]]
    for row in next(iter(columns.values())):
        label = f"{row} ({notes[row]})" if notes and notes[row] else row
        lines.append([label, *(cells[row] for cells in columns.values())])
    lines = [[printable(cell) for cell in line] for line in lines]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    rows = ("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in lines)
    return "\n".join(map(str.rstrip, rows))


def evaluations_table(results: Mapping[str, Evaluation], per_class: bool = False) -> str:
    """One row a source, with the figures that its protocol has; then, if asked for, one row a class."""
    first = next(iter(results.values()))
    repeats = ("AP50", "AP75") if len(first.protocol.thresholds) == 1 else ()
    shown = [figure for figure in _SHOWN if figure in first.figures and figure not in repeats]
    table = text_table({key: {name: percent(row[key]) for name, row in results.items()} for key in shown})
    if not per_class:
        return table
    classes = {name: {key: percent(ap) for key, ap in row.per_class.items()} for name, row in results.items()}
    return f"{table}\n\n{text_table(classes)}"


def printable(text: str) -> str:
    """Without control characters, which could steer a terminal or break an SVG."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
