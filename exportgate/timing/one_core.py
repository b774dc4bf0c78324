"""Two processes on one core. The kernel gives them turns of a few milliseconds, so both meet the very same noise."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def can_share() -> bool:
    """Whether this kernel says how long a thread has waited for a core."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[2]) > 0
    except (OSError, IndexError, ValueError):
        return False


def move_to_one_core() -> Callable[[], float]:
    """All the workers of a run choose the same core. The result is a clock that stops while others have it."""
    assert sys.platform == "linux"
    core, accounts = {max(os.sched_getaffinity(os.getppid()))}, []
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError, FileNotFoundError):
            os.sched_setaffinity(int(thread.name), core)
            accounts.append(os.open(thread / "schedstat", os.O_RDONLY))
    return _OwnClock(accounts).read


class _OwnClock:
    """Unlike the processor's time, it runs on while the process is stalled or asleep."""

    def __init__(self, accounts: list[int]) -> None:
        self._waits = dict.fromkeys(accounts, 0)
        self._last, self._total = self._readings(), 0.0

    def read(self) -> float:
        last, self._last = self._last, self._readings()
        # Threads that wait at the same time take too much off. The processor's time is then nearer.
        self._total += max(now - then for now, then in zip(self._last, last, strict=True))
        return self._total

    def _readings(self) -> tuple[float, float]:
        while True:
            waited, now = self._waited(), time.perf_counter()
            # The core may be taken away between the two.
            if waited == self._waited():
                return now - waited / 1e9, time.process_time()

    def _waited(self) -> int:
        for account in self._waits:
            with suppress(ProcessLookupError):
                self._waits[account] = int(os.pread(account, 64, 0).split()[1])
        return sum(self._waits.values())
