"""What a run says while it works: a line for each step, and a sign of life during a long one.

On a terminal, that sign is a bar or a status that the next line wipes. In a log, it is a line after a long silence.
"""

import os
import shutil
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import pytest

from exportgate.core.escaping import one_line
from exportgate.core.private import in_full
from exportgate.plugin.briefing import is_xdist_worker
from exportgate.reports.screen import wrapped

# The longest time without a line, in a log.
_SILENCE_SECONDS = 30.0
# A worker's heartbeat that is older than this is of work that has ended.
_HEARTBEAT_LIFE_SECONDS = 11.0
# How often the bar is drawn again, and how long work goes on before it gets one.
_TICK_SECONDS = 0.5
_BAR_DELAY_SECONDS = 1.0
# How many characters a status keeps, however narrow the terminal is.
_SHORTEST_STATUS = 10
# What the bar, its count and its time take of a line.
_BAR_COLUMNS = 32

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
        self._heartbeat = ""
        self._last_heartbeat = 0.0
        self._last_made_way = 0.0
        self._activity_started = 0.0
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
        with self._lock:
            self._activity = activity
            self._activity_started = time.monotonic()
            self._heartbeat = ""
            self._wipe_bar()

    def make_way(self) -> None:
        """Wipe the bar or the status, and keep it away for a moment, so that pytest can write on its line."""
        with self._lock:
            self._wipe_bar()
            self._last_made_way = time.monotonic()

    def heartbeat(self, message: str) -> None:
        """Note what a worker is still doing. It is shown only if there is nothing else to show."""
        self._heartbeat = message
        self._last_heartbeat = time.monotonic()

    def tell(self, message: str) -> None:
        """Write a message at once, on a line of its own."""
        text = "\n".join(wrapped(one_line(in_full(message)), shutil.get_terminal_size().columns))
        with self._lock, self._uncaptured():
            if terminal := self._terminal:
                terminal.write(self._start_new_line())
                terminal.write_line(text)
                terminal.flush()
            else:
                os.write(_STDERR, f"{text}\n".encode(errors="replace"))
            self._heartbeat = ""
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

    @property
    def _is_in_mid_line(self) -> bool:
        return self._terminal is not None and self._terminal._tw.width_of_current_line > 0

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
        had_text = self._is_in_mid_line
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
        """Draw the bar or the status, or break a long silence, if either is due."""
        now = time.monotonic()
        work = self._counted
        if is_interactive:
            # A mere status is not worth ending a line that pytest has begun, as it does under -v.
            is_due = work or (self._activity and not self._is_in_mid_line)
            since = max(self._last_made_way, work.started if work else self._last_written)
            if not is_due or now - since < _BAR_DELAY_SECONDS:
                return
            text = self._start_new_line() + (_bar(work) if work else self._status())
            self._bar_is_drawn = True
        elif self._activity and now - self._last_written > _SILENCE_SECONDS:
            text = f"{self._start_new_line()}{self._status()}\n"
            self._last_written = now
        else:
            return
        os.write(stream, text.encode(errors="replace"))

    def _status(self) -> str:
        """Return what is going on, as exactly as is known, cut to one line of the terminal."""
        if work := self._counted:
            seconds = time.monotonic() - work.started
            return _fitted(work.name, f": {work.count_done()} of {work.total} ({seconds:.0f} s)")
        if self._heartbeat and time.monotonic() - self._last_heartbeat < _HEARTBEAT_LIFE_SECONDS:
            return _fitted(self._heartbeat)
        return _fitted(self._activity, f" ({time.monotonic() - self._activity_started:.0f} s)")


def _fitted(text: str, ending: str = "") -> str:
    """Return a text with an ending that shows progress. The text is cut so that both fit one line of the terminal."""
    return _shortened(text, columns_left_free=len(ending)) + ending


def _shortened(text: str, columns_left_free: int) -> str:
    """Return a text on one line, cut so that it leaves that many of the terminal's columns free."""
    room = max(_SHORTEST_STATUS, shutil.get_terminal_size().columns - 1 - columns_left_free)
    return textwrap.shorten(one_line(in_full(text)), room, placeholder="...")


def _bar(work: _CountedWork) -> str:
    from tqdm import tqdm

    bar: str = tqdm.format_meter(
        n=work.count_done(),
        total=work.total,
        elapsed=time.monotonic() - work.started,
        ncols=shutil.get_terminal_size().columns - 1,
        # tqdm would cut a long line at its end, where the count is.
        prefix=_shortened(work.name, columns_left_free=_BAR_COLUMNS),
        bar_format="{l_bar}{bar}| {n}/{total} [{elapsed}]",
    )
    return bar
