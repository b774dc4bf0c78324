"""From ratios of times to a decision. One sample is one pair of fresh loads, since the load is what varies."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Verdict = Literal["faster", "same", "slower", "too noisy"]
# The old side's times and the new side's, for each turn on one pair of loads.
Pairs = Sequence[tuple[Mapping[str, float], Mapping[str, float]]]
FEWEST_LOADS, MOST_LOADS = 4, 30
# A slowdown must still stand after this many more loads.
_CONFIRMING = 2


@dataclass(frozen=True)
class Interval:
    """The new time over the old, with 95% confidence."""

    low: float
    ratio: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio - 1:+.1%} (95% interval {self.low - 1:+.1%} to {self.high - 1:+.1%})"


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    intervals: Mapping[str, Interval]
    loads: int
    how: str = ""

    def __str__(self) -> str:
        found = ", ".join(f"{name.removesuffix('_ms')} {interval}" for name, interval in self.intervals.items())
        return f"{found}, over {self.loads} loads of each{self.how}"


def interval(ratios: Sequence[float]) -> Interval:
    """Tukey and McLaughlin's, around a trimmed mean of logarithms, so that one unlucky load does not widen it."""
    # mstats.trimmed_mean_ci is far slower to import and to call, and in scipy 1.17 it raises when nothing is cut.
    from scipy.special import stdtrit

    values, cut = np.sort(np.log(ratios)), (len(ratios) - 1) // 5
    kept = values[cut : len(values) - cut]
    error = values.clip(kept[0], kept[-1]).std(ddof=1) * math.sqrt(len(values)) / len(kept)
    centre, half = kept.mean(), stdtrit(len(kept) - 1, 0.975) * error
    return Interval(math.exp(centre - half), math.exp(centre), math.exp(centre + half))


def decide(
    sample: Callable[[], Mapping[str, float]], limit: float, out_of_time: Callable[[], bool] = lambda: False
) -> Decision:
    """Sample until every metric's interval is under `limit`, or one is over it and stays there."""
    ratios: dict[str, list[float]] = {}
    over = 0
    for loads in range(1, MOST_LOADS + 1):
        for name, ratio in sample().items():
            ratios.setdefault(name, []).append(ratio)
        if loads < FEWEST_LOADS:
            continue
        found = {name: interval(values) for name, values in ratios.items()}
        if all(each.high <= limit for each in found.values()):
            gain = any(each.high < 1 and each.ratio < 1 / limit for each in found.values())
            return Decision("faster" if gain else "same", found, loads)
        over = over + 1 if any(each.low > limit for each in found.values()) else 0
        if over > _CONFIRMING:
            return Decision("slower", found, loads)
        if not over and loads >= 2 * FEWEST_LOADS and out_of_time():
            break
    # At the end, a change that is certainly there, and most likely over the limit, is a slowdown too.
    slower = any(each.ratio > limit and each.low > (1 if limit > 1 else limit) for each in found.values())
    return Decision("slower" if slower else "too noisy", found, loads)


def keeps_up_at_best(sample: Callable[[], Pairs], limit: float) -> bool:
    """For a wide limit. Noise only adds time, so each side's best times settle long before its typical ones."""
    turns = list(sample())
    # The old side may not have had a clear run yet, so an early pass must be well under the limit.
    for bound in [math.sqrt(limit)] * 2 + [limit] * 5:
        turns += sample()
        old, new = ({name: min(turn[side][name] for turn in turns) for name in turns[0][0]} for side in (0, 1))
        if all(new[name] <= bound * old[name] for name in old):
            return True
    return False
