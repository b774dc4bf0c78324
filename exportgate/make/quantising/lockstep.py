"""Runs many inputs through a model side by side, so that one layer's statistics are whole before the next's begin.

Each input has a thread, and only one runs at a time. That takes no knowledge of how a model is built.
"""

import heapq
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class _Stopped(BaseException):
    pass


def in_step(works: Sequence[Callable[[Callable[[T], None]], object]], places: Sequence[Sequence[int]]) -> Iterator[T]:
    """What the `works` hand over, each to the function that it is given.

    `places` has a number for each thing that each work will hand over. The work whose next number is lowest runs
    first, and it is stopped after its last.
    """
    handed, turns = SimpleQueue[tuple[T] | BaseException](), [SimpleQueue[bool]() for _ in works]

    def run(index: int) -> None:
        def wait() -> None:
            if not turns[index].get():
                raise _Stopped

        def hand(value: T) -> None:
            handed.put((value,))
            wait()

        with suppress(_Stopped):
            try:
                wait()
                works[index](hand)
                raise RuntimeError("the model did less with an input than it had done before")
            except Exception as error:
                handed.put(error)

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(len(works))]
    for thread in threads:
        thread.start()
    waiting = sorted((numbers[0], index, 0) for index, numbers in enumerate(places) if numbers)
    try:
        while waiting:
            _, index, step = heapq.heappop(waiting)
            turns[index].put(True)
            if isinstance(value := handed.get(), BaseException):
                raise value
            yield value[0]
            if step + 1 < len(places[index]):
                heapq.heappush(waiting, (places[index][step + 1], index, step + 1))
    finally:
        for turn, thread in zip(turns, threads, strict=True):
            turn.put(False)
            thread.join()
