"""What is measured, which way is better, and how a value stands against its limit."""

import math
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Metric:
    """Metrics of one name are equal, so a head may give one of them other defaults."""

    name: str
    # The value that cannot be bettered: 0 for an error or a time, 1 for a share or a cosine, infinity for a speed-up.
    best: float = field(default=0.0, compare=False)
    # The key in models.toml that limits it, and its default for each of PRECISIONS. With none, only the user's holds.
    budget: str | None = field(default=None, compare=False)
    defaults: tuple[float, ...] = field(default=(), compare=False)
    # How much of it is chance in any export. Only a metric with this is held to a baseline's value.
    noise: float | None = field(default=None, compare=False)
    # Whether it is a share of the positions, so that among few of them each near-tie is several per cent.
    counted: bool = field(default=False, compare=False)

    def loss(self, value: float) -> float:
        """How far a value is from the best."""
        if math.isinf(self.best):
            return 1 / value if value > 0 else math.inf
        return math.inf if math.isnan(value) else self.best - value if self.best else value


MAX_ERROR = Metric("max_error")
MEAN_ERROR = Metric("mean_error", noise=2e-4)
MEAN_KL = Metric("mean_kl", budget="max_kl", defaults=(1e-6, 1e-3, 1e-2, 0.02, 0.25), noise=1e-6)
TOP1 = Metric("top1", 1, "min_top1", (0.99, 0.97, 0.93, 0.9, 0.7), noise=0.01, counted=True)
PERPLEXITY_RATIO = Metric("perplexity_ratio")
# The 99th percentile of KL over positions, and the largest mean KL of any kind of text.
P99_KL, KIND_KL = Metric("p99_kl", budget="max_p99_kl"), Metric("kind_kl", budget="max_kind_kl")


@dataclass(frozen=True)
class Measure:
    metric: Metric
    value: float
    limit: float
    # What sets the limit, in words.
    basis: str = ""
    # A value that is within the limit and worse than this could as well come from a wrong artifact.
    doubt: float | None = None
    # The value's confidence interval, where it is of a sample of inputs.
    interval: tuple[float, float] | None = None

    @property
    def fraction_used(self) -> float:
        """The share of the limit that is used. Over 1 fails."""
        used, allowed = map(self.metric.loss, (self.value, self.limit))
        if math.isinf(used):
            return math.inf
        return used / allowed if allowed > 0 else (math.inf if used > 0 else 0.0)

    @property
    def holds(self) -> bool:
        return self.fraction_used <= 1

    @property
    def settled(self) -> bool:
        """Whether all of its interval is on one side of the limit."""
        return all(replace(self, value=end).holds == self.holds for end in self.interval or ())

    @property
    def in_doubt(self) -> bool:
        """A limit that is not finite, as from a twin that overflowed, would pass anything."""
        beyond = self.doubt is not None and self.metric.loss(self.value) > self.metric.loss(self.doubt)
        return beyond or (self.holds and math.isinf(self.metric.loss(self.limit)))

    def __str__(self) -> str:
        side = "under" if self.metric.best else "over"
        if self.interval is None:
            return f"{self.metric.name} is {self.value:.3g}, {side} the limit of {self.limit:.3g} ({self.basis})"
        value, limit, low, high = map(figure, (self.value, self.limit, *self.interval))
        if self.settled:
            return (
                f"{self.metric.name} is {value}, {side} the limit of {limit} ({self.basis}; interval {low} to {high})"
            )
        inside = f"is inside its interval, {low} to {high}"
        return f"{self.metric.name} is {value}, and the limit of {limit} ({self.basis}) {inside}"


def figure(value: float | None) -> str:
    """A report has null for what is not finite. Near 1, the digits that count are those of the distance from it."""
    if value is None:
        return "inf"
    places = next((places for places in range(3, 7) if abs(value - 1) >= 10 ** (1 - places)), 7)
    return f"{value:.{places + (1 < value < 2)}g}"
