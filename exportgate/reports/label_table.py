"""A model's scores against the user's labels, with the baseline, the source and each artifact side by side.

It reads the `labels` that judge/score_drop.py puts in a check's details.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from exportgate.metrics.intervals import wilson
from exportgate.reports.cell import CellReport
from exportgate.reports.key_figures import headline_labels
from exportgate.reports.metric_words import word_for
from exportgate.reports.score_text import with_interval
from exportgate.verdict.roles import Role

# One model's `metrics`, `intervals`, and `recall`: each class with its hits and its count.
Side = Mapping[str, Any]
_FEW_CLASSES = 10


def label_rows(cells: Sequence[CellReport], brief: bool = False) -> list[tuple[str, ...]]:
    """Return the table for one model's cells, starting with its header. With no labels, it has no rows.

    A `brief` table, for where there is little room, has fewer classes and no intervals.
    """
    covers, sides = _sides(cells)
    if not sides:
        return []
    rows = [(f"{cells[0].model} on {covers}", *sides)]
    for metric in next(iter(sides.values()))["metrics"]:
        rows.append((word_for(metric), *(_value_in_words(side, metric, brief) for side in sides.values())))
    recalls = [{name: (hits, count) for name, hits, count in side["recall"]} for side in sides.values()]
    names = list(dict.fromkeys(name for of_side in recalls for name in of_side))
    left_out = 0
    if brief and len(names) > _FEW_CLASSES:
        left_out = len(names) - _FEW_CLASSES
        names = sorted(names, key=lambda name: _concern(name, recalls))[:_FEW_CLASSES]
    for name in names:
        rows.append((f"recall of {name}", *(_recall_in_words(of_side.get(name), brief) for of_side in recalls)))
    if left_out:
        rows.append((f"{left_out:,} more classes in index.html", *[""] * len(sides)))
    return rows


def _sides(cells: Sequence[CellReport]) -> tuple[str, dict[str, Side]]:
    """Return which inputs the scores are on, and each column of the table by its heading."""
    of_exports = {cell.target: labels for cell in cells if (labels := headline_labels(cell))}
    of_upgrade = next(filter(None, (cell.details(Role.SCORE_DROP).get("labels") for cell in cells)), None)
    newest = next(iter(of_exports.values()), of_upgrade)
    if not newest:
        return "", {}
    sides = {}
    if of_upgrade:
        is_on_all = of_upgrade["covers"] == newest["covers"]
        heading = "baseline" if is_on_all else f"baseline, on {of_upgrade['covers']}"
        sides[heading] = of_upgrade["sides"]["baseline"]
    sides["source"] = newest["sides"]["source"]
    for target, labels in of_exports.items():
        sides[f"as {target}"] = labels["sides"]["artifact"]
    return newest["covers"], sides


def _concern(name: str, recalls: Sequence[Mapping[str, tuple[int, int]]]) -> tuple[float, float]:
    """Return a key that sorts first the classes whose recall has fallen most, and then those where it is lowest."""
    shares = [of_side[name][0] / of_side[name][1] for of_side in recalls if name in of_side]
    return min(shares) - shares[0], min(shares)


def _value_in_words(side: Side, metric: str, brief: bool) -> str:
    return with_interval({"metrics": side["metrics"]} if brief else side, metric)


def _recall_in_words(recall: tuple[int, int] | None, brief: bool) -> str:
    if recall is None:
        return "-"
    hits, count = recall
    if brief:
        return f"{hits:,} of {count:,}"
    low, high = wilson(hits, count)
    return f"{hits:,} of {count:,} ({low:.2f} to {high:.2f})"
