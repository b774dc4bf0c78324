"""The limits on an artifact's error. docs/method/tolerances.md derives them.

In fp32 they are fixed. Otherwise they are a margin over the error of a twin: the reference, rounded as the artifact is.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from exportgate.core.precision import EXACT, Rounding
from exportgate.judge.comparing import comparison
from exportgate.judge.router_ties import routed_like_artifact, routed_like_twin
from exportgate.metrics.answer import Answer
from exportgate.metrics.comparison import Comparison, chance_error
from exportgate.metrics.measure import CHANGED_SHARE, MAX_ERROR, MEAN_ERROR, MEAN_KL, Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.plan.answers import Answers
from exportgate.plan.pairing import Pairing
from exportgate.plan.request import Request
from exportgate.scoring.budget_measures import MANY_POSITIONS

# The limits in fp32. No other precision's are tighter.
FP32_LIMITS = {MAX_ERROR: 1e-3, MEAN_ERROR: 2e-4, MEAN_KL: 1e-7}
# How many times the predicted error an artifact with rounding may have.
MARGINS = {MAX_ERROR: 4.0, MEAN_ERROR: 2.5, MEAN_KL: 6.0}
# The share of a module's integer outputs that near-ties may change in fp32. That is none of a few hundred labels.
FP32_CHANGED_SHARE = 1e-4
# Under this many positions a mean is as unsteady as a maximum, and only the maximum is held to its margin.
FEWEST_FOR_A_MEAN = 16
# The margin that a mean of many positions always keeps.
LEAST_MARGIN = 1.4
# The share of the error of unrelated outputs at which an artifact has collapsed.
NEAR_CHANCE = 0.8
# A twin is one draw of the rounding, and some inputs tip a model one way or another. So an error of up to this many
# times its limit gets further twins, with other draws.
NEAR_MISS = 3.0
MORE_DRAWS = 6
# How many times further off a probe at far positions may be, and still get them.
FAR_MISS = 100
# The mean error on natural input of an artifact whose rounding is unknown.
USUAL_ERROR = Metric("usual_error")
# What would settle a doubt that rounding leaves.
MORE_BITS = "The export that it was made from, or one with more bits, would show it."

Errors = Mapping[Metric, float]


@dataclass(frozen=True)
class Judged:
    """How an answer fares, and the reference's answer that it was held against."""

    expected: Request[Answer]
    found: Comparison
    measures: list[Measure]


