"""What every grader does, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from exportgate.core.arrays import Array
from exportgate.metrics.intervals import Statistic, ratio
from exportgate.metrics.measure import Metric
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.gold import Gold

GoldT = TypeVar("GoldT", bound=Gold)
# By the input's index. A prediction is never empty, and holds none of the user's text.
Predictions = Mapping[int, str]

ACCURACY = Metric("accuracy", best=1, budget="min_accuracy")
EXACT_MATCH = Metric("exact_match", best=1, budget="min_accuracy")
F1 = Metric("f1", best=1, budget="min_f1")
# With fewer units than this, a model can be much worse and still get them right.
FEWEST_UNITS = 20
# A model whose score is further than this from the best has too little to lose for the score to show a change.
_LARGEST_LOSS = 0.8


@dataclass(frozen=True)
class ClassCounts:
    """How often each class is in each unit. The arrays are [units, classes]."""

    names: Sequence[str]
    # By the labels, by the model, and by both.
    labelled: Array
    predicted: Array
    hits: Array

    @property
    def errors(self) -> Array:
        """For each unit, how many things the model has missed or made up."""
        return np.asarray((self.labelled + self.predicted - 2 * self.hits).sum(1))


@dataclass(frozen=True)
class Grades:
    """How one model has done on each labelled unit."""

    # The index of each unit's input. For a query, that of its first pair.
    units: Sequence[int]
    # What each unit adds to the score, so that higher is better. The paired test is of the differences in this.
    credit: Array
    # Whether each unit is wholly right. None where that means nothing, as for perplexity.
    right: Array | None
    # How each metric follows from a resampling of the units.
    statistics: Mapping[Metric, Statistic]
    classes: ClassCounts | None = None

    def value(self, metric: Metric) -> float:
        """Return a metric over all the units."""
        with np.errstate(all="ignore"):
            return float(self.statistics[metric](np.ones((1, len(self.units))))[0])


def mean_of(values: Array | Sequence[float]) -> Statistic:
    """Return the statistic that is the mean of one value for each unit."""
    return ratio(np.stack([np.asarray(values, float), np.ones(len(values))], axis=1))


class Grader(ABC):
    """Scores one model's answers to the user's inputs."""

    # Stands for the form of its predictions in a baseline, so it must not change unless that does.
    name: str
    # Its metrics. The first is the headline, which may not drop.
    metrics: tuple[Metric, ...]
    # What its units are called in a message.
    unit_name = "labelled inputs"
    # Whether it is given each token's loss on the text, in place of the model's answer.
    reads_losses = False
    # Whether `describe` may spell out a part of the user's text.
    quotes_inputs = False
    # Whether, with no labels, the share of changed answers says if a new model may replace the old.
    gates_on_changes = False
    # Whether an artifact's drop against its source has a default limit. Without one, other default budgets hold it.
    has_default_drop = True

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.items = facts.samples.own

    @property
    def headline(self) -> Metric:
        return self.metrics[0]

    @abstractmethod
    def predict(self, answers: Mapping[int, Any]) -> Predictions:
        """Return the prediction for each of some inputs, given the model's `Answer`s to them, or its losses."""

    @abstractmethod
    def labelled(self, indices: Sequence[int]) -> list[int]:
        """Return the units that can be graded among some inputs."""

    @abstractmethod
    def grade(self, predictions: Predictions) -> Grades:
        """Return the grades of the labelled units among these inputs. There must be some."""

    @abstractmethod
    def describe(self, unit: int, predictions: Predictions) -> str:
        """Return what the model has answered for one unit, in a few words."""

    def describe_gold(self, unit: int) -> str:
        """Return a unit's right answer in a few words, or "" if `describe` says enough."""
        return ""

    def is_comparable(self, index: int, prediction: str) -> bool:
        """Return whether a baseline's prediction can be graded against an input's label as that is today."""
        return True

    def choices(self, predictions: Predictions) -> Mapping[int, Hashable]:
        """Return what the model has chosen for each unit, labelled or not: a label, entities, a span or a passage."""
        return {}

    def classes_in(self, choice: Hashable) -> Sequence[str]:
        """Return the classes that one of its `choices` names."""
        return ()

    def drop(self, before: float, after: float) -> float:
        """Return how far the headline has fallen. For an error rate, that is how far it has risen."""
        return before - after if self.headline.best else after - before

    @property
    def is_meaningful(self) -> bool:
        """Whether the inputs are meant to be scored. If not, reports do not lead with the score, nor is it gated."""
        return True

    def can_show_a_drop(self, grades: Grades) -> bool:
        """Return whether these grades of a model are enough to show that another is worse."""
        return len(grades.units) >= FEWEST_UNITS and self.headline.loss(grades.value(self.headline)) <= _LARGEST_LOSS

    def gold_of(self, kind: type[GoldT]) -> dict[int, GoldT]:
        """Return the gold labels of one type, by the input's index."""
        return {index: gold for index, gold in enumerate(self.facts.samples.gold) if isinstance(gold, kind)}
