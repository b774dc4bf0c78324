"""The clock, in the worker that serves the requests. It imports nothing that the runtime does not."""

import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from exportgate.timing.one_core import move_to_one_core
from exportgate.timing.workload import Workload

# `Stopwatch.requests` stops adding requests at this many, even if it has seconds left.
_MOST_REQUESTS = 10
# How many requests are timed against the yardstick.
_FEWEST_YARDSTICK_REQUESTS = 3
_MOST_YARDSTICK_REQUESTS = 40


class Timeable(Protocol):
    """A loaded model that can be timed."""

    def serve(self, workload: Workload) -> Iterator[str]:
        """Serve one request, and after each step yield its kind: "encode", "prompt" or "decode"."""


class Loadable(Protocol):
    """What is sent to a worker, for it to load a model from."""

    def load(self) -> Timeable:
        """Return the loaded model."""


@dataclass(frozen=True)
class RequestTimes:
    """The seconds that each step of one request took."""

    # The encoder's, or 0 if there is none.
    encode: float
    # That of the step which gives the first token, or 0 if there is no decoder.
    prompt: float
    # That of each later token.
    steps: tuple[float, ...]

    def samples(self) -> dict[str, tuple[float, ...]]:
        """Return the times, still in seconds, by the name of the budget that limits them."""
        if not self.prompt:
            return {"latency_ms": (self.encode,)}
        return {"first_token_ms": (self.encode + self.prompt,), "decode_ms": self.steps}

    def whole(self, new_tokens: int) -> float:
        """Return the seconds that the request would take if it went on to this many tokens."""
        per_token = statistics.median(self.steps) if self.steps else 0
        return self.encode + self.prompt + (new_tokens - 1) * per_token


class Stopwatch:
    """Loads a model, and times its requests."""

    def __init__(self, source: Loadable) -> None:
        started = time.perf_counter()
        self._model = source.load()
        self._load_seconds = time.perf_counter() - started
        self._warm_workloads: set[Workload] = set()
        self._clock: Callable[[], float] = time.perf_counter

    def share_a_core(self) -> None:
        """Move to the core that the other sides use, and from then on count only this process's share of it."""
        self._clock = move_to_one_core()

    def load_seconds(self) -> float:
        """Return how long the model took to load."""
        return self._load_seconds

    def warm_up(self, workload: Workload) -> None:
        """Serve a workload once, unless that has been done."""
        if workload not in self._warm_workloads:
            self._warm_workloads.add(workload)
            self._time_request(workload)

    def requests(self, workload: Workload, rounds: int, seconds: float = 0) -> list[RequestTimes]:
        """Return the times of at least `rounds` requests, and of more while the seconds last."""
        self.warm_up(workload)
        deadline = time.perf_counter() + seconds
        requests = [self._time_request(workload) for _ in range(rounds)]
        while len(requests) < _MOST_REQUESTS and time.perf_counter() < deadline:
            requests.append(self._time_request(workload))
        return requests

    def in_yardsticks(self, workload: Workload, seconds: float) -> dict[str, float]:
        """Return each of a request's times over that of a fixed piece of work, done just before it and just after."""
        from exportgate.timing.yardstick import Yardstick

        yardstick = Yardstick()
        self.warm_up(workload)
        deadline = time.perf_counter() + seconds
        # The yardstick's first run may be cold.
        before = min(self._time(yardstick.run), self._time(yardstick.run))
        ratios: dict[str, list[float]] = {}
        for count in range(1, _MOST_YARDSTICK_REQUESTS + 1):
            request = self._time_request(workload)
            after = self._time(yardstick.run)
            yardstick_seconds = (before + after) / 2
            for name, samples in request.samples().items():
                if samples:
                    ratios.setdefault(name, []).append(statistics.median(samples) / yardstick_seconds)
            before = after
            if count >= _FEWEST_YARDSTICK_REQUESTS and time.perf_counter() > deadline:
                break
        return {name: statistics.median(values) for name, values in ratios.items()}

    def peak_memory(self, workload: Workload) -> int:
        """Return the most bytes that this process has held, having served the workload."""
        self.warm_up(workload)
        if sys.platform == "linux":
            # getrusage would count the process that this one was started from.
            status = Path("/proc/self/status").read_text()
            kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
            return 1024 * kibibytes
        if sys.platform == "win32":
            import psutil

            return int(psutil.Process().memory_info().peak_wset)
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def _time(self, work: Callable[[], None]) -> float:
        started = self._clock()
        work()
        return self._clock() - started

    def _time_request(self, workload: Workload) -> RequestTimes:
        """Time one request. A step ends when its output is on the host, so a GPU has been waited for."""
        times: dict[str, list[float]] = {"encode": [], "prompt": [], "decode": []}
        gc.disable()
        try:
            started = self._clock()
            for kind in self._model.serve(workload):
                times[kind].append(self._clock() - started)
                started = self._clock()
        finally:
            gc.enable()
        return RequestTimes(sum(times["encode"]), sum(times["prompt"]), tuple(times["decode"]))
