"""The limits that turn metrics into a verdict. docs/verdicts.md derives them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from exportgate.parity.answer import Answer
from exportgate.parity.evidence import Measure
from exportgate.parity.metrics import Comparison, compare
from exportgate.precision import Precision, Rounding
from exportgate.tasks import Probe

FP32_LIMITS = {"max_error": 1e-3, "mean_error": 2e-4, "mean_kl": 1e-7}
# How many times the predicted error an artifact with rounding may have.
MARGINS = {"max_error": 4.0, "mean_error": 2.5, "mean_kl": 6.0}
# Under this many positions a mean is as unsteady as a maximum, and only the maximum is judged.
FEWEST_FOR_A_MEAN = 16
# From this many positions a mean is steady enough for the least margin.
MANY_POSITIONS, LEAST_MARGIN = 128, 1.4
# With no twin, the share of the error of unrelated logits at which an artifact has collapsed.
NEAR_CHANCE = 0.8
DEFAULT_BUDGETS = {
    "fp32": {"max_kl": 1e-6, "min_top1": 0.99},
    "fp16": {"max_kl": 1e-3, "min_top1": 0.97},
    "bf16": {"max_kl": 1e-2, "min_top1": 0.93},
    "int8": {"max_kl": 0.02, "min_top1": 0.9},
    "int4": {"max_kl": 0.25, "min_top1": 0.7},
}


@dataclass(frozen=True)
class Policy:
    precision: Precision
    own_budgets: Mapping[str, float]
    # Natural text, on which the usual error of a precision is measured.
    baseline: Probe
    reference: Callable[[Probe, Rounding], Answer]
    artifact: Callable[[Probe], Answer]
    miniature: bool = False

    @property
    def budgets(self) -> dict[str, float]:
        return {**DEFAULT_BUDGETS[self.precision.name], **self.own_budgets}

    def broken(self, probe: Probe, found: Comparison) -> list[Measure]:
        """Whether the error is more than the artifact's precision explains."""
        if self.precision.twin is not None:
            return self._against_twin(probe, found, self.precision.twin)
        # With no recipe to imitate, its error on natural text is all there is to go by. The budgets judge that.
        usual = self._usual.metrics()
        measures = self._within(found, usual, f"{self.precision.name} of unknown recipe; from its error on plain text")
        collapse = Measure(
            "usual_error", usual["mean_error"], NEAR_CHANCE * self._chance, "near that of unrelated logits"
        )
        return measures if collapse.holds else [collapse, *measures]

    def inconsistent(self, probe: Probe, found: Comparison) -> list[Measure]:
        """For an artifact against itself. Rounded weights are the same on both sides, so they excuse nothing."""
        rounding = self.precision.between_calls
        return self.broken(probe, found) if rounding is None else self._against_twin(probe, found, rounding)

    def lossy(self, found: Comparison) -> list[Measure]:
        """Whether the error, explained or not, is over the budget."""
        metrics, budgets, count = found.metrics(), self.budgets, len(found.kl)
        if count < MANY_POSITIONS and "min_top1" not in self.own_budgets:
            # Among few positions each near-tie is several per cent, so the default allows for sampling error.
            share = budgets["min_top1"]
            budgets["min_top1"] = max(0, share - 3 * math.sqrt(share * (1 - share) / count) - 1 / count)
        measures = {
            key: Measure(metric, metrics[metric], budgets[key], self._budget_basis(key))
            for key, metric in (("max_kl", "mean_kl"), ("min_top1", "top1"))
        }
        if self.miniature and self.precision.twin is not None:
            # Random weights have no quality to lose. The user's budgets hold, and the twin stands in for the defaults.
            own = [measure for key, measure in measures.items() if key in self.own_budgets]
            return own + self.broken(self.baseline, self._usual)
        return list(measures.values())

    def _budget_basis(self, key: str) -> str:
        return (
            f"your budget {key}" if key in self.own_budgets else f"the default budget {key} for {self.precision.name}"
        )

    def _against_twin(self, probe: Probe, found: Comparison, rounding: Rounding) -> list[Measure]:
        if rounding == Rounding():
            return _measures(found, {}, "fp32")
        here, usual = (self._twin_error(each, rounding) for each in (probe.forced(), self.baseline))
        predicted = {name: max(here[name], usual[name]) for name in MARGINS}
        return self._within(found, predicted, f"what {self.precision.name} rounding explains")

    def _within(self, found: Comparison, predicted: Mapping[str, float], basis: str) -> list[Measure]:
        measures = _measures(found, predicted, basis)
        return [self._short_of_chance(measure, predicted, len(found.errors)) for measure in measures]

    def _short_of_chance(self, measure: Measure, predicted: Mapping[str, float], positions: int) -> Measure:
        """Where rounding loses much, the full margin would pass even unrelated logits, and the check could not fail."""
        if measure.name != "mean_error" or positions < MANY_POSITIONS:
            return measure
        expected = predicted[measure.name]
        halfway = max((expected + self._chance) / 2, LEAST_MARGIN * expected)
        return replace(measure, limit=min(measure.limit, max(halfway, FP32_LIMITS[measure.name])))

    @cached_property
    def _chance(self) -> float:
        """The mean error of the reference's own logits, given at the wrong positions."""
        right = self.reference(self.baseline, Rounding())
        shift = len(right.where) // 2
        wrong = replace(right, sketch=np.roll(right.sketch, shift, 0), logits=np.roll(right.logits, shift, 0))
        return float(compare(wrong, right).errors.mean())

    def _twin_error(self, probe: Probe, rounding: Rounding) -> dict[str, float]:
        if (probe, rounding) not in self._predictions:
            twin, exact = self.reference(probe, rounding), self.reference(probe, Rounding())
            self._predictions[probe, rounding] = compare(twin, exact).metrics()
        return self._predictions[probe, rounding]

    @cached_property
    def _predictions(self) -> dict[tuple[Probe, Rounding], dict[str, float]]:
        return {}

    @cached_property
    def _usual(self) -> Comparison:
        return compare(self.artifact(self.baseline), self.reference(self.baseline, Rounding()))


def _measures(found: Comparison, predicted: Mapping[str, float], basis: str) -> list[Measure]:
    metrics = found.metrics()
    samples = {"max_error": FEWEST_FOR_A_MEAN, "mean_error": len(found.errors), "mean_kl": len(found.kl)}
    return [
        Measure(name, metrics[name], max(floor, MARGINS[name] * predicted.get(name, 0)), basis)
        for name, floor in FP32_LIMITS.items()
        if samples[name] >= FEWEST_FOR_A_MEAN
    ]
