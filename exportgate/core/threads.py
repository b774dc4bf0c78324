"""Shares out work on large arrays among the cores. numpy uses one core for most of it, but lets other threads run."""

import contextvars
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from exportgate.core import hardware

Item = TypeVar("Item")
Result = TypeVar("Result")
# More threads than this only wait for Python's lock, or for memory.
_MOST_THREADS = 4


def threads() -> int:
    """Return how many threads a runtime may use, or 0 to leave that to the runtime.

    It is the limit that PyTorch obeys, so that one setting shares out a machine.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() else 0


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return what the function gives for each item, in their order."""
    with ThreadPoolExecutor(min(threads() or hardware.cores(), _MOST_THREADS)) as pool:
        # The caller's `np.errstate` lives in its context, which a new thread would not have.
        futures = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
        return [future.result() for future in futures]
