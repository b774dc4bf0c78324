"""What index.html plots: for each model its trade-offs, and for each cell where its error lies."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from exportgate.reports import key_figures
from exportgate.reports.cell import CellReport
from exportgate.reports.charts import Chart, Point, chart
from exportgate.reports.key_figures import MainScore
from exportgate.reports.metric_words import word_for
from exportgate.verdict.outcome import Outcome
from exportgate.verdict.roles import Role

# A score is a share that is best at 1, unless its name ends in one of these, as mean_kl and wer do.
_LOSS_ENDINGS = ("kl", "er", "error")
# The size of an artifact's dot.
_ARTIFACT_DOT = 0.1
# A layer's dot has size 0 at 4 bits, and grows so that one at 32 bits has size 0.5.
_FEWEST_BITS = 4
_BITS_PER_DOT_SIZE = 56
_MOST_CLASSES = 8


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


def failure_charts(cell: CellReport, outcome: Outcome) -> list[Chart]:
    """Return the plots that explain one failure, from what that very check has found."""
    charts = []
    if "by_position" in outcome.details:
        charts.append(_error_by_position(outcome.details["by_position"]))
    if outcome.details.get("by_layer"):
        charts.append(_error_by_layer(outcome.details["by_layer"]))
    if "by_input" in outcome.details:
        charts.append(_drift_by_input(outcome.details["by_input"]))
    if outcome.check == Role.SCORE_DROP and "labels" in outcome.details:
        charts += _lost_by_class(outcome.details["labels"]["sides"])
    if outcome.check in (Role.SCORE, Role.OWN_SCORE) and "plan" in cell.about:
        charts += _sensitivity_by_layer(cell.about["plan"])
    return charts


def cell_charts(cell: CellReport) -> list[Chart]:
    """Return the plots of an artifact's own error. A cell that has failed has only those that explain its failures."""
    if cell.verdict.failed:
        return []
    charts = []
    curves = [outcome.details["by_position"] for outcome in cell.checks if "by_position" in outcome.details]
    if curves:
        charts.append(_error_by_position(max(curves, key=_last_position)))
    layers = [outcome.details["by_layer"] for outcome in cell.checks if outcome.details.get("by_layer")]
    if layers:
        charts.append(_error_by_layer(layers[0]))
    if "plan" in cell.about:
        charts += _sensitivity_by_layer(cell.about["plan"])
    return charts


def _error_by_position(curve: Mapping[str, Any]) -> Chart:
    limit = curve["limit"]
    points = []
    for position, error in curve["points"]:
        is_over = error is None or bool(limit and error > limit)
        points.append(Point(position, error, f"from {position}: {error}", marked=is_over))
    return chart(f"Largest error by position, on {curve['probe']}", "position", points, log=True, limit=limit)


def _last_position(curve: Mapping[str, Any]) -> float:
    position, _ = curve["points"][-1]
    return float(position)


def _error_by_layer(layers: Sequence[tuple[str, float | None]]) -> Chart:
    names = [name for name, _ in layers]
    points = [Point(index, error, f"{name}: {error}") for index, (name, error) in enumerate(layers)]
    return chart("Relative error by layer", f"{names[0]} to {names[-1]}", points, log=True)


def _drift_by_input(ranked_drifts: Sequence[tuple[int, float | None]]) -> Chart:
    points = [Point(rank, drift, f"input {rank}: {drift}") for rank, drift in ranked_drifts]
    title = "How far each input's answer has drifted since the baseline (0 is not at all)"
    return chart(title, "inputs, from the one that moved most", points, log=False)


def _lost_by_class(sides: Mapping[str, Any]) -> list[Chart]:
    """Return a plot of how much recall each class has lost since the baseline, if any has lost some."""
    before = {name: hits / count for name, hits, count in sides["baseline"]["recall"]}
    losses = {name: before[name] - hits / count for name, hits, count in sides["source"]["recall"] if name in before}
    worst_first = sorted(losses, key=lambda name: -losses[name])[:_MOST_CLASSES]
    points = []
    for rank, name in enumerate(worst_first, 1):
        loss = max(0, losses[name])
        points.append(Point(rank, loss, f"{name}: {loss:.2g}", label=name, size=_ARTIFACT_DOT, marked=loss > 0))
    if not any(point.marked for point in points):
        return []
    title = "Recall that each class has lost since the baseline"
    return [chart(title, "classes, the worst first", points, log=False, joined=False)]


def _sensitivity_by_layer(plan: Mapping[str, Any]) -> list[Chart]:
    """Return any plot of a quantisation plan, with a point for each numbered layer and for each other matrix."""
    layers: dict[str, list[Mapping[str, Any]]] = {}
    for module in plan["modules"]:
        if module["sensitivity"]:
            layers.setdefault(_layer_of(module["name"]), []).append(module)
    if not layers:
        return []
    points = []
    for index, (name, modules) in enumerate(layers.items()):
        sensitivity = sum(module["sensitivity"] for module in modules)
        total_bits = sum(module["bits"] * module["values"] for module in modules)
        mean_bits = total_bits / sum(module["values"] for module in modules)
        title = f"{name}: {sensitivity:.2g} at 4 bits; it has {mean_bits:.1f}"
        points.append(Point(index, sensitivity, title, size=(mean_bits - _FEWEST_BITS) / _BITS_PER_DOT_SIZE))
    names = list(layers)
    title = "Sensitivity by layer: its loss at 4 bits. A larger dot has more bits"
    return [chart(title, f"{names[0]} to {names[-1]}", points, log=True)]


def _layer_of(parameter: str) -> str:
    """Return "model.layers.3" for "model.layers.3.mlp.up_proj.weight", and "lm_head" for "lm_head.weight"."""
    numbered = re.match(r".*?\.\d+(?=\.)", parameter)
    return numbered[0] if numbered else parameter.removesuffix(".weight")