@dataclass(frozen=True)
class Tolerances:
    """Sets the limits for one pairing. It asks for a twin's answers when a limit needs them."""

    pairing: Pairing
    answers: Answers
    # Whether a near miss gets further twins.
    redraws: bool = True
    # Whether the twin's error on the probe itself counts, beside that on natural input. It can only widen a limit.
    twin_on_probe: bool = True

    def judge(self, probe: Probe, actual: Request[Answer], expected: Request[Answer] | None = None) -> Judged:
        """Hold an answer against the reference's.

        One that fails is held again: against a pass of its own, with the routers' near-ties tried, and with more twins.
        """
        expected = expected or self.pairing.expected(probe)
        if self.pairing.defers_twin:
            tightest = self.without_twin_on_probe._held(probe, actual, expected)
            if hold_beyond_doubt(tightest.measures):
                return tightest
        first = self.without_redraws._held(probe, actual, expected)
        if all_hold(first.measures):
            return first
        # The first answer may have been cut from passes over other sequences.
        expected = self.pairing.expected_in_own_pass(probe)
        if self.pairing.is_moe:
            ours = self.answers.get(actual)
            expected = routed_like_artifact(self.pairing, self.answers, probe, ours, expected, first.measures)
        return self._held(probe, actual, expected)

    def against_reference(self, probe: Probe, found: Comparison) -> list[Measure]:
        """Return a difference from the reference, with the limits that the artifact's precision explains."""
        precision = self.pairing.precision
        if precision.twin is not None:
            return self._against_twin(probe, found, precision.twin)
        # With no recipe to imitate, its error on natural text is all there is to go by. The budgets judge that.
        natural = self.pairing.natural[0]
        usual = comparison(self.answers, self.pairing.actual(natural), self.pairing.expected(natural)).metrics()
        basis = f"{precision.name} of unknown recipe; from its error on plain text"
        measures = self._short_of_chance(found, usual, basis, is_of_this_probe=False)
        collapsed = NEAR_CHANCE * self._chance_error()
        collapse = Measure(USUAL_ERROR, usual[MEAN_ERROR], collapsed, "near that of unrelated logits")
        return measures if collapse.holds else [collapse, *measures]

    def against_itself(self, probe: Probe, found: Comparison) -> list[Measure]:
        """Return a difference between two of the artifact's answers. Both have its weights, so those excuse nothing."""
        rounding = self.pairing.precision.between_calls
        if rounding is None:
            return self.against_reference(probe, found)
        return self._against_twin(probe, found, rounding)

    def on_natural_input(self) -> list[Measure]:
        """Return the artifact's errors on the first natural probe, with their limits."""
        probe = self.pairing.natural[0]
        return self.judge(probe, self.pairing.actual(probe)).measures

    @property
    def without_redraws(self) -> "Tolerances":
        return replace(self, redraws=False)

    @property
    def without_twin_on_probe(self) -> "Tolerances":
        """The limits that the twin sets by natural input alone. What is within these is within any others."""
        return replace(self, redraws=False, twin_on_probe=False)

    def _held(self, probe: Probe, actual: Request[Answer], expected: Request[Answer]) -> Judged:
        found = comparison(self.answers, actual, expected)
        return Judged(expected, found, self.against_reference(probe, found))

    def _against_twin(self, probe: Probe, found: Comparison, rounding: Rounding) -> list[Measure]:
        """Return the measures whose limits a twin sets, by its error on this probe and on natural input."""
        natural = self.pairing.natural[0]
        twin_errors = []
        if rounding != EXACT:
            inputs = (probe.forced(), natural) if self.twin_on_probe else (natural,)
            twin_errors = [self._twin_error(each, rounding) for each in inputs]
        measures = self._explained_by(twin_errors, found, rounding)
        # On natural text, a slight fault that is everywhere would hide behind the worst of the draws.
        if not self.redraws or probe == natural:
            return measures
        for draw in range(1, MORE_DRAWS + 1):
            if not _is_near_miss(probe, measures):
                break
            twin_errors.append(self._twin_error(probe.forced(), replace(rounding, draw=draw)))
            measures = self._explained_by(twin_errors, found, rounding)
        return measures

    def _explained_by(self, twin_errors: Sequence[Errors], found: Comparison, rounding: Rounding) -> list[Measure]:
        """Return the measures whose limits follow from the worst of some twins' errors."""
        metrics = {*MARGINS, *(metric for errors in twin_errors for metric in errors)}
        predicted = {metric: max([0, *(errors.get(metric, 0) for errors in twin_errors)]) for metric in metrics}
        if rounding == EXACT:
            return _with_margins(found, predicted, "fp32")
        rounded_to = rounding.activations if rounding.weights == "fp32" else rounding.weights
        if rounded_to == "fp32" and rounding.half_gelu:
            rounded_to = "the engine's fp16 GELU"
        return self._short_of_chance(found, predicted, f"what {rounded_to} rounding explains", is_of_this_probe=True)

    def _short_of_chance(
        self, found: Comparison, predicted: Errors, basis: str, is_of_this_probe: bool
    ) -> list[Measure]:
        """Return the measures with the mean error capped, since a large margin would pass even unrelated outputs.

        A mean of few positions is capped less closely, and not at all if the prediction is from another probe. What
        passes only by that room is in doubt.
        """
        measures = {measure.metric: measure for measure in _with_margins(found, predicted, basis)}
        positions = len(found.errors)
        predicted_mean = predicted[MEAN_ERROR]
        # Halfway from the predicted error to that of unrelated outputs.
        halfway = (predicted_mean + self._chance_error()) / 2
        collapsed = NEAR_CHANCE * self._chance_error()
        if positions >= MANY_POSITIONS:
            cap = max(halfway, LEAST_MARGIN * predicted_mean)
        elif is_of_this_probe:
            cap = max(halfway, collapsed, (LEAST_MARGIN + 1 / math.sqrt(positions)) * predicted_mean)
        else:
            cap = math.inf

        noise = FP32_LIMITS[MAX_ERROR]
        uncapped = measures.get(MEAN_ERROR, measures[MAX_ERROR]).limit
        limit = min(uncapped, max(cap, noise))
        doubt = max(noise, min(halfway, collapsed))
        measures[MEAN_ERROR] = Measure(MEAN_ERROR, found.metrics()[MEAN_ERROR], limit, basis, doubt)
        return list(measures.values())

    def _twin_error(self, probe: Probe, rounding: Rounding) -> Errors:
        """Return how far the twin with this rounding is from the unrounded reference on a probe."""
        pairing = self.pairing

        def compute() -> Errors:
            twin = pairing.expected(probe, rounding)
            exact: Request[Answer] = pairing.expected_in_own_pass(probe) if rounding.draw else pairing.expected(probe)
            # For a large model, following every twin's routers would cost too many passes.
            if pairing.is_moe and (not pairing.is_large or rounding.draw or probe == pairing.natural[0]):
                exact = routed_like_twin(pairing, self.answers, probe, self.answers.get(twin), exact, rounding)
            return comparison(self.answers, twin, exact).metrics()

        return self.answers.derived(("twin error", pairing.reference, probe, rounding), compute)

    def _chance_error(self) -> float:
        """Return the mean error of outputs that are unrelated to their input."""
        natural = tuple(self.pairing.expected(probe) for probe in self.pairing.natural)
        return self.answers.derived(("chance error", natural), lambda: chance_error(self.answers.get_all(natural)))


