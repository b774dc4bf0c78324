"""index.html: one file, with no script, that asks for nothing else. templates/report.html has its layout."""

import math
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from exportgate.core.private import in_full
from exportgate.metrics.measure import figure
from exportgate.reports import grid, page_charts, score_text
from exportgate.reports.causes import causes, undecided_lines
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.formatting import digits
from exportgate.reports.headline import headline
from exportgate.reports.label_table import label_rows
from exportgate.reports.metric_words import word_for
from exportgate.reports.notes import notes, tally
from exportgate.reports.outcome_json import pytest_status
from exportgate.reports.recommendation import recommendations
from exportgate.reports.upgrade_text import upgrade_lines
from exportgate.verdict.roles import Role

if TYPE_CHECKING:
    import jinja2


def page(report: Report) -> str:
    """Return index.html for a report."""
    return render(
        "report.html",
        report=report,
        headline=headline(report),
        causes=causes(report.cells),
        undecided=list(undecided_lines(report.cells)),
        notes=list(notes(report)),
        tally=tally,
        upgrade_lines=upgrade_lines,
        nearest=_nearest,
        grid=grid,
        score_text=score_text,
        in_full=in_full,
        label_rows=label_rows,
        pytest_status=pytest_status,
        recommendations=recommendations,
        failure_charts=page_charts.failure_charts,
        cell_charts=page_charts.cell_charts,
        trade_offs=page_charts.trade_offs,
        against_baseline=_against_baseline,
    )


def render(template: str, **values: Any) -> str:
    """Return one of the pages in templates/, filled in with `values`."""
    return _templates().get_template(template).render(values)


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.PackageLoader("exportgate", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["digits"] = _digits_or_not_finite
    environment.filters["figure"] = figure
    environment.filters["in_words"] = word_for
    return environment


def _digits_or_not_finite(value: float | None) -> str:
    return "not finite" if value is None else digits(value)


def _against_baseline(cell: CellReport) -> list[dict[str, str]]:
    """Return the rows of the table that sets a cell beside its baseline.

    Drift is of the model itself. The other rows are of the export, each time against its own source.
    """
    rows = []
    drift = cell.metrics(Role.DRIFT).get("drift")
    if drift is not None:
        rows.append({"what": "drift: the source's answers now against then", "baseline": "0", "now": figure(drift)})
    for compared in cell.details(Role.GROWTH).get("against_baseline", ()):
        metric = compared["metric"]
        what = "size in MB" if metric == "size_mb" else f"{word_for(metric)}: the export against its own source"
        rows.append({"what": what, "baseline": figure(compared["baseline"]), "now": figure(compared["now"])})
    return rows


def _nearest(worst: Mapping[str, Any]) -> str:
    """Return "NAME VALUE / LIMIT" for a check's `worst` detail: the metric that came nearest to its limit."""
    return f"{word_for(worst['name'])} {_beside_limit(worst['value'])} / {_beside_limit(worst['limit'])}"


def _beside_limit(value: float | None) -> str:
    """Return a metric or its limit as text, with enough digits to tell the two apart."""
    if value is None:
        # A report has null for what is not finite.
        return digits(math.inf)
    if 0.99 < value < 1:
        # A share such as a cosine is told from its limit only by its last digits.
        return f"{value:.6g}"
    if abs(value) < 0.1:
        return f"{value:.2g}"
    return digits(value)
