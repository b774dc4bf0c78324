"""What a run says while it works: each step, a bar on a terminal, and a line whenever it has long been silent."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import pytest

from exportgate.core.escaping import one_line
from exportgate.core.private import in_full
from exportgate.plugin.briefing import is_xdist_worker

# The longest time without a line. A CI log shows only whole lines, so pytest's dots do not count.
_SILENCE_SECONDS = 12.0
# How often the bar is drawn again, and how long work goes on before it gets one.
_TICK_SECONDS = 0.5
_BAR_DELAY_SECONDS = 1.0

_STDOUT = 1
_STDERR = 2
_WIPE_LINE = "\r\x1b[K"


@dataclass(frozen=True)
class _CountedWork:
    """Work whose progress can be counted."""

    name: str
    count_done: Callable[[], int]
    total: int
    started: float


class Progress:
    """Writes to the terminal past pytest's capture, from the hooks and from a thread that watches the time."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._lock = threading.RLock()
        self._stop = threading.Event()
        self._last_written = time.monotonic()
        self._activity = ""
        self._counted: _CountedWork | None = None
        self._bar_is_drawn = False

    def start(self) -> None:
        """Start the thread, which keeps the terminal's stream. Call it from a hook in which pytest's capture is off."""
        # Under xdist, only a worker's stderr reaches the terminal.
        stream = os.dup(_STDERR if is_xdist_worker(self._config) else _STDOUT)
        thread = threading.Thread(target=self._watch, args=(stream,), daemon=True)
        thread.start()

        def stop() -> None:
            self._stop.set()
            thread.join()
            os.close(stream)

        self._config.add_cleanup(stop)

    def doing(self, activity: str) -> None:
        """Set what a long silence is explained by. It is empty while nothing of ours runs."""
        self._activity = activity

    def tell(self, message: str) -> None:
        """Write a message at once, on a line of its own."""
        line = one_line(in_full(message))
        with self._lock, self._uncaptured():
            if terminal := self._terminal:
                terminal.write(self._start_new_line())
                terminal.write_line(line, light=True)
                terminal.flush()
            else:
                os.write(_STDERR, f"{line}\n".encode(errors="replace"))
            self._last_written = time.monotonic()

    @contextmanager
    def counting(self, what: str, done: Callable[[], int], total: int) -> Iterator[None]:
        """Show how much of some work is done while the block runs. Another thread calls `done`."""
        self._counted = _CountedWork(what, done, total, started=time.monotonic())
        try:
            yield
        finally:
            with self._lock:
                self._counted = None
                self._wipe_bar()

    @property
    def _terminal(self) -> pytest.TerminalReporter | None:
        if is_xdist_worker(self._config):
            return None
        return self._config.pluginmanager.get_plugin("terminalreporter")

    def _uncaptured(self) -> AbstractContextManager[None]:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        return capture.global_and_fixture_disabled() if capture else nullcontext()

    def _wipe_bar(self) -> None:
        terminal = self._terminal
        if terminal and self._bar_is_drawn:
            with self._uncaptured():
                terminal.write(self._start_new_line(), flush=True)
            # pytest would count the control codes as the start of a line.
            terminal._tw._current_line = ""

    def _start_new_line(self) -> str:
        """Return the text that wipes the bar or ends pytest's row of dots, and tell pytest that its line is empty."""
        had_bar = self._bar_is_drawn
        self._bar_is_drawn = False
        terminal = self._terminal
        if terminal is None:
            return ""
        had_text = terminal._tw.width_of_current_line > 0
        terminal._tw._current_line = ""
        terminal.currentfspath = None
        if had_bar:
            return _WIPE_LINE
        return "\n" if had_text else ""

    def _watch(self, stream: int) -> None:
        is_interactive = os.isatty(stream) and not is_xdist_worker(self._config)
        while not self._stop.wait(_TICK_SECONDS):
            with self._lock, suppress(OSError):
                self._tick(stream, is_interactive)

    def _tick(self, stream: int, is_interactive: bool) -> None:
        """Draw the bar, or break a long silence, if either is due."""
        now = time.monotonic()
        work = self._counted
        if work and is_interactive and now - work.started > _BAR_DELAY_SECONDS:
            text = self._start_new_line() + _bar(work)
            self._bar_is_drawn = True
        elif self._activity and now - self._last_written > _SILENCE_SECONDS:
            status = f"{work.name}: {work.count_done()} of {work.total}" if work else f"still {self._activity}"
            text = f"{self._start_new_line()}{one_line(status)}\n"
        else:
            return
        self._last_written = now
        os.write(stream, text.encode(errors="replace"))


def _bar(work: _CountedWork) -> str:
    from tqdm import tqdm

    bar: str = tqdm.format_meter(
        n=work.count_done(),
        total=work.total,
        elapsed=time.monotonic() - work.started,
        ncols=shutil.get_terminal_size().columns - 1,
        prefix=one_line(work.name),
        bar_format="{l_bar}{bar}| {n}/{total} [{elapsed}]",
    )
    return bar
