"""What a serving library provides. A `Server` runs in that library's interpreter, so this imports only numpy."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from exportgate.core.arrays import Array
from exportgate.core.errors import NotApplicable
from exportgate.timing.workload import Workload

Message = Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Query:
    """What a user sends: a text or two, a chat, a recording, or images with or without a question."""

    text: str = ""
    second: str = ""
    chat: tuple[Message, ...] = ()
    # One channel at the model's rate, and [height, width, RGB] in bytes.
    sound: Array | None = None
    images: tuple[Array, ...] = ()


@dataclass(frozen=True)
class Reply:
    text: str
    # The generated tokens, if the library shows them. The end token may be left out.
    ids: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class Features:
    """What a library feeds the model for one image or recording, with a batch axis of 1."""

    # The model's input, such as pixel_values.
    name: str
    values: Array
    # The width and height to which it resized the image, if it is known to round them otherwise than transformers.
    resized_to: tuple[int, int] | None = None
    # Whether its last frame reads zeros past the end of a full window, where transformers reflects the recording.
    zero_padded: bool = False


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


class Server:
    """A folder, loaded with the library's defaults. What a subclass leaves out is reported as not applicable."""

    # Whether `Serving.exact` changes anything.
    rounds = False

    def __init__(self, serving: Serving) -> None:
        self.serving = serving

    def tokens(self, query: Query) -> Sequence[int]:
        """Return the ids of a text, a pair, a chat or a prompt with images, by the library's own tokenizer."""
        raise NotApplicable("it does not show its tokens")

    def features(self, query: Query) -> Sequence[Features]:
        """Return what the library's own preprocessing makes of the recording, or of each image."""
        raise NotApplicable("it does not show its features")

    def stop_ids(self) -> Sequence[int]:
        raise NotApplicable("it does not show its end tokens")

    def generate(self, queries: Sequence[Query], limit: int) -> Sequence[Reply]:
        """Greedily, up to `limit` tokens, as one batch."""
        raise NotApplicable("it generates nothing")

    def go_on(self, query: Query, limit: int) -> Reply:
        """The query continues the last one and its reply, so the library may keep its cache."""
        return self.generate([query], limit)[0]

    def outputs(self, queries: Sequence[Query]) -> Sequence[Mapping[str, Array]]:
        """For a model that does not generate: each row's, without padding, by transformers' names."""
        raise NotApplicable("it only generates")

    def serve(self, workload: Workload) -> Iterator[str]:
        """One request that is timed. After each step, its kind: "encode", "prompt" or "decode"."""
        raise NotApplicable("it cannot be timed")

    def advice(self) -> str:
        """What is known to keep it from serving this folder."""
        return ""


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
