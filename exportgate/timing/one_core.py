"""Two processes on one core. The kernel gives them turns of a few milliseconds, so both meet the very same noise.

It rests on Linux's `schedstat` file, which has three numbers for a thread: the nanoseconds that it has run, the
nanoseconds that it has waited for a core, and how many turns it has had.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_WAITED_FIELD = 1
_TURNS_FIELD = 2
_LONGEST_SCHEDSTAT = 64


def can_share() -> bool:
    """Return whether this kernel says how long a thread has waited for a core."""
    try:
        fields = Path("/proc/thread-self/schedstat").read_text().split()
        return int(fields[_TURNS_FIELD]) > 0
    except (OSError, IndexError, ValueError):
        return False


def move_to_one_core() -> Callable[[], float]:
    """Pin this process to one core, and return a clock that stops while another process has that core."""
    assert sys.platform == "linux"
    # The workers of a run have one parent, so they all choose the same core.
    core = max(os.sched_getaffinity(os.getppid()))
    schedstats = []
    for thread in Path("/proc/self/task").iterdir():
        # A thread may end meanwhile.
        with suppress(ProcessLookupError, FileNotFoundError):
            os.sched_setaffinity(int(thread.name), {core})
            schedstats.append(os.open(thread / "schedstat", os.O_RDONLY))
    return _ClockWithoutWaits(schedstats).read


class _ClockWithoutWaits:
    """Wall time, less the time spent waiting for a core. Unlike CPU time, it runs on through a stall or a sleep."""

    def __init__(self, schedstats: list[int]) -> None:
        # By the descriptor of each thread's schedstat. A thread that has ended keeps its last value.
        self._nanoseconds_waited = dict.fromkeys(schedstats, 0)
        self._last_wall, self._last_cpu = self._wall_and_cpu_times()
        self._total = 0.0

    def read(self) -> float:
        """Return the seconds on the clock."""
        wall, cpu = self._wall_and_cpu_times()
        # Threads that wait at the same time take too much off the wall time. The CPU time is then nearer.
        self._total += max(wall - self._last_wall, cpu - self._last_cpu)
        self._last_wall = wall
        self._last_cpu = cpu
        return self._total

    def _wall_and_cpu_times(self) -> tuple[float, float]:
        while True:
            waited = self._total_waited()
            now = time.perf_counter()
            # The core may have been taken away between those two readings.
            if waited == self._total_waited():
                return now - waited / 1e9, time.process_time()

    def _total_waited(self) -> int:
        for schedstat in self._nanoseconds_waited:
            with suppress(ProcessLookupError):
                fields = os.pread(schedstat, _LONGEST_SCHEDSTAT, 0).split()
                self._nanoseconds_waited[schedstat] = int(fields[_WAITED_FIELD])
        return sum(self._nanoseconds_waited.values())
