"""Where a run's time goes: each kind of call to a worker, and pytest's own process. Arguments are `exportgate run`'s.

python -m benchmarks.profile --model=HuggingFaceTB/SmolLM2-135M-Instruct --target=onnx -m "not latency"
"""

import re
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from exportgate.cli import main
from exportgate.workers.worker import Worker


class Clock:
    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self.calls = Counter[str]()

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            kind += ", beside the export"
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[kind] += time.perf_counter() - started
            self.calls[kind] += 1


def _kind(doing: str) -> str:
    """Return what a worker is doing, less the numbers and texts that differ from one probe to the next."""
    return re.sub(r"""^(running( the text)?) ['"].*""", r"\1 ...", re.sub(r" \d+\b", " N", doing))


def profile(arguments: list[str]) -> int:
    clock = Clock()
    request, start = Worker._request, Worker.__init__

    def timed_request(worker: Worker, doing: str, call: object) -> object:
        with clock.timing(_kind(doing)):
            return request(worker, doing, call)

    def timed_start(worker: Worker, launcher: object) -> None:
        with clock.timing("starting a worker"):
            start(worker, launcher)

    with mock.patch.multiple(Worker, _request=timed_request, __init__=timed_start), clock.timing("all"):
        code = main(["run", "-q", *arguments])
    print(f"{time.process_time():7.1f} s        of processor time in pytest's own process")
    for kind in sorted(clock.seconds, key=lambda kind: -clock.seconds[kind]):
        print(f"{clock.seconds[kind]:7.1f} s {clock.calls[kind]:4} x {kind}")
    return code


if __name__ == "__main__":
    raise SystemExit(profile(sys.argv[1:]))
