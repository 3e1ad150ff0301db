"""A comparison as one self-contained HTML page."""

from base64 import b64encode
from functools import cache
from os import PathLike

from jinja2 import Environment, PackageLoader, StrictUndefined

from d2r.io.atomic import replacing
from d2r.report.comparison import Comparison
from d2r.report.text import percent

_MOST_GALLERIES = 6


def write_page(result: Comparison, path: str | PathLike[str]) -> None:
    """Write the report. It has no scripts and loads nothing."""
    from d2r.report import gallery, plots

    def only(*names: str | None) -> dict:
        return {name: result.diagnoses[name] for name in names if name is not None}

    leader = result.diagnoses[result.leader]
    main = only(result.leader, result.baseline, result.rival)
    pair = dict(reversed(only(result.leader, result.rival).items()))
    others = [name for name in result.detectors if name != result.leader]
    curves = only(*main, *others[:4])
    charts = {
        "precision_recall": plots.precision_recall(curves),
        "recall_against_k": plots.recall_against_k(curves),
        "kinds": plots.false_positive_kinds(pair),
    }
    if any(diagnosis.reliability is not None for diagnosis in main.values()):
        charts["reliability"] = plots.reliability(main)
    subsets = [None, *leader.normalised_ap] if leader.normalised_ap else []
    confused = any(diagnosis.confusion().any() for diagnosis in pair.values())
    page = (
        _templates()
        .get_template("page.html")
        .render(
            result=result,
            main=main,
            charts={name: chart.to_svg() for name, chart in charts.items()},
            characteristics={of: plots.characteristics(main, of).to_svg() for of in subsets},
            confusions={name: plots.confusion(pair, only=name).to_svg() for name in pair if confused},
            importances={
                name: plots.feature_importance(values).to_svg() for name, values in result.importances.items()
            },
            exchanges={
                name: (len(leader.recovered_from(other)), len(other.recovered_from(leader)))
                for name, other in only(*others).items()
            },
            recovered={
                name: gallery.recovered(leader, result.diagnoses[name]) for name in others[:_MOST_GALLERIES]
            },
            false_positives={name: gallery.top_false_positives(pair[name]) for name in reversed(pair)},
        )
    )
    with replacing(path) as new:
        new.write_text(page, encoding="utf-8", errors="replace")


def summary_html(result: Comparison) -> str:
    """The answer and the table alone, for a notebook."""
    return _templates().get_template("summary.html").render(result=result, page=False)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("d2r", "report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "base64": _base64, "count": "{:,}".format}
    return environment


def _base64(content: str | bytes) -> str:
    return b64encode(content.encode() if isinstance(content, str) else content).decode()
