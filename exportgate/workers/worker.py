"""A worker, as seen from pytest's process."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from exportgate.errors import WorkerLost
from exportgate.workers.serve import serve
from exportgate.workers.wire import encode

T = TypeVar("T")

_HEARTBEAT_SECONDS = 15


@dataclass(frozen=True)
class Workplace:
    """Where one cell's workers send their noise and their progress, and how long each request may take."""

    log: Path
    timeout: int
    tell: Callable[[str], None]
    # A new interpreter for each worker. CUDA does not survive a fork if any import has touched it.
    fresh: bool = False

    def run(self, doing: str, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in a process of its own."""
        with contextlib.closing(Worker(self)) as worker:
            return worker.call(doing, function, *arguments)


class Worker:
    """A process that can hold one object, which is then the first argument of each call."""

    def __init__(self, place: Workplace) -> None:
        self._place = place
        context: Any
        if sys.platform == "win32" or place.fresh:
            context = multiprocessing.get_context("spawn")
        else:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["exportgate.workers.preload"])
        place.log.parent.mkdir(parents=True, exist_ok=True)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, place.log, dict(os.environ)))
        self._process.start()
        theirs.close()

    def hold(self, doing: str, factory: Callable[..., object], *arguments: Any) -> "Worker":
        try:
            self._request(doing, (True, factory, arguments))
        except BaseException:
            self.close()
            raise
        return self

    def call(self, doing: str, function: Callable[..., T], *arguments: Any) -> T:
        return cast(T, self._request(doing, (False, function, arguments)))

    def close(self) -> None:
        if self._process.is_alive() and self._process.pid and sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _request(self, doing: str, request: object) -> Any:
        started = time.monotonic()
        try:
            self._connection.send_bytes(encode(request))
            while not self._connection.poll(min(_HEARTBEAT_SECONDS, self._place.timeout)):
                elapsed = time.monotonic() - started
                if elapsed >= self._place.timeout:
                    self.close()
                    raise WorkerLost(f"Stopped after {elapsed:.0f} s of {doing}. If it needs longer, raise `timeout`.")
                self._place.tell(f"still {doing} ({elapsed:.0f} s)")
            result, error = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._process.join(5)
            raise WorkerLost(f"The worker {_fate(self._process.exitcode)} while {doing}.") from None
        if error is not None:
            raise error
        return result


def _fate(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name
    return "was killed (SIGKILL: most often, memory ran out)" if name == "SIGKILL" else f"crashed ({name})"
