"""Runs many inputs through a model side by side, so that one layer's statistics are whole before the next's begin.

Each input has a thread, and only one thread runs at a time. That takes no knowledge of how a model is built.
"""

import heapq
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")
# It is given a function, to which it hands its values one by one.
Producer = Callable[[Callable[[T], None]], object]


def in_lockstep(producers: Sequence[Producer[T]], ranks: Sequence[Sequence[int]]) -> Iterator[T]:
    """Yield the values of all the producers, always running the one whose next value has the lowest rank.

    `ranks` has, for each producer, a number for each value that it will hand over. It is stopped after the last.
    """
    threads = [_PausedProducer(producer) for producer in producers]
    # For each producer that has values left: the next one's rank, the producer's index, and how many it has given.
    waiting = [(own_ranks[0], index, 0) for index, own_ranks in enumerate(ranks) if own_ranks]
    heapq.heapify(waiting)
    try:
        while waiting:
            _rank, index, given = heapq.heappop(waiting)
            yield threads[index].next_value()
            given += 1
            if given < len(ranks[index]):
                heapq.heappush(waiting, (ranks[index][given], index, given))
    finally:
        for thread in threads:
            thread.stop()


class _Stop(BaseException):
    """Ends a producer from within. It is no `Exception`, so that a model's own code does not catch it."""


class _PausedProducer(Generic[T]):
    """A producer in a thread of its own, which runs only while its next value is being waited for."""

    def __init__(self, producer: Producer[T]) -> None:
        self._producer = producer
        # To the thread: True to go on, and False to stop. From it: a value in a tuple, or what it raised.
        self._commands = SimpleQueue[bool]()
        self._results = SimpleQueue[tuple[T] | Exception]()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def next_value(self) -> T:
        """Let the producer run until it hands over a value, and return that."""
        self._commands.put(True)
        result = self._results.get()
        if isinstance(result, Exception):
            raise result
        return result[0]

    def stop(self) -> None:
        """End the producer where it is."""
        self._commands.put(False)
        self._thread.join()

    def _run(self) -> None:
        try:
            self._wait_for_turn()
            self._producer(self._hand_over)
            raise RuntimeError("the model did less with an input than it had done before")
        except _Stop:
            return
        except Exception as error:
            self._results.put(error)

    def _hand_over(self, value: T) -> None:
        self._results.put((value,))
        self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        if not self._commands.get():
            raise _Stop
