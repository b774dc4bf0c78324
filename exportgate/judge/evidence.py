"""What judging has found. It decides whether a check may pass, and the check's test report carries it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from exportgate.core.errors import GateError, Inconclusive, NotChecked, OnlyMeasured
from exportgate.metrics.measure import Measure, Metric
from exportgate.pipelines.probe import Probe
from exportgate.plan.pairing import Pairing

# The detail that holds the error at each position of the probe with the worst measure.
BY_POSITION = "by_position"
_MOST_LISTED = 4


@dataclass(frozen=True)
class Mismatch:
    """A probe that was answered wrongly, with what a diagnosis needs in order to try others in the same way."""

    probe: Probe
    pairing: Pairing
    # Whether the artifact was held against its own answers, and not against the reference's.
    against_itself: bool = False


@dataclass
class Evidence:
    """What was compared, and what that showed. `require_proof` says whether it is enough for a pass."""

    # How many values, tensors or texts were held against something.
    compared: int = 0
    # What is wrong. Any problem fails the check.
    problems: list[str] = field(default_factory=list)
    mismatch: Mismatch | None = None
    # Whether the problem leaves the cell's other checks nothing to add.
    ends_the_cell: bool = False
    # Why the check cannot tell, each with what would settle it.
    doubts: list[str] = field(default_factory=list)
    # The parts of its claim that are out of reach by design, each in a few words. The notes and the card list them.
    not_checked: list[str] = field(default_factory=list)
    # Why it has nothing to hold its values against, if it is only a measurement.
    unjudged: str | None = None
    # The worst value of each metric, and the numbers that are only reported.
    worst_values: dict[Metric, float] = field(default_factory=dict)
    recorded: dict[str, float] = field(default_factory=dict)
    # The measure that uses most of its limit.
    worst: Measure | None = None
    # What the reports show beside the numbers: examples and curves. It must fit in JSON.
    details: dict[str, Any] = field(default_factory=dict)
    # Series of times, for pytest-benchmark.
    samples: list[dict[str, object]] = field(default_factory=list)

    @classmethod
    def of_problems(cls, compared: int, problems: Iterable[str]) -> Self:
        """Return the evidence of looking at some things. Only the first few problems are spelt out."""
        found = list(problems)
        listed = found[:_MOST_LISTED]
        if len(found) > _MOST_LISTED:
            listed.append(f"... and {len(found) - _MOST_LISTED} more")
        return cls(compared, listed)

    @classmethod
    def of_measures(cls, *measures: Measure) -> Self:
        """Return the evidence of some values with their limits. Each that is over its limit is a problem."""
        evidence = cls.of_problems(len(measures), [str(measure) for measure in measures if not measure.holds])
        evidence.add(0, {measure.metric: measure.value for measure in measures}, measures)
        return evidence

    @property
    def metrics(self) -> dict[str, float]:
        """All its numbers, by name."""
        return {metric.name: value for metric, value in self.worst_values.items()} | self.recorded

    def add(self, compared: int, values: Mapping[Metric, float], measures: Iterable[Measure] = ()) -> None:
        """Count a comparison. Over several probes, each metric keeps its worst value.

        A measure that is over its limit does not become a problem here. `of_measures` does that.
        """
        self.compared += compared
        for metric, value in values.items():
            self.worst_values[metric] = max(value, self.worst_values.get(metric, value), key=metric.loss)
        for measure in measures:
            if self.worst is None or measure.fraction_used > self.worst.fraction_used:
                self.worst = measure

    def record(self, **values: float) -> None:
        """Keep numbers that are only reported."""
        self.recorded |= values

    def merge(self, other: "Evidence") -> None:
        """Take in the evidence of a later step of the same check."""
        self.add(other.compared, other.worst_values, [other.worst] if other.worst else [])
        self.recorded |= other.recorded
        self.problems += other.problems
        self.mismatch = self.mismatch or other.mismatch
        self.ends_the_cell |= other.ends_the_cell
        self.doubts += other.doubts
        self.not_checked += other.not_checked
        self.unjudged = other.unjudged or self.unjudged
        self.samples += other.samples
        for name, detail in other.details.items():
            # Only the curve that belongs to the worst measure is kept.
            if name != BY_POSITION or self.worst is other.worst:
                self.details[name] = detail

    def require_proof(self) -> None:
        """Raise unless a check that found no problem may pass: it must have compared something, and be able to tell."""
        if self.doubts:
            raise Inconclusive(self.doubts[0])
        if self.compared:
            return
        if self.not_checked:
            raise NotChecked("; ".join(self.not_checked))
        if self.unjudged:
            raise OnlyMeasured(self.unjudged)
        raise GateError("This check found nothing to compare, so it proved nothing.")
