"""The limits that turn metrics into a verdict. docs/verdicts.md derives them."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from exportgate.core.errors import GateError
from exportgate.core.precision import PRECISIONS, Precision, Rounding
from exportgate.parity.answer import Answer
from exportgate.parity.evidence import Measure
from exportgate.parity.metrics import Comparison, compare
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
# A twin is one draw of the rounding. Some inputs tip a model one way or another, so a near miss gets further draws.
NEAR_MISS, MORE_DRAWS = 3.0, 6

# Each budget on quality: the metric that it limits, and its default for each of PRECISIONS.
QUALITY_BUDGETS = {
    "max_kl": ("mean_kl", (1e-6, 1e-3, 1e-2, 0.02, 0.25)),
    "min_top1": ("top1", (0.99, 0.97, 0.93, 0.9, 0.7)),
    "max_cer": ("cer", (0.005, 0.01, 0.02, 0.02, 0.1)),
    "max_wer": ("wer", (0.01, 0.02, 0.03, 0.05, 0.2)),
    "min_cosine": ("cosine", (0.99999, 0.999, 0.995, 0.98, 0.9)),
    "min_neighbours": ("neighbours", (0.99, 0.97, 0.93, 0.85, 0.6)),
}
_SHARES = ("min_top1", "min_neighbours")


@dataclass(frozen=True)
class Policy:
    precision: Precision
    own_budgets: Mapping[str, float]
    # Natural text, on which the usual error of a precision is measured.
    baseline: Probe
    reference: Callable[[Probe, Rounding], Answer]
    artifact: Callable[[Probe], Answer]
    miniature: bool = False
    # A probe's answer from a twin that leaves memory at once. With none, the first twin decides.
    redrawn: Callable[[Probe, Rounding], Answer] | None = None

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

    def lossy(self, metrics: Mapping[str, float], count: int, keys: Mapping[str, bool]) -> list[Measure]:
        """Whether the error, explained or not, is over the budget. `keys` say which budgets hold by default."""
        # Random weights have no quality to lose. The user's budgets hold, and the twin stands in for the defaults.
        stand_in = self.miniature and self.precision.twin is not None
        measures = self.broken(self.baseline, self._usual) if stand_in else []
        for key in (key for key, usual in keys.items() if key in self.own_budgets or (usual and not stand_in)):
            name, limit, basis = QUALITY_BUDGETS[key][0], self._budget(key, count), self._budget_basis(key)
            if name not in metrics and key in self.own_budgets:
                raise GateError(f"There are too few inputs to measure {key}. Add some, or remove that budget.")
            # Against transcripts, the original's own mistakes count only where the user wrote both them and the budget.
            names = [name, f"added_{name}", *([f"own_transcript_{name}"] if key in self.own_budgets else [])]
            measures += [Measure(each, metrics[each], limit, basis) for each in names if each in metrics]
        return measures

    def unexplained(self) -> bool:
        """Whether the error on natural input is more than the precision explains."""
        return not all(measure.holds for measure in self.broken(self.baseline, self._usual))

    def _budget(self, key: str, count: int) -> float:
        if key in self.own_budgets:
            return self.own_budgets[key]
        usual = QUALITY_BUDGETS[key][1][PRECISIONS.index(self.precision.name)]
        if key in _SHARES and count < MANY_POSITIONS:
            # Among few positions each near-tie is several per cent, so the default allows for sampling error.
            return max(0, usual - 3 * math.sqrt(usual * (1 - usual) / count) - 1 / count)
        return usual

    def _budget_basis(self, key: str) -> str:
        return (
            f"your budget {key}" if key in self.own_budgets else f"the default budget {key} for {self.precision.name}"
        )

    def _against_twin(self, probe: Probe, found: Comparison, rounding: Rounding) -> list[Measure]:
        exact = rounding == Rounding()
        twins = [] if exact else [self._twin_error(each, rounding) for each in (probe.forced(), self.baseline)]
        basis = "fp32" if exact else f"what {self.precision.name} rounding explains"
        for draw in itertools.count(1):
            predicted = {name: max([0, *(twin.get(name, 0) for twin in twins)]) for name in MARGINS}
            measures = self._within(found, predicted, basis) if twins else _measures(found, {}, basis)
            # Not on natural text, where a slight fault that is everywhere would hide behind the worst of the draws.
            near = probe != self.baseline and 1 < max(measure.load for measure in measures) <= NEAR_MISS
            if not (self.redrawn and near) or draw > MORE_DRAWS:
                break
            other = self.redrawn(probe.forced(), replace(rounding, draw=draw))
            twins.append(compare(other, self.reference(probe.forced(), Rounding())).metrics())
        return measures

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
