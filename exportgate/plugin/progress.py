"""What a run says while it works: each step, a bar on a terminal, and a line whenever it has long been silent."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import pytest

from exportgate.core.escaping import one_line
from exportgate.core.private import in_full

# A CI log shows only whole lines, so pytest's dots do not count.
_SILENCE_SECONDS, _TICK_SECONDS = 12.0, 0.5


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._lock, self._stop = config, threading.RLock(), threading.Event()
        self._last, self._doing, self._drawn = time.monotonic(), "", False
        # Work that can be counted: its name, how much is done, of how much, and when it began.
        self._counted: tuple[str, Callable[[], int], int, float] | None = None

    def start(self) -> None:
        """From a hook in which pytest's capture is off. The thread keeps the stream that the terminal then has."""
        stream = os.dup(2 if hasattr(self._config, "workerinput") else 1)
        thread = threading.Thread(target=self._watch, args=(stream,), daemon=True)
        thread.start()
        for step in (lambda: os.close(stream), thread.join, self._stop.set):
            self._config.add_cleanup(step)

    def doing(self, what: str) -> None:
        """Empty when nothing of ours runs."""
        self._doing = what

    def tell(self, message: str) -> None:
        """It goes past pytest's capture. Under xdist, only a worker's stderr reaches the terminal."""
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        message = in_full(message)
        with self._lock, capture.global_and_fixture_disabled() if capture else nullcontext():
            if terminal := self._terminal:
                terminal.write(self._fresh_line())
                terminal.write_line(one_line(message), light=True)
                terminal.flush()
            else:
                os.write(2, f"{one_line(message)}\n".encode(errors="replace"))
            self._last = time.monotonic()

    @contextmanager
    def counting(self, what: str, done: Callable[[], int], total: int) -> Iterator[None]:
        self._counted = what, done, total, time.monotonic()
        try:
            yield
        finally:
            capture = self._config.pluginmanager.get_plugin("capturemanager")
            with self._lock:
                self._counted = None
                if self._drawn and (terminal := self._terminal):
                    with capture.global_and_fixture_disabled() if capture else nullcontext():
                        terminal.write(self._fresh_line(), flush=True)
                    terminal._tw._current_line = ""

    @property
    def _terminal(self) -> pytest.TerminalReporter | None:
        found = self._config.pluginmanager.get_plugin("terminalreporter")
        return None if hasattr(self._config, "workerinput") else found

    def _fresh_line(self) -> str:
        """What ends pytest's row of dots, or wipes the bar."""
        drawn, self._drawn, terminal = self._drawn, False, self._terminal
        if terminal is None:
            return ""
        begun, terminal._tw._current_line, terminal.currentfspath = terminal._tw.width_of_current_line, "", None
        return "\r\x1b[K" if drawn else "\n" * bool(begun)

    def _watch(self, stream: int) -> None:
        interactive = os.isatty(stream) and not hasattr(self._config, "workerinput")
        while not self._stop.wait(_TICK_SECONDS):
            with self._lock, suppress(OSError):
                now, counted = time.monotonic(), self._counted
                if counted and interactive and now - counted[3] > 1:
                    text, self._drawn, self._last = self._fresh_line() + _bar(*counted), True, now
                elif self._doing and now - self._last > _SILENCE_SECONDS:
                    what = f"{counted[0]}: {counted[1]()} of {counted[2]}" if counted else f"still {self._doing}"
                    text, self._last = f"{self._fresh_line()}{one_line(what)}\n", now
                else:
                    continue
                os.write(stream, text.encode(errors="replace"))


def _bar(what: str, done: Callable[[], int], total: int, started: float) -> str:
    from tqdm import tqdm

    width = shutil.get_terminal_size().columns - 1
    shape = "{l_bar}{bar}| {n}/{total} [{elapsed}]"
    return str(tqdm.format_meter(done(), total, time.monotonic() - started, width, one_line(what), bar_format=shape))