def all_hold(measures: Sequence[Measure]) -> bool:
    return all(measure.holds for measure in measures)


def hold_beyond_doubt(measures: Sequence[Measure]) -> bool:
    return all(measure.holds and not measure.in_doubt for measure in measures)


def largest_error(measures: Sequence[Measure]) -> float:
    """Return the limit on the error at any one position."""
    return next(measure.limit for measure in measures if measure.metric == MAX_ERROR)


def fp32_measures(found: Comparison) -> list[Measure]:
    """Return a difference's errors with the fixed limits of fp32."""
    return _with_margins(found, {}, "")


def is_noise(found: Comparison) -> bool:
    """Return whether a difference is no more than fp32 explains."""
    return all_hold(fp32_measures(found))


def doubts_about(probe: Probe, measures: Sequence[Measure]) -> list[str]:
    """Return why measures that hold prove nothing, if they do not."""
    if not any(measure.in_doubt for measure in measures):
        return []
    if all(math.isfinite(measure.limit) for measure in measures):
        why = "its error is near that of unrelated outputs, but rounding could explain it"
    else:
        why = "the reference overflows when it is rounded alike, so there is no limit"
    return [f"On {probe.name}, {why}. {MORE_BITS}"]


def _is_near_miss(probe: Probe, measures: Sequence[Measure]) -> bool:
    """Return whether a probe fails by so little that another draw of the twin might explain it."""
    furthest = NEAR_MISS * (1 + FAR_MISS) if probe.sensitive else NEAR_MISS
    return 1 < max(measure.fraction_used for measure in measures) <= furthest


def _with_margins(found: Comparison, predicted: Errors, basis: str) -> list[Measure]:
    """Return the errors with limits that are a margin over the predicted ones, and never under those of fp32."""
    metrics = [MAX_ERROR]
    if len(found.errors) >= FEWEST_FOR_A_MEAN:
        metrics.append(MEAN_ERROR)
    if len(found.kl) >= FEWEST_FOR_A_MEAN:
        metrics.append(MEAN_KL)
    values = found.metrics()
    measures = [
        Measure(metric, values[metric], max(FP32_LIMITS[metric], MARGINS[metric] * predicted.get(metric, 0)), basis)
        for metric in metrics
    ]
    if found.changed:
        measures.append(Measure(CHANGED_SHARE, values[CHANGED_SHARE], _most_changed_share(found, predicted), basis))
    return measures


def _most_changed_share(found: Comparison, predicted: Errors) -> float:
    """Return the share of an output of integers that may differ.

    Rounding tips near-ties, and the twin's are not the artifact's. So among few values, any may change by chance.
    """
    if CHANGED_SHARE not in predicted:
        return FP32_CHANGED_SHARE
    by_chance = 2 / math.sqrt(found.changed[found.most_changed].size)
    return MARGINS[MEAN_ERROR] * predicted[CHANGED_SHARE] + by_chance
