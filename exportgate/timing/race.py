"""Times several sides interleaved on one request, to put them in order."""

import itertools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

from exportgate.timing.interleaving import Side, loaded, one_turn_of
from exportgate.timing.speed_verdict import RatioInterval, interval
from exportgate.timing.stopwatch import Stopwatch
from exportgate.timing.workload import Workload
from exportgate.workers.worker import Worker

# Two sides whose times are within this ratio count as equally fast.
MARGIN = 1.1
# There are more rounds than the fewest only while the order is unclear and time is left.
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 12
_PATIENCE_SECONDS = 45
# A round ends at whichever of these comes first.
_SECONDS_PER_ROUND = 1.0
_MOST_TURNS = 20

# By side: the seconds of a whole request in each round.
Times = Mapping[str, Sequence[float]]


def race(sides: Mapping[str, Side], beside: Mapping[str, Side], workload: Workload, one_core: bool) -> Times:
    """Return each side's seconds for a whole request, in each round.

    Rounds go on until it is clear which of `sides` are the fastest. Those `beside`, such as PyTorch, are timed for
    comparison: they are loaded only once, and do not decide when to stop.

    On `one_core`, the clock stops while another process has that core, so a busy machine changes little.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    times: dict[str, list[float]] = {name: [] for name in (*sides, *beside)}
    turn_numbers = itertools.count()
    with ExitStack() as stack:
        kept = {name: stack.enter_context(closing(side.start())) for name, side in beside.items()}
        for round_number in range(1, _MOST_ROUNDS + 1):
            with loaded(dict(enumerate(sides.values()))) as (numbered, _):
                fresh = dict(zip(sides, numbered.values(), strict=True))
                workers = fresh | kept
                cold = workers if round_number == 1 else fresh
                for worker in cold.values():
                    _warm_up(worker, workload, one_core)
                medians = _time_a_round(workers, workload, turn_numbers)
            for name, seconds in medians.items():
                times[name].append(seconds)
            if round_number < _FEWEST_ROUNDS:
                continue
            if _is_settled([times[name] for name in sides]) or time.monotonic() > deadline:
                break
    return times


def _warm_up(worker: Worker, workload: Workload, one_core: bool) -> None:
    worker.call("warming up", Stopwatch.warm_up, one_turn_of(workload))
    if one_core:
        worker.call("warming up", Stopwatch.share_a_core)


def _time_a_round(workers: Mapping[str, Worker], workload: Workload, turn_numbers: Iterator[int]) -> dict[str, float]:
    """Return each side's median time for a whole request. A different side goes first in each turn."""
    names = list(workers)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.monotonic() + _SECONDS_PER_ROUND
    for _ in range(_MOST_TURNS):
        first = next(turn_numbers) % len(names)
        for name in names[first:] + names[:first]:
            (request,) = workers[name].call("timing", Stopwatch.requests, one_turn_of(workload), 1)
            seconds[name].append(request.whole(workload.new_tokens))
        if time.monotonic() > deadline:
            break
    return {name: statistics.median(turns) for name, turns in seconds.items()}


def ratio(times: Sequence[float], other: Sequence[float]) -> RatioInterval:
    """Return the ratio of one side's times to another's, taken round for round."""
    return interval([ours / theirs for ours, theirs in zip(times, other, strict=True)])


def is_slower(times: Sequence[float], other: Sequence[float]) -> bool:
    """Return whether one side is slower than another beyond doubt, and by enough to matter."""
    slowdown = ratio(times, other)
    return slowdown.low > 1 and slowdown.ratio > MARGIN


def _is_settled(times_of_sides: Sequence[Sequence[float]]) -> bool:
    """Return whether each side is clearly within the margin of the fastest, or clearly beyond it."""
    fastest = min(times_of_sides, key=statistics.median)
    for times in times_of_sides:
        slowdown = ratio(times, fastest)
        if slowdown.low <= MARGIN <= slowdown.high:
            return False
    return True
