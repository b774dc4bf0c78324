"""The limits that turn metrics into a verdict. docs/verdicts.md derives them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.precision import EXACT, Precision, Rounding
from exportgate.judge.ties import Ties
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import Comparison, chance_error, compare, scale
from exportgate.metrics.measure import MAX_ERROR, MEAN_ERROR, MEAN_KL, Measure, Metric
from exportgate.scoring.budget_measures import MANY_POSITIONS

FP32_LIMITS = {MAX_ERROR: 1e-3, MEAN_ERROR: 2e-4, MEAN_KL: 1e-7}
# How many times the predicted error an artifact with rounding may have.
MARGINS = {MAX_ERROR: 4.0, MEAN_ERROR: 2.5, MEAN_KL: 6.0}
# Under this many positions a mean is as unsteady as a maximum, and only the maximum is held to its margin.
FEWEST_FOR_A_MEAN = 16
# From this many positions a mean is steady enough for the least margin.
LEAST_MARGIN = 1.4
# The share of the error of unrelated outputs at which an artifact has collapsed.
NEAR_CHANCE = 0.8
# A twin is one draw of the rounding. Some inputs tip a model one way or another, so a near miss gets further draws.
NEAR_MISS, MORE_DRAWS = 3.0, 6
# How many times further off a probe at far positions may be, and still get them.
FAR_MISS = 100
# A token that the reference finds this many times less likely than its own is no near-tie, whatever the rounding.
TIE_ODDS = 20
TIE_GAP, USUAL_ERROR = Metric("tie_gap"), Metric("usual_error")

Errors = Mapping[Metric, float]


class Forceable(Protocol):
    @property
    def sensitive(self) -> bool: ...

    def forced(self) -> Self: ...


P = TypeVar("P", bound=Forceable)


@dataclass(frozen=True)
class Policy(Generic[P]):
    precision: Precision
    # Natural input. On the first, the usual error of a precision is measured.
    natural: Sequence[P]
    reference: Callable[[P, Rounding], Answer]
    artifact: Callable[[P], Answer]
    # Whether a near miss gets further twins.
    redraws: bool = True
    # Only for a model with experts.
    ties: Ties[P] | None = None
    _predictions: dict[tuple[P, Rounding], Errors] = field(default_factory=dict)

    def judge(self, probe: P, actual: Answer, expected: Answer) -> tuple[Answer, Comparison, list[Measure]]:
        """What an answer is held against, and how it fares. Only one that fails has the routers' near-ties tried."""
        found = compare(actual, expected)
        if self.ties and not all_hold(measures := self.without_redraws.broken(probe, found)):
            expected = self.ties.settle(probe, actual, expected, measures)
            found = compare(actual, expected)
        return expected, found, self.broken(probe, found)

    def broken(self, probe: P, found: Comparison) -> list[Measure]:
        """Whether the error is more than the artifact's precision explains."""
        if self.precision.twin is not None:
            return self._against_twin(probe, found, self.precision.twin)
        # With no recipe to imitate, its error on natural text is all there is to go by. The budgets judge that.
        usual, basis = self._usual.metrics(), f"{self.precision.name} of unknown recipe; from its error on plain text"
        measures = self._within(found, usual, basis, steady=False)
        collapse = Measure(USUAL_ERROR, usual[MEAN_ERROR], NEAR_CHANCE * self._chance, "near that of unrelated logits")
        return measures if collapse.holds else [collapse, *measures]

    def inconsistent(self, probe: P, found: Comparison) -> list[Measure]:
        """For an artifact against itself. Rounded weights are the same on both sides, so they excuse nothing."""
        rounding = self.precision.between_calls
        return self.broken(probe, found) if rounding is None else self._against_twin(probe, found, rounding)

    def on_natural_input(self) -> list[Measure]:
        probe = self.natural[0]
        if self.ties:
            return self.judge(probe, self.artifact(probe), self.reference(probe, EXACT))[2]
        return self.broken(probe, self._usual)

    def tie(self, probe: P, expected: Answer, step: int, token: int) -> Measure:
        """Whether the reference all but tied `token` with its own. One from its less likely half never is."""
        scores: Array = expected.logits[step]
        unit, top = max(float(scale(scores)), 1e-3), float(scores.max())
        gap, to_median = top - scores[token] if token < len(scores) else math.inf, top - float(np.median(scores))
        # Each of the two scores may be off by the limit.
        explained = 2 * largest_error(self.broken(probe, compare(expected, expected)))
        doubt = min(to_median / 2, math.log(TIE_ODDS)) / unit
        return Measure(TIE_GAP, float(gap) / unit, min(explained, to_median / unit), "a near-tie", doubt)

    def _against_twin(self, probe: P, found: Comparison, rounding: Rounding) -> list[Measure]:
        exact, baseline = rounding == EXACT, self.natural[0]
        twins = [] if exact else [self._twin_error(each, rounding) for each in (probe.forced(), baseline)]
        basis = (
            "fp32"
            if exact
            else f"what {rounding.activations if rounding.weights == 'fp32' else rounding.weights} rounding explains"
        )
        for draw in range(MORE_DRAWS + 1):
            twins += [self._twin_error(probe.forced(), replace(rounding, draw=draw))] if draw else []
            predicted = {metric: max([0, *(twin.get(metric, 0) for twin in twins)]) for metric in MARGINS}
            measures = _measures(found, predicted, basis) if exact else self._within(found, predicted, basis)
            # Not on natural text, where a slight fault that is everywhere would hide behind the worst of the draws.
            load = max(each.fraction_used for each in measures)
            if not (self.redraws and probe != baseline and 1 < load <= NEAR_MISS * (1 + FAR_MISS * probe.sensitive)):
                break
        return measures

    def _within(self, found: Comparison, predicted: Errors, basis: str, steady: bool = True) -> list[Measure]:
        """Where rounding loses much, the full margins would pass even unrelated outputs, so the mean is capped.

        A mean of few positions is capped less closely, and not at all unless the prediction is `steady`, being of the
        same probe. What passes only by that room is in doubt.
        """
        measures = {measure.metric: measure for measure in _measures(found, predicted, basis)}
        count, expected, floor = len(found.errors), predicted[MEAN_ERROR], FP32_LIMITS[MAX_ERROR]
        halfway, collapsed = (expected + self._chance) / 2, NEAR_CHANCE * self._chance
        if count >= MANY_POSITIONS:
            cap = max(halfway, LEAST_MARGIN * expected)
        else:
            cap = max(halfway, collapsed, (LEAST_MARGIN + 1 / math.sqrt(count)) * expected) if steady else math.inf
        limit = measures[MEAN_ERROR].limit if MEAN_ERROR in measures else measures[MAX_ERROR].limit
        doubt = max(floor, min(halfway, collapsed))
        measures[MEAN_ERROR] = Measure(
            MEAN_ERROR, found.metrics()[MEAN_ERROR], min(limit, max(cap, floor)), basis, doubt
        )
        return list(measures.values())

    def _twin_error(self, probe: P, rounding: Rounding) -> Errors:
        if (probe, rounding) not in self._predictions:
            twin, exact = self.reference(probe, rounding), self.reference(probe, EXACT)
            if self.ties and (self.ties.cheap or rounding.draw or probe == self.natural[0]):
                exact = self.ties.follow_twin(probe, twin, exact, rounding)
            self._predictions[probe, rounding] = compare(twin, exact).metrics()
        return self._predictions[probe, rounding]

    @cached_property
    def without_redraws(self) -> Self:
        return replace(self, redraws=False)

    @cached_property
    def _chance(self) -> float:
        return chance_error([self.reference(probe, EXACT) for probe in self.natural])

    @cached_property
    def _usual(self) -> Comparison:
        return compare(self.artifact(self.natural[0]), self.reference(self.natural[0], EXACT))


def largest_error(measures: Sequence[Measure]) -> float:
    return next(measure.limit for measure in measures if measure.metric == MAX_ERROR)


def all_hold(measures: Sequence[Measure]) -> bool:
    return all(measure.holds for measure in measures)


def fp32_measures(found: Comparison) -> list[Measure]:
    return _measures(found, {}, "")


def is_noise(found: Comparison) -> bool:
    """Whether a difference is no more than fp32 explains."""
    return all_hold(fp32_measures(found))


def _measures(found: Comparison, predicted: Errors, basis: str) -> list[Measure]:
    values = found.metrics()
    samples = {MAX_ERROR: FEWEST_FOR_A_MEAN, MEAN_ERROR: len(found.errors), MEAN_KL: len(found.kl)}
    return [
        Measure(metric, values[metric], max(floor, MARGINS[metric] * predicted.get(metric, 0)), basis)
        for metric, floor in FP32_LIMITS.items()
        if samples[metric] >= FEWEST_FOR_A_MEAN
    ]
