"""A router whose scores are all but tied may rightly choose either expert. docs/experts.md has the rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from exportgate.core.precision import Rounding
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import compare
from exportgate.metrics.measure import MAX_ERROR, MEAN_ERROR, Measure

# The limit on any position's error, over the usual error.
_PEAK = 4
# The usual error of a twin in each format of floats, with room to spare.
_USUAL = {"fp32": 2.5e-4, "fp16": 1e-2, "bf16": 8e-2}

P = TypeVar("P")


@dataclass(frozen=True)
class Ties(Generic[P]):
    # Given an answer, the usual error and the largest: the nearest answer that the reference could rightly give.
    reroute: Callable[[P, Answer, float, float], Answer]
    # Whether the model is small enough to do that for every twin.
    cheap: bool

    def settle(self, probe: P, actual: Answer, expected: Answer, measures: Sequence[Measure]) -> Answer:
        """In place of `expected`, for an answer that is over the limits of these `measures`."""
        limits = {measure.metric: measure.limit for measure in measures}
        usual = min(limits[MAX_ERROR] / _PEAK, limits.get(MEAN_ERROR, np.inf))
        return self._nearest(probe, actual, expected, usual, limits[MAX_ERROR], usual)

    def follow_twin(self, probe: P, twin: Answer, exact: Answer, rounding: Rounding) -> Answer:
        """In place of `exact`. One changed choice of a twin in floats would widen its limits a hundred times.

        Rounding to integers changes many choices, and those are part of the error that it predicts.
        """
        if rounding.weights not in _USUAL or rounding.activations not in _USUAL:
            return exact
        usual = max(_USUAL[rounding.weights], _USUAL[rounding.activations])
        return self._nearest(probe, twin, exact, usual, _PEAK * usual, _PEAK * usual)

    def _nearest(self, probe: P, wanted: Answer, known: Answer, usual: float, limit: float, enough: float) -> Answer:
        error = compare(wanted.sketch_only(), known.sketch_only()).errors.max()
        return self.reroute(probe, wanted, usual, limit) if enough < error < np.inf else known
