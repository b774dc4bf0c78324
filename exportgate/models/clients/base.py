"""What a serving library provides. A `Server` runs in that library's interpreter, so this imports only numpy."""

import os
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from exportgate.models.base import Model
from exportgate.timing.workload import Workload

# Ids that nearly every vocabulary has, and that are past the usual special ones.
_PLAIN_IDS = range(20, 31)


@dataclass(frozen=True)
class Serving:
    """What a Server is to load, and how."""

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
        """How many threads the library may use. 0 leaves that to it."""
        limit = os.environ.get("OMP_NUM_THREADS", "")
        return int(limit) if limit.isdecimal() else 0


class Server(Model):
    """A folder, loaded with the library's defaults. What a subclass leaves out is reported as not applicable."""

    # Whether the engine may round by default, so that `Serving.exact` can change its answers.
    rounds = False

    def __init__(self, serving: Serving) -> None:
        self.serving = serving


@dataclass(frozen=True)
class Client:
    """A serving library, as it is known before anything is loaded."""

    name: str
    server: type[Server]
    # The suffixes of the graph files that it takes.
    suffixes: tuple[str, ...]
    # The tasks that it serves. Empty is all of them.
    tasks: tuple[str, ...] = ()
    # The tasks for which its server has `serve`.
    timed: tuple[str, ...] = ()
    # The distributions that it needs, and the interpreter that has them if that is not ours.
    requires: tuple[str, ...] = ()
    python: str | None = None
    # What `exportgate setup` installs for it.
    packages: tuple[str, ...] = ()
    # The program that its server starts, if it is no Python library.
    program: str | None = None

    @property
    def scope(self) -> str:
        """A sentence that says what it can serve."""
        tasks = f", for {', '.join(self.tasks)}" if self.tasks else ""
        return f"It takes {' and '.join(self.suffixes)} files on the CPU{tasks}."


@dataclass(frozen=True)
class Timed:
    """What a timing worker loads in order to time a client."""

    server: type[Server]
    serving: Serving

    def load(self) -> Server:
        """Return the loaded server."""
        return self.server(self.serving)


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return for how many tokens two rows begin alike, or for how many characters two texts do."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def up_to_end_token(tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    """Return a reply's tokens without whatever follows its first end token."""
    for index, token in enumerate(tokens):
        if token in stop_ids:
            return tokens[: index + 1]
    return tokens


def greedy_settings(limit: int) -> dict[str, Any]:
    """Return the arguments of `generate()` for a greedy reply of up to `limit` tokens, by transformers' names."""
    return {"max_new_tokens": limit, "do_sample": False, "num_beams": 1}


def timed_ids(workload: Workload) -> list[list[int]]:
    """Return the rows of a timed request's prompt."""
    row = [_PLAIN_IDS[index % len(_PLAIN_IDS)] for index in range(workload.prompt_tokens)]
    return [row] * workload.batch


def streamed_steps(generate: Callable[[Callable[[], None]], object]) -> Iterator[str]:
    """Yield the kind of each step of a call that returns only at its end. It runs in a thread of its own.

    `generate` is given a function, which it calls after each token.
    """
    # True is a token, and False is the end.
    events: queue.SimpleQueue[BaseException | bool] = queue.SimpleQueue()

    def generate_and_report() -> None:
        try:
            generate(lambda: events.put(True))
            events.put(False)
        except BaseException as error:
            events.put(error)

    threading.Thread(target=generate_and_report, daemon=True).start()
    kind = "prompt"
    while event := events.get():
        if isinstance(event, BaseException):
            raise event
        yield kind
        kind = "decode"
