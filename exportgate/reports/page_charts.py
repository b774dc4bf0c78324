"""What index.html plots: for each model its trade-offs, and for each cell where its error lies."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from exportgate.reports import key_figures
from exportgate.reports.cell import CellReport
from exportgate.reports.charts import Chart, Point, chart
from exportgate.reports.key_figures import MainScore
from exportgate.reports.metric_words import word_for
from exportgate.verdict.outcome import Outcome, Status

# A score is a share that is best at 1, unless its name ends in one of these, as mean_kl and wer do.
_LOSS_ENDINGS = ("kl", "er", "error")
# The size of an artifact's dot.
_ARTIFACT_DOT = 0.1
# A layer's dot has size 0 at 4 bits, and grows so that one at 32 bits has size 0.5.
_FEWEST_BITS = 4
_BITS_PER_DOT_SIZE = 56


def trade_offs(cells: Sequence[CellReport]) -> Iterator[Chart]:
    """Yield plots of a model's artifacts by their loss: against size, and against time."""
    scored = _comparably_scored(cells)
    if len(scored) < 2:
        return
    _, first_score = scored[0]
    loss_name = word_for(first_score.metric)
    if not first_score.metric.endswith(_LOSS_ENDINGS):
        loss_name = f"1 - {loss_name}"
    has_any_loss = any(_loss(score) for _, score in scored)
    by_size = _artifact_points(scored, key_figures.megabytes)
    by_time = _artifact_points(scored, key_figures.request_ms)
    for axis, unit, points in (("size", "MB", by_size), ("time", "ms for a request", by_time)):
        if len(points) > 1:
            yield chart(f"Loss ({loss_name}) against {axis}", unit, points, log=has_any_loss, joined=False)


def _comparably_scored(cells: Sequence[CellReport]) -> list[tuple[CellReport, MainScore]]:
    """Return the cells that have a score in the same metric as the first that has one."""
    scored = []
    for cell in cells:
        score = key_figures.main_score(cell)
        if score and cell.about["artifact"]:
            scored.append((cell, score))
    if not scored:
        return []
    _, first_score = scored[0]
    return [(cell, score) for cell, score in scored if score.metric == first_score.metric]


def _loss(score: MainScore) -> float | None:
    """Return a score turned so that 0 is the best, or None if it is not finite."""
    if score.value is None or score.metric.endswith(_LOSS_ENDINGS):
        return score.value
    return max(0, 1 - score.value)


def _artifact_points(
    scored: Sequence[tuple[CellReport, MainScore]], x_of: Callable[[CellReport], float | None]
) -> list[Point]:
    points = []
    for cell, score in scored:
        x = x_of(cell)
        if not x:
            continue
        title = f"{cell.target}: {key_figures.quality(cell)}, {key_figures.size(cell)}, {key_figures.speed(cell)}"
        point = Point(x, _loss(score), title, label=cell.target, size=_ARTIFACT_DOT, marked=not cell.verdict.passed)
        points.append(point)
    return points


def cell_charts(cell: CellReport) -> list[Chart]:
    """Return those that a cell has of these plots: error by position, error by layer, and sensitivity by layer."""
    failures_first = sorted(cell.checks, key=lambda outcome: outcome.status is not Status.FAILED)
    charts = [_error_by_position(failures_first), _error_by_layer(failures_first)]
    if "plan" in cell.about:
        charts.append(_sensitivity_by_layer(cell.about["plan"]))
    return [each for each in charts if each]


def _error_by_position(outcomes: Sequence[Outcome]) -> Chart | None:
    """Return the plot for the first check that failed, or else for the longest probe."""
    with_curve = [outcome for outcome in outcomes if "by_position" in outcome.details]
    if not with_curve:
        return None
    failed = [outcome for outcome in with_curve if outcome.status is Status.FAILED]
    chosen = failed[0] if failed else max(with_curve, key=_last_position)
    curve = chosen.details["by_position"]
    limit = curve["limit"]
    points = []
    for position, error in curve["points"]:
        is_over = error is None or bool(limit and error > limit)
        points.append(Point(position, error, f"from {position}: {error}", marked=is_over))
    return chart(f"Largest error by position, on {curve['probe']}", "position", points, log=True, limit=limit)


def _last_position(outcome: Outcome) -> float:
    position, _ = outcome.details["by_position"]["points"][-1]
    return float(position)


def _error_by_layer(outcomes: Sequence[Outcome]) -> Chart | None:
    for outcome in outcomes:
        layers = outcome.details.get("by_layer")
        if layers:
            names = [name for name, _ in layers]
            points = [Point(index, error, f"{name}: {error}") for index, (name, error) in enumerate(layers)]
            return chart("Relative error by layer", f"{names[0]} to {names[-1]}", points, log=True)
    return None


def _sensitivity_by_layer(plan: Mapping[str, Any]) -> Chart | None:
    """Return the plot of a quantisation plan, with a point for each numbered layer and for each other matrix."""
    layers: dict[str, list[Mapping[str, Any]]] = {}
    for module in plan["modules"]:
        if module["sensitivity"]:
            layers.setdefault(_layer_of(module["name"]), []).append(module)
    if not layers:
        return None
    points = []
    for index, (name, modules) in enumerate(layers.items()):
        sensitivity = sum(module["sensitivity"] for module in modules)
        total_bits = sum(module["bits"] * module["values"] for module in modules)
        mean_bits = total_bits / sum(module["values"] for module in modules)
        title = f"{name}: {sensitivity:.2g} at 4 bits; it has {mean_bits:.1f}"
        points.append(Point(index, sensitivity, title, size=(mean_bits - _FEWEST_BITS) / _BITS_PER_DOT_SIZE))
    names = list(layers)
    title = "Sensitivity by layer: its loss at 4 bits. A larger dot has more bits"
    return chart(title, f"{names[0]} to {names[-1]}", points, log=True)


def _layer_of(parameter: str) -> str:
    """Return "model.layers.3" for "model.layers.3.mlp.up_proj.weight", and "lm_head" for "lm_head.weight"."""
    numbered = re.match(r".*?\.\d+(?=\.)", parameter)
    return numbered[0] if numbered else parameter.removesuffix(".weight")
