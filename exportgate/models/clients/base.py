"""What a serving library provides. A `Server` runs in that library's interpreter, so this imports only numpy."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from exportgate.models.base import Model
from exportgate.timing.workload import Workload


@dataclass(frozen=True)
class Serving:
    """What to load."""

    folder: Path
    # The main graph that was checked, in or under the folder.
    graph: Path
    task: str
    # Whether to turn off the rounding that the engine does by default.
    exact: bool = False
    # The RoPE switch at which the source's `generate()` recomputes its cache, if it does.
    recomputes_past: int | None = None

    @property
    def threads(self) -> int:
        """0 leaves it to the library."""
        limit = os.environ.get("OMP_NUM_THREADS", "")
        return int(limit) if limit.isdecimal() else 0


class Server(Model):
    """A folder, loaded with the library's defaults. What a subclass leaves out is reported as not applicable."""

    # Whether `Serving.exact` changes anything.
    rounds = False

    def __init__(self, serving: Serving) -> None:
        self.serving = serving


@dataclass(frozen=True)
class Client:
    name: str
    server: type[Server]
    # Of the graph files that it takes, and the tasks. Empty is all of them.
    suffixes: tuple[str, ...]
    tasks: tuple[str, ...] = ()
    # The tasks for which its server has `serve`.
    timed: tuple[str, ...] = ()
    # The distributions that it needs, and the interpreter that has them if that is not ours.
    requires: tuple[str, ...] = ()
    python: str | None = None
    # What `exportgate setup` installs for it.
    packages: tuple[str, ...] = ()

    @property
    def scope(self) -> str:
        tasks = f", for {', '.join(self.tasks)}" if self.tasks else ""
        return f"It takes {' and '.join(self.suffixes)} files on the CPU{tasks}."


@dataclass(frozen=True)
class Timed:
    """What a stopwatch loads."""

    server: type[Server]
    serving: Serving

    def load(self) -> Server:
        return self.server(self.serving)


def in_common(first: Sequence[int], second: Sequence[int]) -> int:
    """For how many tokens two rows begin alike."""
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))


def timed_ids(workload: Workload) -> list[list[int]]:
    """Ids that every vocabulary has."""
    return [[20 + index % 11 for index in range(workload.prompt_tokens)]] * workload.batch


def steps_of(generate: Callable[[Callable[[], None]], object]) -> Iterator[str]:
    """The steps of a call that returns only at its end, and that calls its argument after each token."""
    events: queue.SimpleQueue[BaseException | bool] = queue.SimpleQueue()

    def work() -> None:
        try:
            generate(lambda: events.put(True))
            events.put(False)
        except BaseException as error:
            events.put(error)

    threading.Thread(target=work, daemon=True).start()
    kind = "prompt"
    while event := events.get():
        if isinstance(event, BaseException):
            raise event
        yield kind
        kind = "decode"
