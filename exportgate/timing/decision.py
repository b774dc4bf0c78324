"""From ratios of times to a decision. One sample is one pair of fresh loads, since the load is what varies."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["faster", "same", "slower", "too noisy"]
FEWEST_LOADS, MOST_LOADS = 4, 30
# A slowdown must still stand after this many more loads.
_CONFIRMING = 2
# Student's t at 97.5%, by degrees of freedom from 1.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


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
    values, cut = sorted(map(math.log, ratios)), (len(ratios) - 1) // 5
    kept = values[cut : len(values) - cut]
    spread = statistics.stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    freedom, centre = len(kept) - 1, statistics.fmean(kept)
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.65 / freedom
    half = t * spread * math.sqrt(len(values)) / len(kept)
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


def screen(
    sample: Callable[[], Mapping[str, float]], limit: float, out_of_time: Callable[[], bool] = lambda: False
) -> Decision | None:
    """For a wide limit: None if a few loads are under it, or fewer are well under. Otherwise fresh loads decide."""
    found = []
    for bound in [math.sqrt(limit)] * (FEWEST_LOADS - 1) + [limit]:
        found.append(sample())
        if all(statistics.median(each[name] for each in found) <= bound for name in found[0]):
            return None
    decision = decide(sample, limit, out_of_time)
    return decision if decision.verdict in ("slower", "too noisy") else None
