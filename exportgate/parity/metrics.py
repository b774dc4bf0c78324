"""What is measured, which way is better, and how a value stands against its limit."""

import math
from dataclasses import dataclass, field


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


@dataclass(frozen=True)
class Measure:
    metric: Metric
    value: float
    limit: float
    # What sets the limit, in words.
    basis: str = ""
    # A value that is within the limit and worse than this could as well come from a wrong artifact.
    doubt: float | None = None

    @property
    def load(self) -> float:
        """The share of the limit that is used. Over 1 fails."""
        used, allowed = map(self.metric.loss, (self.value, self.limit))
        if math.isinf(used):
            return math.inf
        return used / allowed if allowed > 0 else (math.inf if used > 0 else 0.0)

    @property
    def holds(self) -> bool:
        return self.load <= 1

    @property
    def in_doubt(self) -> bool:
        """A limit that is not finite, as from a twin that overflowed, would pass anything."""
        beyond = self.doubt is not None and self.metric.loss(self.value) > self.metric.loss(self.doubt)
        return beyond or (self.holds and math.isinf(self.metric.loss(self.limit)))

    def __str__(self) -> str:
        side = "under" if self.metric.best else "over"
        return f"{self.metric.name} is {self.value:.3g}, {side} the limit of {self.limit:.3g} ({self.basis})"
