"""A classifier against the user's classes."""

import json
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.answer import Answer
from exportgate.metrics.intervals import Statistic
from exportgate.metrics.measure import Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.gold import Classes
from exportgate.pipelines.transforms import transformed
from exportgate.tasks.graders.base import ACCURACY, ClassCounts, Grader, Grades, Predictions, mean_of

MACRO_F1 = Metric("macro_f1", best=1, budget="min_f1")


class ClassGrader(Grader):
    """A prediction is the chosen classes with their probabilities, as in {"billing":0.97}.

    A multi-label model chooses each class whose probability is over a half. It is right only if it has them all right,
    which is rare among many classes, so its headline is macro F1.
    """

    name = "classes"

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._gold = self.gold_of(Classes)
        self._is_multi_label = facts.probabilities == "sigmoid"
        has_lone_logit = len(facts.labels) == 1
        self.metrics = (MACRO_F1, ACCURACY) if self._is_multi_label and not has_lone_logit else (ACCURACY, MACRO_F1)
        # With no labels, nothing says that a lone logit is a yes or a no, and not an amount.
        self.gates_on_changes = not has_lone_logit

    def predict(self, answers: Mapping[int, Answer]) -> Predictions:
        return {index: json.dumps(self._chosen(answer), separators=(",", ":")) for index, answer in answers.items()}

    def _chosen(self, answer: Answer) -> dict[str, float]:
        labels = self.facts.labels
        # A lone logit is recorded after a column of zeros.
        logits = answer.logits[0, -len(labels) :]
        if not np.isfinite(logits).all():
            return {}
        probabilities = transformed(self.facts.probabilities, logits)
        columns = np.flatnonzero(logits > 0) if self._is_multi_label else [logits.argmax()]
        return {labels[column]: round(float(probabilities[column]), 2) for column in columns}

    def labelled(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if index in self._gold]

    def grade(self, predictions: Predictions) -> Grades:
        units = self.labelled(list(predictions))
        wanted = [self._gold[unit].names for unit in units]
        chosen = [tuple(json.loads(predictions[unit])) for unit in units]
        # A baseline may have a class that the model no longer has.
        names = list(dict.fromkeys([*self.facts.labels, *(name for each in chosen for name in each)]))
        labelled, predicted = _flags(wanted, names), _flags(chosen, names)
        counts = ClassCounts(names, labelled, predicted, labelled * predicted)
        right = counts.errors == 0
        credit = right.astype(float)
        if self.headline == MACRO_F1:
            # Each class weighs the same in that, so an error in a small class counts for more.
            credit = -(np.abs(labelled - predicted) / np.maximum(labelled.sum(0), 1)).sum(1)
        return Grades(units, credit, right, {ACCURACY: mean_of(right), MACRO_F1: _macro_f1(counts)}, counts)

    def describe(self, unit: int, predictions: Predictions) -> str:
        chosen = json.loads(predictions[unit])
        return ", ".join(f"{name} ({probability:.2f})" for name, probability in chosen.items()) or "no class"

    def describe_gold(self, unit: int) -> str:
        return ", ".join(self._gold[unit].names) or "no class"

    def choices(self, predictions: Predictions) -> Mapping[int, Hashable]:
        return {index: frozenset(json.loads(prediction)) for index, prediction in predictions.items()}

    def classes_in(self, choice: Hashable) -> Sequence[str]:
        assert isinstance(choice, frozenset)
        return sorted(choice)


def _flags(classes: Sequence[Sequence[str]], names: Sequence[str]) -> Array:
    """Return an array [units, classes] with 1 where a unit has a class."""
    column_of = {name: column for column, name in enumerate(names)}
    flags = np.zeros((len(classes), len(names)), np.float32)
    for row, of_unit in enumerate(classes):
        flags[row, [column_of[name] for name in of_unit]] = 1
    return flags


def _macro_f1(counts: ClassCounts) -> Statistic:
    """Return the statistic that is the mean F1 over the classes that either the labels or the model name."""
    mentions = counts.labelled + counts.predicted

    def statistic(drawn: Array) -> Array:
        drawn_mentions = drawn @ mentions
        f1_by_class = 2 * (drawn @ counts.hits) / np.maximum(drawn_mentions, 1)
        class_count = (drawn_mentions > 0).sum(1)
        # Where neither names any class, the model has made no mistake.
        return np.where(class_count, f1_by_class.sum(1) / np.maximum(class_count, 1), 1)

    return statistic
