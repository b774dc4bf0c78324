"""What one check found, which decides whether it may pass, and which its test report carries to report.json."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from exportgate.core.errors import GateError, Inconclusive, NotChecked, OnlyMeasured
from exportgate.metrics.measure import Measure, Metric


@dataclass
class Evidence:
    # How many values, tensors or texts were held against something.
    compared: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    worst: Measure | None = None
    # Why the check cannot tell, each with what would settle it.
    doubts: list[str] = field(default_factory=list)
    # The parts of its claim that are out of reach by design, each in a few words. The grid and the card list them.
    not_checked: list[str] = field(default_factory=list)
    # Why it has nothing to hold its values against, if it is only a measurement.
    unjudged: str | None = None
    # What the reports show beside the numbers: examples and curves. It must fit in JSON.
    details: dict[str, Any] = field(default_factory=dict)
    # Series of times, for pytest-benchmark.
    samples: list[dict[str, object]] = field(default_factory=list)

    def add(self, compared: int, values: Mapping[Metric, float], measures: Iterable[Measure] = ()) -> None:
        """Over several probes, each metric keeps its worst value."""
        self.compared += compared
        for metric, value in values.items():
            self.metrics[metric.name] = max(value, self.metrics.get(metric.name, value), key=metric.loss)
        self.worst = max(
            [*measures, *filter(None, [self.worst])], key=lambda measure: measure.fraction_used, default=None
        )

    def record(self, **values: float) -> None:
        """Numbers that are only reported."""
        self.metrics |= values

    def require_proof(self) -> None:
        """A check that raised nothing passes only if it compared something, and could tell."""
        if self.doubts:
            raise Inconclusive(self.doubts[0])
        if self.compared:
            return
        if self.not_checked:
            raise NotChecked("; ".join(self.not_checked))
        if self.unjudged:
            raise OnlyMeasured(self.unjudged)
        raise GateError("This check found nothing to compare, so it proved nothing.")
