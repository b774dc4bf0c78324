"""index.html: one file, with no script, that asks for nothing else."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from exportgate.core.private import in_full
from exportgate.metrics.measure import figure
from exportgate.reports import grid, measures, scores
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.charts import Chart, Point, chart
from exportgate.reports.markdown import headline, remarks
from exportgate.reports.outcome_json import pytest_status
from exportgate.reports.recommendation import recommendation
from exportgate.verdict.outcome import Status

if TYPE_CHECKING:
    import jinja2


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.PackageLoader("exportgate", "templates")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters["digits"] = lambda value: "not finite" if value is None else measures.digits(value)
    return pages


def page(report: Report) -> str:
    return render(
        "report.html",
        report=report,
        headline=headline(report),
        remarks=list(remarks(report)),
        grid=grid,
        scores=scores,
        in_full=in_full,
        pytest_status=pytest_status,
        recommendation=recommendation,
        curves=_curves,
        trade_offs=_trade_offs,
        against_baseline=_against_baseline,
    )


def _trade_offs(cells: Sequence[CellReport]) -> Iterator[Chart]:
    """A model's artifacts by their loss, against size and against time."""
    scored = [(cell, found) for cell in cells if cell.about["artifact"] and (found := measures.measure(cell))]
    if len(scored := [pair for pair in scored if pair[1][0] == scored[0][1][0]]) < 2:
        return
    # A score is a share that is best at 1, unless it is one of these.
    name = scored[0][1][0]
    is_loss = name.endswith(("kl", "er", "error"))
    losses = [value if is_loss or value is None else max(0, 1 - value) for _, (_, value) in scored]
    title = ("" if is_loss else "1 - ") + measures.word_for(name)
    for axis, unit, place in (("size", "MB", measures.megabytes), ("time", "ms for a request", measures.request_ms)):
        points = [
            Point(x, loss, _described(cell), cell.target, 0.1, not cell.verdict.passed)
            for (cell, _), loss in zip(scored, losses, strict=True)
            if (x := place(cell))
        ]
        if len(points) > 1:
            yield chart(f"Loss ({title}) against {axis}", unit, points, log=any(losses), joined=False)


def _described(cell: CellReport) -> str:
    return f"{cell.target}: {measures.quality(cell)}, {measures.size(cell)}, {measures.speed(cell)}"


def _sensitivity(plan: Mapping[str, Any]) -> Chart | None:
    """Each numbered layer's matrices together, and any other by itself."""
    layers: dict[str, list[Mapping[str, Any]]] = {}
    for module in (module for module in plan["modules"] if module["sensitivity"]):
        numbered = re.match(r".*?\.\d+(?=\.)", module["name"])
        layers.setdefault(numbered[0] if numbered else module["name"].removesuffix(".weight"), []).append(module)
    points = []
    for index, (name, modules) in enumerate(layers.items()):
        cost = sum(module["sensitivity"] for module in modules)
        bits = sum(module["bits"] * module["values"] for module in modules) / sum(each["values"] for each in modules)
        points.append(Point(index, cost, f"{name}: {cost:.2g} at 4 bits; it has {bits:.1f}", size=(bits - 4) / 56))
    title = "Sensitivity by layer: its loss at 4 bits. A larger dot has more bits"
    return chart(title, f"{next(iter(layers))} to {[*layers][-1]}", points, log=True) if layers else None


def _against_baseline(cell: CellReport) -> list[dict[str, Any]]:
    """Drift is of the model itself. The other rows are of the export, each time against its own source."""
    drift = cell.metrics("test_drift").get("drift")
    rows: list[dict[str, Any]] = [{"what": "drift: the source's answers now against then", "baseline": 0, "now": drift}]
    rows *= drift is not None
    for row in cell.details("test_no_worse").get("against_baseline", ()):
        what = "size in MB" if row["metric"] == "size_mb" else f"{row['metric']}: the export against its own source"
        rows.append({"what": what, "baseline": row["baseline"], "now": row["now"]})
    return [{**row, "baseline": figure(row["baseline"]), "now": figure(row["now"])} for row in rows]


def _curves(cell: CellReport) -> Iterator[Chart]:
    """Those of the first failure, or else by position on the longest probe."""
    checks = sorted(cell.checks, key=lambda check: check.status is not Status.FAILED)
    drawn = [check for check in checks if "by_position" in check.details]
    curves = [(check.status is Status.FAILED, check.details["by_position"]) for check in drawn]
    if curves:
        _, curve = max(curves, key=lambda pair: (pair[0], pair[0] or pair[1]["points"][-1][0]))
        limit = curve["limit"]
        points = [Point(x, y, f"from {x}: {y}", marked=y is None or y > (limit or y)) for x, y in curve["points"]]
        yield chart(f"Largest error by position, on {curve['probe']}", "position", points, log=True, limit=limit)
    if layers := next((check.details["by_layer"] for check in checks if check.details.get("by_layer")), None):
        points = [Point(index, error, f"{name}: {error}") for index, (name, error) in enumerate(layers)]
        yield chart("Relative error by layer", f"{layers[0][0]} to {layers[-1][0]}", points, log=True)
    if "plan" in cell.about and (found := _sensitivity(cell.about["plan"])):
        yield found
