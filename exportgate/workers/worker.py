"""A worker, as seen from pytest's process."""

import contextlib
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from exportgate.core.errors import WorkerLost
from exportgate.workers.interpreter import Interpreter
from exportgate.workers.serve import serve
from exportgate.workers.wire import Call, encode

T = TypeVar("T")

_HEARTBEAT_SECONDS = 10
# How long to wait for the exit code of a worker whose connection has broken.
_EXIT_WAIT_SECONDS = 5
# A line such as "/src/llama-vocab.cpp:4617: GGML_ASSERT(...) failed", with Python's own notice of the abort after it.
_ABORT_IN_C = re.compile(r"(?P<reason>[\w.-]+\.(?:c|cc|cpp|h):\d+: .+)\s+Fatal Python error")
_PRELOAD = ["exportgate.workers.preload"]
# Shows the progress of a block: its name, how much of it is done, and of how much.
Counting = Callable[[str, Callable[[], int], int], contextlib.AbstractContextManager[None]]


def uncounted(what: str, done: Callable[[], int], total: int) -> contextlib.AbstractContextManager[None]:
    """Show no progress. This is the default `Counting`."""
    return contextlib.nullcontext()


@dataclass(frozen=True)
class WorkerLauncher:
    """Where one cell's workers send their noise and their progress, and how long they may take in all."""

    log: Path
    # In seconds, for all the calls together.
    timeout: int
    # Shows the user a line of progress.
    tell: Callable[[str], None]
    # A new interpreter for each worker. CUDA does not survive a fork if any import has touched it.
    fresh: bool = False
    # The interpreter of fresh workers.
    python: str = sys.executable
    # 0 leaves the number to OMP_NUM_THREADS, or else to each library.
    threads: int = 0
    # The seconds that each call has taken, which count against `timeout`. Copies of a launcher share the list.
    spent: list[float] = field(default_factory=list)
    counting: Counting = uncounted
    # Is told now and then that a call still goes on. By default, that is a line of progress too.
    heartbeat: Callable[[str], None] | None = None

    def show_heartbeat(self, message: str) -> None:
        """Say that a call still goes on."""
        show = self.heartbeat or self.tell
        show(message)

    def run(self, doing: str, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in a process of its own."""
        with contextlib.closing(Worker(self)) as worker:
            return worker.call(doing, function, *arguments)


def preload(modules: Iterable[str]) -> None:
    """Have these modules imported once for all forked workers. Call it before the first worker starts."""
    os.environ["EXPORTGATE_PRELOAD"] = " ".join(sorted(set(modules)))


def start_server() -> None:
    """Start the server that workers are forked from, so that it imports its libraries while this process works on."""
    if sys.platform != "win32":
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(_PRELOAD)
        forkserver.ensure_running()


class Worker:
    """A process that can hold one object, which is then the first argument of each call."""

    def __init__(self, launcher: WorkerLauncher) -> None:
        self._launcher = launcher
        self._closing = threading.Lock()
        launcher.log.parent.mkdir(parents=True, exist_ok=True)
        environment = dict(os.environ)
        if launcher.threads:
            environment["OMP_NUM_THREADS"] = str(launcher.threads)
        self._connection, theirs = multiprocessing.Pipe()
        self._process: Any
        if launcher.fresh and sys.platform != "win32":
            self._process = Interpreter(launcher.python, theirs, launcher.log, environment)
        else:
            context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
            context.set_forkserver_preload(_PRELOAD)
            self._process = context.Process(target=serve, args=(theirs, launcher.log, environment))
            self._process.start()
        theirs.close()

    def hold(self, doing: str, factory: Callable[..., object], *arguments: Any) -> "Worker":
        """Make the object that the worker holds from now on, and return the worker. If that fails, the worker ends."""
        try:
            self._request(doing, Call(factory, arguments, holds_result=True))
        except BaseException:
            self.close()
            raise
        return self

    def call(self, doing: str, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in the worker. `doing` says what for, in messages such as "still loading the artifact"."""
        return cast(T, self._request(doing, Call(function, arguments)))

    def close(self) -> None:
        """Kill the worker, and wait for it to end. It may be called again, and from another thread."""
        if self._process.is_alive():
            self._end_group()
        with self._closing:
            if not self._connection.closed:
                self._process.kill()
                self._process.join()
                self._connection.close()

    def _end_group(self) -> None:
        """Kill the worker, and the programs that it has started."""
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _request(self, doing: str, call: Call) -> Any:
        """Send a call, and return its result or raise its error. A crash or a time-out raises `WorkerLost`."""
        started = time.monotonic()
        log = self._launcher.log
        logged_before = log.stat().st_size if log.exists() else 0
        try:
            self._connection.send_bytes(encode(call))
            self._wait_for_reply(doing, started)
            result, error = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            if not self._connection.closed:
                self._process.join(_EXIT_WAIT_SECONDS)
                self._end_group()
            cause = f"The worker {_fate(self._process.exitcode)} while {doing}."
            raise WorkerLost(cause + _last_words(log, logged_before)) from None
        finally:
            self._launcher.spent.append(time.monotonic() - started)
        if error is not None:
            raise error
        return result

    def _wait_for_reply(self, doing: str, started: float) -> None:
        """Say now and then that the worker is still busy, and end it when the cell's time is up."""
        timeout = self._launcher.timeout
        deadline = started + timeout - sum(self._launcher.spent)
        while not self._connection.poll(min(_HEARTBEAT_SECONDS, max(0, deadline - time.monotonic()))):
            elapsed = time.monotonic() - started
            if time.monotonic() >= deadline:
                self.close()
                cause = f"Stopped after {elapsed:.0f} s of {doing}, at the cell's limit of {timeout} s."
                raise WorkerLost(f"{cause} If it needs longer, raise `timeout`.")
            self._launcher.show_heartbeat(f"still {doing} ({elapsed:.0f} s)")


def _fate(code: int | None) -> str:
    """Return how a process with this exit code ended, in words."""
    if code is None or code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name
    return "was killed (SIGKILL: most often, memory ran out)" if name == "SIGKILL" else f"crashed ({name})"


def _last_words(log: Path, start: int) -> str:
    """Return a sentence with the place and the reason at which a C library gave up, if the log has one past `start`."""
    written = log.read_bytes()[start:].decode(errors="replace") if log.exists() else ""
    found = _ABORT_IN_C.search(written)
    return f" It stopped at {found['reason']}" if found else ""
