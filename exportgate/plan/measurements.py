"""Requests for time and memory. `run/timings.py` does them, with the machine to itself."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exportgate.plan.request import Request, T_co
from exportgate.timing.speed_verdict import Decision
from exportgate.timing.stopwatch import RequestTimes


@dataclass(frozen=True)
class Measurement(Request[T_co]):
    """A request whose result depends on how fast the machine is at that moment."""


@dataclass(frozen=True)
class TimedLoad:
    """One fresh load of a model, with the requests that it then served."""

    # None for a server, which is not ours to load.
    seconds: float | None
    requests: Sequence[RequestTimes]


@dataclass(frozen=True)
class TimeLoad(Measurement[TimedLoad]):
    """The times of one load, as the artifact would be served. Loads differ, so several are asked for."""

    # It only tells the loads apart, since equal requests are done once.
    number: int


@dataclass(frozen=True)
class TimeOtherSizes(Measurement[Mapping[str, Sequence[RequestTimes]]]):
    """A few requests of each of the `other_sizes` of its workloads, on one load, by their labels."""


@dataclass(frozen=True)
class TimeInYardsticks(Measurement[Mapping[str, float]]):
    """Its times on one thread, as multiples of a fixed piece of work that is timed beside it. History plots these."""


@dataclass(frozen=True)
class PeakMemory(Measurement[int]):
    """Its peak memory in bytes, in a process that holds only the runtime."""


@dataclass(frozen=True)
class TimeBesidePyTorch(Measurement[Decision]):
    """A whole request's time over PyTorch's, with loads added until it is clear of the `limit`."""

    limit: float


@dataclass(frozen=True)
class SameAsBaseline:
    """It does the same work as the baseline's artifact, so there is nothing to time."""

    why: str


@dataclass(frozen=True)
class TimedBesideBaseline:
    """How the artifact's times compare with those of the baseline's, and whether the two shared one core."""

    decision: Decision
    on_one_core: bool


@dataclass(frozen=True)
class BaselineUnavailable:
    """The baseline's artifact cannot run beside the new one."""

    why: str
    cure: str


@dataclass(frozen=True)
class TimeBesideBaseline(Measurement[SameAsBaseline | TimedBesideBaseline | BaselineUnavailable]):
    """Its times over those of the baseline's artifact, with loads added until they are clear of the `limit`."""

    limit: float


def pooled_seconds(requests: Sequence[RequestTimes]) -> dict[str, list[float]]:
    """Return all the samples of some requests, by the name of the budget that limits them."""
    pooled: dict[str, list[float]] = {}
    for request in requests:
        for name, samples in request.samples().items():
            if samples:
                pooled.setdefault(name, []).extend(samples)
    return pooled


def median_milliseconds(loads: Sequence[TimedLoad]) -> dict[str, float]:
    """Return the median of the loads' medians, by the name of the budget that limits it."""
    medians: dict[str, list[float]] = {}
    for load in loads:
        for name, seconds in pooled_seconds(load.requests).items():
            medians.setdefault(name, []).append(statistics.median(seconds))
    return {name: 1000 * statistics.median(seconds) for name, seconds in medians.items()}
