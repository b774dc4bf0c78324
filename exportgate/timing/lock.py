"""While anything is timed, nothing else of ours runs on this machine, in this run or in another."""

import getpass
import itertools
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Literal

from filelock import ReadWriteLock, Timeout

from exportgate.core.digests import value_digest
from exportgate.core.locks import mended

# The lock is awaited in short waits, since Ctrl-C cannot end one.
_WAIT_SECONDS = 3
# The user is told after 15 seconds, and then once a minute.
_WAITS_BEFORE_MESSAGE = 5
_WAITS_BETWEEN_MESSAGES = 20


class TimingLock:
    """One process's hold on the lock that all of a user's runs share. Checks read it, and timing writes it."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._held: Literal["read", "write"] | None = None

    @cached_property
    def _lock(self) -> ReadWriteLock:
        try:
            user = getpass.getuser()
        except (KeyError, OSError):
            user = ""
        file = Path(tempfile.gettempdir(), f"exportgate-{value_digest(user)[:8]}.lock")
        return mended(ReadWriteLock(file))

    def share(self) -> None:
        """Wait until nothing is being timed. A process that has the machine to itself keeps it."""
        if not self._held:
            self._wait_for(self._lock.acquire_read, "waiting while another exportgate process times a model")
            self._held = "read"

    def alone(self) -> None:
        """Wait until this process has the machine to itself."""
        if self._held != "write":
            self.release()
            self._wait_for(self._lock.acquire_write, "waiting for another exportgate process to pause, for timing")
            self._held = "write"

    def release(self) -> None:
        """Let go of the lock, if it is held."""
        if self._held:
            self._lock.release()
        self._held = None

    def _wait_for(self, acquire: Callable[..., object], message: str) -> None:
        for waits in itertools.count(1):
            try:
                acquire(timeout=_WAIT_SECONDS)
                return
            except Timeout:
                if waits % _WAITS_BETWEEN_MESSAGES == _WAITS_BEFORE_MESSAGE:
                    self._tell(message)
