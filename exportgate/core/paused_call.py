"""A function that can stop halfway and go on later, as a generator can, but from any depth inside a library's code.

Each has a thread, which runs only while its caller waits for it. So no two run at once, and they need no locks.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# The function calls this with a value for its caller, and gets back the caller's reply.
Pause = Callable[[T], Any]


class Finished(Exception):
    """The function has returned, so it hands over no more values."""


class _Stop(BaseException):
    """Ends a function from within. It is no `Exception`, so that a model's own code does not catch it."""


class PausedCall(Generic[T]):
    """A call of a function, which starts at the first `resume` and hands over a value at each pause."""

    def __init__(self, function: Callable[[Pause[T]], object]) -> None:
        self._function = function
        # To the thread: a reply in a tuple, or None to stop. From it: a value in a tuple, or how it ended.
        self._replies = SimpleQueue[tuple[object] | None]()
        self._values = SimpleQueue[tuple[T] | Exception]()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def resume(self, reply: object = None) -> T:
        """Let the function run until it pauses, and return its value. Raise its error, or `Finished` if it returns."""
        self._replies.put((reply,))
        result = self._values.get()
        if isinstance(result, Exception):
            raise result
        return result[0]

    def stop(self) -> None:
        """End the function where it is, unless it has ended."""
        self._replies.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            self._wait_for_reply()
            self._function(self._pause)
            raise Finished
        except _Stop:
            return
        except Exception as error:
            self._values.put(error)

    def _pause(self, value: T) -> object:
        self._values.put((value,))
        return self._wait_for_reply()

    def _wait_for_reply(self) -> object:
        reply = self._replies.get()
        if reply is None:
            raise _Stop
        return reply[0]
