"""Runs many inputs through a model side by side, so that one layer's statistics are whole before the next's begin.

Each input has a thread, and only one thread runs at a time. That takes no knowledge of how a model is built.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from exportgate.core.paused_call import Finished, Pause, PausedCall

T = TypeVar("T")
# It is given a function, to which it hands its values one by one.
Producer = Callable[[Pause[T]], object]


def in_lockstep(producers: Sequence[Producer[T]], ranks: Sequence[Sequence[int]]) -> Iterator[T]:
    """Yield the values of all the producers, always running the one whose next value has the lowest rank.

    `ranks` has, for each producer, a number for each value that it will hand over. It is stopped after the last.
    """
    calls = [PausedCall(producer) for producer in producers]
    # For each producer that has values left: the next one's rank, the producer's index, and how many it has given.
    waiting = [(own_ranks[0], index, 0) for index, own_ranks in enumerate(ranks) if own_ranks]
    heapq.heapify(waiting)
    try:
        while waiting:
            _rank, index, given = heapq.heappop(waiting)
            yield calls[index].resume()
            given += 1
            if given < len(ranks[index]):
                heapq.heappush(waiting, (ranks[index][given], index, given))
    except Finished:
        raise RuntimeError("the model did less with an input than it had done before") from None
    finally:
        for call in calls:
            call.stop()
