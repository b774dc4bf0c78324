"""From ratios of times to a verdict on speed. One sample is one pair of fresh loads, since the load is what varies."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

SpeedVerdict = Literal["faster", "same", "slower", "too noisy"]
# One side's times in one turn, by metric.
TurnTimes = Mapping[str, float]
# The old side's times and the new side's, for each turn on one pair of loads.
PairedTurns = Sequence[tuple[TurnTimes, TurnTimes]]

FEWEST_LOADS = 4
MOST_LOADS = 30
# Running out of time ends the sampling only after this many.
_FEWEST_LOADS_IF_NOISY = 2 * FEWEST_LOADS
# A slowdown must still stand after this many more loads.
_CONFIRMING_LOADS = 2
# After its first load, `keeps_up_at_best` tries this many with a stricter limit, then this many with the limit itself.
_EARLY_LOADS = 2
_LATER_LOADS = 5


@dataclass(frozen=True)
class RatioInterval:
    """The new time over the old, with its 95% confidence interval."""

    low: float
    ratio: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio - 1:+.1%} (95% interval {self.low - 1:+.1%} to {self.high - 1:+.1%})"


@dataclass(frozen=True)
class Decision:
    """Whether the new side is slower than the old, with the evidence."""

    verdict: SpeedVerdict
    # By metric.
    intervals: Mapping[str, RatioInterval]
    loads: int
    # How the sides were timed, as the end of a sentence.
    how: str = ""

    def __str__(self) -> str:
        ratios = ", ".join(f"{name.removesuffix('_ms')} {interval}" for name, interval in self.intervals.items())
        return f"{ratios}, from {self.loads} rounds{self.how}"


def interval(ratios: Sequence[float]) -> RatioInterval:
    """Return the typical ratio with its interval.

    It is Tukey and McLaughlin's, around a trimmed mean of logarithms, so that one unlucky load does not widen it.
    """
    # mstats.trimmed_mean_ci is far slower to import and to call, and in scipy 1.17 it raises when nothing is cut.
    from scipy.special import stdtrit

    logs = np.sort(np.log(ratios))
    count = len(logs)
    # Just under a fifth is cut from each end.
    cut = (count - 1) // 5
    trimmed = logs[cut : count - cut]
    winsorised = logs.clip(trimmed[0], trimmed[-1])
    standard_error = winsorised.std(ddof=1) * math.sqrt(count) / len(trimmed)
    half_width = stdtrit(len(trimmed) - 1, 0.975) * standard_error
    centre = trimmed.mean()
    return RatioInterval(math.exp(centre - half_width), math.exp(centre), math.exp(centre + half_width))


def decide_speed(
    sample: Callable[[], Mapping[str, float]], limit: float, out_of_time: Callable[[], bool] = lambda: False
) -> Decision:
    """Sample until every metric's interval is under `limit`, or one is over it and stays there.

    `sample` loads both sides afresh, and returns the new time over the old for each metric.
    """
    ratios: dict[str, list[float]] = {}
    loads_over_limit = 0
    for loads in range(1, MOST_LOADS + 1):
        for name, ratio in sample().items():
            ratios.setdefault(name, []).append(ratio)
        if loads < FEWEST_LOADS:
            continue
        intervals = {name: interval(values) for name, values in ratios.items()}
        if all(each.high <= limit for each in intervals.values()):
            return Decision(_verdict_within_limit(intervals.values(), limit), intervals, loads)
        if any(each.low > limit for each in intervals.values()):
            loads_over_limit += 1
            if loads_over_limit > _CONFIRMING_LOADS:
                return Decision("slower", intervals, loads)
        else:
            loads_over_limit = 0
            if loads >= _FEWEST_LOADS_IF_NOISY and out_of_time():
                break
    return Decision(_verdict_at_the_end(intervals.values(), limit), intervals, loads)


def _verdict_within_limit(intervals: Collection[RatioInterval], limit: float) -> SpeedVerdict:
    """Return "faster" for a gain that is certain, and as large as a loss that would have failed. Otherwise "same"."""
    has_gain = any(each.high < 1 and each.ratio < 1 / limit for each in intervals)
    return "faster" if has_gain else "same"


def _verdict_at_the_end(intervals: Collection[RatioInterval], limit: float) -> SpeedVerdict:
    """Return the verdict once the loads or the time have run out.

    It is "slower" for a change that is certainly there, and most likely over the limit. Otherwise it is "too noisy".
    """
    # A limit under 1 asks for a speed-up, and falling short of that is what must be certain.
    certainly_over = min(1, limit)
    is_slower = any(each.ratio > limit and each.low > certainly_over for each in intervals)
    return "slower" if is_slower else "too noisy"


def keeps_up_at_best(sample: Callable[[], PairedTurns], limit: float) -> bool:
    """Return whether the new side's best times are within `limit` of the old side's. It suits only a wide limit.

    Noise only adds time, so each side's best times settle long before its typical ones.
    """
    turns = list(sample())
    # The old side may not have had a clear run yet, so an early pass must be well under the limit.
    bounds = [math.sqrt(limit)] * _EARLY_LOADS + [limit] * _LATER_LOADS
    for bound in bounds:
        turns += sample()
        old_best = _best_times([old for old, _ in turns])
        new_best = _best_times([new for _, new in turns])
        if all(new_best[name] <= bound * old_best[name] for name in old_best):
            return True
    return False


def _best_times(turns: Sequence[TurnTimes]) -> dict[str, float]:
    return {name: min(turn[name] for turn in turns) for name in turns[0]}
