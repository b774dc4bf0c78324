"""What one check measured, which its test report carries to the grid and report.json."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

HIGHER_IS_BETTER = ("top1", "cosine", "neighbours", "speedup", "tokens_per_second")


@dataclass(frozen=True)
class Measure:
    name: str
    value: float
    limit: float
    # What sets the limit, in words.
    basis: str = ""

    @property
    def load(self) -> float:
        """The share of the limit that is used. Over 1 fails."""
        if self.name == "speedup":
            return self.limit / self.value if self.value > 0 else math.inf
        used, allowed = (1 - self.value, 1 - self.limit) if self.name in HIGHER_IS_BETTER else (self.value, self.limit)
        if math.isnan(used):
            return math.inf
        return used / allowed if allowed > 0 else (math.inf if used > 0 else 0.0)

    @property
    def holds(self) -> bool:
        return self.load <= 1

    def __str__(self) -> str:
        side = "under" if self.name in HIGHER_IS_BETTER else "over"
        return f"{self.name} is {self.value:.3g}, {side} the limit of {self.limit:.3g} ({self.basis})"


@dataclass
class Evidence:
    # How many things were really compared. A check of ours that passes with none is an error.
    compared: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    worst: Measure | None = None
    # What the reports show beside the numbers: examples and curves. It must fit in JSON.
    details: dict[str, Any] = field(default_factory=dict)
    # Series of times, for pytest-benchmark.
    samples: list[dict[str, Any]] = field(default_factory=list)

    def add(self, compared: int, metrics: Mapping[str, float], measures: Iterable[Measure] = ()) -> None:
        """Over several probes, each metric keeps its worst value."""
        self.compared += compared
        for name, value in metrics.items():
            pick = min if name in HIGHER_IS_BETTER else max
            self.metrics[name] = pick(value, self.metrics.get(name, value))
        self.worst = max([*measures, *filter(None, [self.worst])], key=lambda measure: measure.load, default=None)
