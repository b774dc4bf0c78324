"""What is measured, which way is better, and how a value stands against its limit."""

import math
from dataclasses import dataclass, field, replace

# The range of significant digits with which a value is shown.
_FEWEST_DIGITS = 3
_MOST_DIGITS = 7


@dataclass(frozen=True)
class Metric:
    """A quantity that can be measured. Metrics of one name are equal, so a head may give one other defaults."""

    name: str
    # The value that cannot be bettered: 0 for an error or a time, 1 for a share or a cosine, infinity for a speed-up.
    best: float = field(default=0.0, compare=False)
    # The key in models.toml that limits it.
    budget: str | None = field(default=None, compare=False)
    # That key's default for fp32, fp16, bf16, int8 and int4. With none, only the user's own budget holds.
    defaults: tuple[float, ...] = field(default=(), compare=False)
    # By how much it may vary by chance in any export. Only a metric with this is held to a baseline's value.
    noise: float | None = field(default=None, compare=False)
    # Whether it is a share of the positions, so that among few of them each near-tie is several per cent.
    counted: bool = field(default=False, compare=False)
    # What a message calls it, where its name would mislead.
    words: str = field(default="", compare=False)

    def loss(self, value: float) -> float:
        """Return how far a value is from the best, so that larger is worse for every metric. NaN is the worst."""
        if math.isnan(value):
            return math.inf
        if math.isinf(self.best):
            return 1 / value if value > 0 else math.inf
        if self.best == 0:
            return value
        return self.best - value


MAX_ERROR = Metric("max_error")
MEAN_ERROR = Metric("mean_error", noise=2e-4)
MEAN_KL = Metric("mean_kl", budget="max_kl", defaults=(1e-6, 1e-3, 1e-2, 0.02, 0.25), noise=1e-6)
TOP1 = Metric(
    "top1",
    best=1,
    budget="min_top1",
    defaults=(0.99, 0.97, 0.93, 0.9, 0.7),
    noise=0.01,
    counted=True,
    words="top-1 agreement with the source",
)
# The share of the values of a module's integer and boolean outputs that differ.
CHANGED_SHARE = Metric("changed_share")
PERPLEXITY_RATIO = Metric("perplexity_ratio")
# The 99th percentile of KL over positions.
P99_KL = Metric("p99_kl", budget="max_p99_kl")
# The largest mean KL of any kind of text.
KIND_KL = Metric("kind_kl", budget="max_kind_kl")


@dataclass(frozen=True)
class Measure:
    """A metric's value, beside the limit that it is held to. As a string, it says how the limit is broken."""

    metric: Metric
    value: float
    limit: float
    # What sets the limit, in words.
    basis: str = ""
    # A value that is worse than this proves nothing even within the limit, since a wrong artifact could give it too.
    doubt: float | None = None
    # The value's confidence interval, where it is of a sample of inputs.
    interval: tuple[float, float] | None = None

    @property
    def fraction_used(self) -> float:
        """The fraction of the tolerance that is used. Over 1 fails."""
        used = self.metric.loss(self.value)
        allowed = self.metric.loss(self.limit)
        if math.isinf(used):
            return math.inf
        if allowed > 0:
            return used / allowed
        return math.inf if used > 0 else 0.0

    @property
    def holds(self) -> bool:
        """Whether the value is within its limit."""
        return self.fraction_used <= 1

    @property
    def settled(self) -> bool:
        """Whether all of the value's interval is on one side of the limit."""
        if self.interval is None:
            return True
        return all(replace(self, value=end).holds == self.holds for end in self.interval)

    @property
    def in_doubt(self) -> bool:
        """Whether the limit is too loose for this value to prove anything."""
        loss = self.metric.loss
        if self.doubt is not None and loss(self.value) > loss(self.doubt):
            return True
        # A limit that is not finite, as from a twin that overflowed, would pass anything.
        return self.holds and math.isinf(loss(self.limit))

    def __str__(self) -> str:
        name = self.metric.words or self.metric.name
        side = "under" if self.metric.best else "over"
        if self.interval is None:
            return f"{name} is {self.value:.3g}, {side} the limit of {self.limit:.3g} ({self.basis})"
        value = figure(self.value)
        limit = figure(self.limit)
        interval = f"{figure(self.interval[0])} to {figure(self.interval[1])}"
        if self.settled:
            return f"{name} is {value}, {side} the limit of {limit} ({self.basis}; interval {interval})"
        return f"{name} is {value}, and the limit of {limit} ({self.basis}) is inside its interval, {interval}"


def figure(value: float | None) -> str:
    """Return a metric's value as text. None stands for what is not finite, as null does in a report.

    Near 1, the digits that count are those of the distance from it, so a cosine of 0.99993 keeps them all.
    """
    if value is None:
        return "inf"
    digits = _FEWEST_DIGITS
    while digits < _MOST_DIGITS and abs(value - 1) < 10 ** (1 - digits):
        digits += 1
    if 1 < value < 2:
        # The leading 1 takes up a digit.
        digits += 1
    return f"{value:.{digits}g}"
