"""A model's score against the user's labels, and how it changes from one model to another on the same inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.intervals import Bootstrap, Interval, wilson
from exportgate.metrics.measure import Metric
from exportgate.metrics.paired_test import SIGNIFICANCE, p_value_of_drop, significance_among
from exportgate.tasks.graders.base import ACCURACY, EXACT_MATCH, Grader, Grades


@dataclass(frozen=True)
class ClassRecall:
    """How many of one class's labelled things a model has found."""

    name: str
    hits: int
    labelled: int

    @property
    def value(self) -> float:
        return self.hits / self.labelled


@dataclass(frozen=True)
class LabelScore:
    """One model's metrics, with the headline first."""

    units: int
    values: Mapping[Metric, float]
    intervals: Mapping[Metric, Interval]
    recalls: Sequence[ClassRecall]


@dataclass(frozen=True)
class ClassChange:
    """One class's recall, before and after."""

    before: ClassRecall
    after: ClassRecall
    p_value: float
    is_significant: bool
    # The units in which it has lost a hit.
    worse_units: Sequence[int]

    @property
    def drop(self) -> float:
        return self.before.value - self.after.value


@dataclass(frozen=True)
class ScoreChange:
    """How a second model differs from a first in the headline, in each unit and in each class."""

    before: LabelScore
    after: LabelScore
    # How far the headline has fallen, which is negative if it has risen.
    drop: float
    p_value: float
    # How many units went from right to wrong, and from wrong to right. None if units are neither.
    broken: int | None
    mended: int | None
    # The units that got worse, the worst first.
    worse_units: Sequence[int]
    classes: Sequence[ClassChange]

    @property
    def is_significant(self) -> bool:
        """Whether chance is unlikely to explain the drop."""
        return self.p_value <= SIGNIFICANCE


def label_score(grader: Grader, grades: Grades) -> LabelScore:
    """Return each of a grader's metrics with its interval, and the recall of each class that has labels."""
    count = len(grades.units)
    values = {metric: grades.value(metric) for metric in grader.metrics}
    bootstrap = Bootstrap([""] * count, _input_texts(grader, grades))
    intervals = {}
    for metric, value in values.items():
        if metric in (ACCURACY, EXACT_MATCH):
            intervals[metric] = wilson(round(value * count), count)
        elif interval := bootstrap.interval(grades.statistics[metric]):
            low, high = interval
            intervals[metric] = max(0, low), min(high, metric.best or high)
    return LabelScore(count, values, intervals, list(_recalls(grades).values()))


def score_change(grader: Grader, before: Grades, after: Grades) -> ScoreChange:
    """Return how two models' grades on the same units differ."""
    headline = grader.headline
    differences = after.credit - before.credit
    broken = mended = None
    if before.right is not None and after.right is not None:
        broken = int((before.right & ~after.right).sum())
        mended = int((~before.right & after.right).sum())
    worst_first = np.argsort(differences, kind="stable")
    return ScoreChange(
        before=label_score(grader, before),
        after=label_score(grader, after),
        drop=grader.drop(before.value(headline), after.value(headline)),
        p_value=p_value_of_drop(_by_input(grader, after, differences)),
        broken=broken,
        mended=mended,
        worse_units=[after.units[place] for place in worst_first if differences[place] < 0],
        classes=_class_changes(grader, before, after),
    )


def _class_changes(grader: Grader, before: Grades, after: Grades) -> list[ClassChange]:
    if before.classes is None or after.classes is None:
        return []
    recalls_before, recalls_after = _recalls(before), _recalls(after)
    gained_hits = {}
    for name in recalls_after:
        hits_before = before.classes.hits[:, before.classes.names.index(name)]
        hits_after = after.classes.hits[:, after.classes.names.index(name)]
        gained_hits[name] = hits_after - hits_before
    differences = {name: _by_input(grader, after, gained) for name, gained in gained_hits.items()}
    significance = significance_among([int(np.count_nonzero(each)) for each in differences.values()])
    changes = []
    for name, gained in gained_hits.items():
        p_value = p_value_of_drop(differences[name])
        worse = [after.units[place] for place in np.flatnonzero(gained < 0).tolist()]
        changes.append(ClassChange(recalls_before[name], recalls_after[name], p_value, p_value <= significance, worse))
    return changes


def _recalls(grades: Grades) -> dict[str, ClassRecall]:
    counts = grades.classes
    if counts is None:
        return {}
    totals = zip(counts.names, counts.hits.sum(0), counts.labelled.sum(0), strict=True)
    return {name: ClassRecall(name, int(hits), int(labelled)) for name, hits, labelled in totals if labelled}


def _input_texts(grader: Grader, grades: Grades) -> list[str]:
    """Return each unit's input in words, which `Item` calls its label. Copies of one input have the same."""
    return [grader.items[unit].label for unit in grades.units]


def _by_input(grader: Grader, grades: Grades, differences: Array) -> Array:
    """Return the differences with those of one input's copies added up, since a copy is no further evidence."""
    texts = _input_texts(grader, grades)
    totals: dict[str, float] = {}
    for place in np.flatnonzero(differences).tolist():
        totals[texts[place]] = totals.get(texts[place], 0) + float(differences[place])
    return np.array(list(totals.values()))
