"""Two sides timed in turns, so that whatever else the machine does falls on both alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from exportgate.timing.decision import Decision, decide
from exportgate.timing.stopwatch import Original, Request, Served, Stopwatch
from exportgate.timing.workload import Workload
from exportgate.workers.worker import Worker, Workplace

# Short turns follow the noise more closely than whole requests would.
_TOKENS_PER_TURN = 7
# Loads differ more than turns do, so time is better spent on more loads.
_SECONDS_PER_LOAD, _FEWEST_TURNS, _MOST_TURNS = 1.0, 2, 40
_PATIENCE_SECONDS = 150
_LOADING = "loading to be timed"

Metrics = Callable[[Request], Mapping[str, float]]


@dataclass(frozen=True)
class Side:
    source: Served | Original
    place: Workplace

    def start(self) -> Worker:
        return Worker(self.place).hold(_LOADING, Stopwatch, self.source)


def _quiet(message: str) -> None:
    """pytest's capture must not be touched from two threads."""


def medians(request: Request) -> dict[str, float]:
    return {name: statistics.median(samples) for name, samples in request.samples().items() if samples}


def compare_sides(old: Side, new: Side, workload: Workload, limit: float, metrics: Metrics = medians) -> Decision:
    """`limit` is the largest acceptable ratio of the new time to the old."""
    started, orders = time.monotonic(), itertools.cycle([(0, 1), (1, 0)])

    def sample() -> dict[str, float]:
        turns = take_turns((old, new), next(orders), workload)
        pairs = [(metrics(before), metrics(after)) for before, after in turns]
        return {name: statistics.median(after[name] / before[name] for before, after in pairs) for name in pairs[0][0]}

    return decide(sample, limit, lambda: time.monotonic() - started > _PATIENCE_SECONDS)


def take_turns(sides: tuple[Side, Side], order: tuple[int, int], workload: Workload) -> list[tuple[Request, Request]]:
    """On one fresh load of each side, in the order A B, B A, A B and so on."""
    workload = replace(workload, new_tokens=min(workload.new_tokens, _TOKENS_PER_TURN))
    with ExitStack() as stack:
        # Closing the workers comes first on the way out, and ends a load that is still going on.
        pool = stack.enter_context(ThreadPoolExecutor(2))
        workers = {
            index: stack.enter_context(closing(Worker(replace(sides[index].place, tell=_quiet)))) for index in order
        }
        list(pool.map(lambda index: workers[index].hold(_LOADING, Stopwatch, sides[index].source), order))
        for worker in workers.values():
            worker.call("warming up", Stopwatch.warm_up, workload)
        turns: list[tuple[Request, Request]] = []
        stop = time.monotonic() + _SECONDS_PER_LOAD
        while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and time.monotonic() < stop):
            for each in (order, order[::-1]):
                done = {index: workers[index].call("timing", Stopwatch.requests, workload, 1)[0] for index in each}
                turns.append((done[0], done[1]))
    return turns
