"""Times two sides interleaved, so that whatever else the machine does falls on both alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from exportgate.timing.speed_verdict import Decision, PairedTurns, TurnTimes, decide_speed, keeps_up_at_best
from exportgate.timing.stopwatch import Loadable, RequestTimes, Stopwatch
from exportgate.timing.workload import Workload
from exportgate.workers.worker import Worker, WorkerLauncher

# Short turns follow the noise more closely than whole requests would.
_TOKENS_PER_TURN = 7
# A round ends at whichever of these comes first. Loads differ more than turns do, so time is better spent on rounds.
_SECONDS_PER_LOAD = 1.0
_MOST_TURNS = 40
# After this long, a comparison that is still unclear is given up.
_PATIENCE_SECONDS = 150
# The limit for the rough comparison on several threads. A busy machine would take too long to show a smaller slowdown.
_GROSS_SLOWDOWN = 1.25
_LOADING = "loading to be timed"
_OLD = 0
_NEW = 1

# Takes the times of a request's steps, and returns those that are compared, by name.
Summarise = Callable[[RequestTimes], TurnTimes]


@dataclass(frozen=True)
class Side:
    """Something to time: a model that can be loaded, and how to start the process that loads it."""

    source: Loadable
    launcher: WorkerLauncher

    def start(self) -> Worker:
        """Return a new worker that holds a Stopwatch on the loaded model."""
        return Worker(self.launcher).hold(_LOADING, Stopwatch, self.source)


def medians(request: RequestTimes) -> dict[str, float]:
    """Return the median of each of a request's times."""
    return {name: statistics.median(samples) for name, samples in request.samples().items() if samples}


def _minima(request: RequestTimes) -> dict[str, float]:
    return {name: min(samples) for name, samples in request.samples().items() if samples}


def one_turn_of(workload: Workload) -> Workload:
    """Return the shortened request that a side serves in one turn."""
    return replace(workload, new_tokens=min(workload.new_tokens, _TOKENS_PER_TURN))


def compare_sides(old: Side, new: Side, workload: Workload, limit: float, metrics: Summarise = medians) -> Decision:
    """Decide whether the new side is slower. `limit` is the largest acceptable ratio of the new time to the old.

    `metrics` turns the times of one request into those that are compared.
    """
    decision = _decide(_PairTimer(old, new, workload, metrics), limit)
    return replace(decision, how=f", interleaved on {new.launcher.threads} threads")


def compare_on_one_core(old: Side, new: Side, workload: Workload, limit: float) -> Decision:
    """Decide whether the new side is slower, in a way that a busy machine hardly disturbs.

    The sides are compared closely on one thread, and then roughly on all, which shows lost parallelism.
    """
    timer = _PairTimer(_on_one_thread(old), _on_one_thread(new), workload, medians, share_a_core=True)
    on_one_core = replace(_decide(timer, limit), how=", interleaved on one core")
    if on_one_core.verdict not in ("same", "faster") or new.launcher.threads == 1:
        return on_one_core
    wide_limit = max(limit, _GROSS_SLOWDOWN)
    if keeps_up_at_best(_PairTimer(old, new, workload, _minima).time_a_round, wide_limit):
        return on_one_core
    on_all = compare_sides(old, new, workload, wide_limit)
    if on_all.verdict in ("same", "faster"):
        return on_one_core
    return replace(on_all, how=f"{on_all.how} (on one, it is no slower)")


def _on_one_thread(side: Side) -> Side:
    return replace(side, launcher=replace(side.launcher, threads=1))


def _decide(timer: "_PairTimer", limit: float) -> Decision:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    return decide_speed(timer.median_ratios, limit, out_of_time=lambda: time.monotonic() > deadline)


class _PairTimer:
    """Times two sides in rounds. They answer in the order A B, B A and so on, or both at once if they share a core."""

    def __init__(
        self, old: Side, new: Side, workload: Workload, summarise: Summarise, share_a_core: bool = False
    ) -> None:
        self._sides = {_OLD: old, _NEW: new}
        self._workload = one_turn_of(workload)
        self._summarise = summarise
        self._share_a_core = share_a_core
        # The sides take it in turn to be loaded first, and to answer first.
        self._orders = itertools.cycle([(_OLD, _NEW), (_NEW, _OLD)])

    def median_ratios(self) -> dict[str, float]:
        """Time one round, and return the median of the new time over the old for each metric."""
        turns = self.time_a_round()
        first_times, _ = turns[0]
        return {name: statistics.median(new[name] / old[name] for old, new in turns) for name in first_times}

    def time_a_round(self) -> PairedTurns:
        """Load both sides afresh, and return the times of their turns."""
        order = next(self._orders)
        with loaded({index: self._sides[index] for index in order}) as (workers, pool):
            self._warm_up(list(workers.values()), pool)
            turns = []
            deadline = time.monotonic() + _SECONDS_PER_LOAD
            while True:
                turns.append(self._time_a_turn(workers, order, pool))
                if not self._share_a_core:
                    turns.append(self._time_a_turn(workers, order[::-1], pool))
                if len(turns) >= _MOST_TURNS or time.monotonic() >= deadline:
                    return turns

    def _warm_up(self, workers: Sequence[Worker], pool: ThreadPoolExecutor) -> None:
        def warm_up(worker: Worker) -> None:
            worker.call("warming up", Stopwatch.warm_up, self._workload)

        if self._share_a_core:
            list(pool.map(warm_up, workers))
            for worker in workers:
                worker.call("warming up", Stopwatch.share_a_core)
        else:
            for worker in workers:
                warm_up(worker)

    def _time_a_turn(
        self, workers: Mapping[int, Worker], order: Sequence[int], pool: ThreadPoolExecutor
    ) -> tuple[TurnTimes, TurnTimes]:
        def time_one(index: int) -> TurnTimes:
            (request,) = workers[index].call("timing", Stopwatch.requests, self._workload, 1)
            return self._summarise(request)

        results = pool.map(time_one, order) if self._share_a_core else map(time_one, order)
        times = dict(zip(order, results, strict=True))
        return times[_OLD], times[_NEW]


@contextmanager
def loaded(sides: Mapping[int, Side]) -> Iterator[tuple[dict[int, Worker], ThreadPoolExecutor]]:
    """Load sides that are numbered from 0, two at a time, in the mapping's order.

    Yield their workers by the same numbers, and a pool that can call two at once.
    """
    with ExitStack() as stack:
        # Closing the workers comes first on the way out, and ends a call that is still going on.
        pool = stack.enter_context(ThreadPoolExecutor(2))
        workers = {}
        for index, side in sides.items():
            launcher = replace(side.launcher, tell=_say_nothing)
            if index == 0:
                # `spent` counts towards the cell's timeout. Two sides work at once, so side 0 gets a copy of that
                # list, and the same seconds are not counted twice.
                launcher = replace(launcher, spent=list(launcher.spent))
            workers[index] = stack.enter_context(closing(Worker(launcher)))

        def load(index: int) -> None:
            workers[index].hold(_LOADING, Stopwatch, sides[index].source)

        list(pool.map(load, sides))
        yield workers, pool


def _say_nothing(message: str) -> None:
    """Drop a worker's progress message, since pytest's capture must not be touched from two threads."""
