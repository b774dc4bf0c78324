"""index.html: one file, with no script, that asks for nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from exportgate.reports import grid, results
from exportgate.reports.charts import Chart, Point, chart
from exportgate.reports.markdown import headline, remarks

Cell = Mapping[str, Any]


def render(template: str, **values: Any) -> str:
    import jinja2

    loader = jinja2.PackageLoader("exportgate", "templates")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pages.filters["digits"] = lambda value: "not finite" if value is None else grid.digits(value)
    return pages.get_template(template).render(values)


def page(report: Mapping[str, Any]) -> str:
    views = {"headline": headline(report), "remarks": list(remarks(report)), "trade_off": _trade_off, "curves": _curves}
    return render("report.html", report=report, grid=grid, results=results, **views)


def _trade_off(cells: Sequence[Cell]) -> Chart | None:
    """Quality against speed across a model's targets, with size as the area."""
    timed = [cell for cell in cells if results.speed_of(cell, 1) and results.metrics_of(cell, "test_within_budget")]
    if len(timed) < 2:
        return None
    tokens = max(results.check_of(cell, "test_latency")["workload"]["new_tokens"] for cell in timed)
    scores = [results.metrics_of(cell, "test_within_budget") for cell in timed]
    name, largest = "mean_kl" if "mean_kl" in scores[0] else "mean_error", max(found["size_mb"] for found in scores)
    points = []
    for cell, found in zip(timed, scores, strict=True):
        time, size = results.speed_of(cell, tokens) or 0, found["size_mb"]
        title = f"{cell['target']}: {grid.digits(time)} ms, {grid.digits(size)} MB, {name} {found.get(name)}"
        points.append(Point(time, found.get(name), title, cell["target"], size / largest, cell["status"] != "passed"))
    return chart(f"{name} against time; the area is the size", "ms for a request", points, log=True, joined=False)


def _curves(cell: Cell) -> Iterator[Chart]:
    """Those of the first failure, or else by position on the longest probe."""
    checks = sorted(cell["checks"], key=lambda check: check["status"] != "failed")
    curves = [(check["status"] == "failed", check["by_position"]) for check in checks if "by_position" in check]
    if curves:
        _, curve = max(curves, key=lambda pair: (pair[0], pair[0] or pair[1]["points"][-1][0]))
        limit = curve["limit"]
        points = [Point(x, y, f"from {x}: {y}", marked=y is None or y > (limit or y)) for x, y in curve["points"]]
        yield chart(f"Largest error by position, on {curve['probe']}", "position", points, log=True, limit=limit)
    if layers := next((check["by_layer"] for check in checks if check.get("by_layer")), None):
        points = [Point(index, error, f"{name}: {error}") for index, (name, error) in enumerate(layers)]
        yield chart("Relative error by layer", f"{layers[0][0]} to {layers[-1][0]}", points, log=True)
