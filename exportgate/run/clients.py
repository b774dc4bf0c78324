"""A cell's artifact in each of its clients, and the source beside it, as handles."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from exportgate.core.errors import GateError, NotApplicable, WorkerLost
from exportgate.matrix.schema import Cell, Foreign
from exportgate.models.base import Reply
from exportgate.models.clients.base import Client, Serving
from exportgate.models.clients.interpreters import interpreter, releases
from exportgate.models.source import SourceModel
from exportgate.probes.queries import Case, Cases, second_turn
from exportgate.run.artifact import Artifact
from exportgate.run.foreign import foreign_runtime
from exportgate.run.original import Original
from exportgate.runtimes.base import Runtime
from exportgate.workers.worker import Worker, WorkerLauncher

T = TypeVar("T")
NEW_TOKENS = 24


@dataclass(frozen=True)
class Raised:
    """What a client raised, in place of its answer."""

    message: str
    # Whether it only says that it has no such call.
    absent: bool = False


# Each input with its tokens, its features, its reply or its outputs.
Said = list[tuple[Case, Any]] | Raised


@dataclass(frozen=True)
class Transcript:
    """All that a client is asked, on one load."""

    stop_ids: list[int] | Raised
    alone: Said
    batch: Said
    second_turn: Said
    # These come last, since a client may have to load a tapped copy of the folder to show them.
    tokens: Said
    features: Said


def runtime_of(cell: Cell) -> Runtime | None:
    """None for an export that is missing, which the cell itself will report."""
    try:
        return foreign_runtime(cell.target) if isinstance(cell.target, Foreign) else cell.target.runtime
    except GateError:
        return None


def serving_of(artifact: Artifact, source: SourceModel, exact: bool = False) -> Serving:
    graph = artifact.files["model"]
    folder = artifact.folder if artifact.folder and graph.is_relative_to(artifact.folder) else graph.parent
    decoder = source.facts.decoder
    return Serving(folder, graph, source.task.name, exact, decoder.recomputes_past if decoder else None)


def launcher_for(client: Client, launcher: WorkerLauncher) -> WorkerLauncher:
    """It raises if the client is missing."""
    releases(client)
    return replace(launcher, fresh=True, python=interpreter(client))


class Clients:
    def __init__(
        self, artifact: Artifact, source: SourceModel, launcher: WorkerLauncher, unload: Callable[[], None]
    ) -> None:
        self._artifact, self._source, self._launcher, self._unload = artifact, source, launcher, unload
        self._original: Worker | None = None
        self._transcripts: dict[tuple[str, bool], Transcript | Raised] = {}
        self._known: dict[object, Any] = {}

    @cached_property
    def cases(self) -> Cases:
        return self.original(Original.cases)

    @cached_property
    def limit(self) -> int:
        """Of tokens in a reply."""
        return min(NEW_TOKENS, (self._source.facts.max_length or 8 * NEW_TOKENS) // 8) or 1

    def transcript(self, client: Client, exact: bool = False) -> Transcript | Raised:
        """`Raised` if it cannot load the folder."""
        if (key := (client.name, exact)) not in self._transcripts:
            launcher, cases = launcher_for(client, self._launcher), self.cases
            self._unload()
            launcher.tell(f"serving it in {client.name}" + " with its rounding off" * exact)
            serving = serving_of(self._artifact, self._source, exact)
            with closing(Worker(launcher)) as worker:
                loaded = _attempt(lambda: worker.hold(f"loading it in {client.name}", client.server, serving))
                found = loaded if isinstance(loaded, Raised) else self._ask(worker, client, cases, exact)
            self._transcripts[key] = found
        return self._transcripts[key]

    def original(self, method: Callable[..., T], *arguments: Any, key: object = None) -> T:
        """With a `key`, the answer is kept for the cell's other clients."""
        if key is None or key not in self._known:
            if self._original is None:
                self._original = Worker(self._launcher).hold("loading the original", Original, self._source)
            self._known[key] = self._original.call("asking transformers", method, *arguments)
        found: T = self._known[key]
        return found

    def close(self) -> None:
        if self._original:
            self._original.close()
        self._original = None

    def _ask(self, worker: Worker, client: Client, cases: Cases, exact: bool) -> Transcript:
        server, pipeline = client.server, self._source.task.pipeline

        def call(method: Callable[..., Any], *arguments: Any) -> Any:
            return worker.call(f"asking {client.name}", method, *arguments)

        def together(rows: list[Case]) -> list[tuple[Case, Any]]:
            queries = [case.query for case in rows]
            found = call(server.generate, queries, self.limit) if pipeline.decoder else call(server.outputs, queries)
            return list(zip(rows, found, strict=True))

        def tokens() -> list[tuple[Case, Any]]:
            if not cases.tokenized and not pipeline.has_vision:
                return []
            return [(case, call(server.tokens, case.query)) for case in (*cases.alone, *cases.batch, *cases.tokenized)]

        def features() -> list[tuple[Case, Any]]:
            media = [case for case in cases.alone if case.query.images or case.query.sound is not None]
            return [(case, call(server.features, case.query)) for case in media]

        def batch() -> list[tuple[Case, Any]]:
            if not cases.batch or self._artifact.limits.max_batch == 1 or self._artifact.limits.padding == "none":
                raise NotApplicable("it takes no padded batch")
            return together(list(cases.batch))

        def going_on() -> list[tuple[Case, Any]]:
            if pipeline.encoder or pipeline.has_vision:
                raise NotApplicable("it holds no conversation in text")
            first: Reply = together([cases.alone[0]])[0][1]
            case = second_turn(cases.alone[0], first.text)
            return [(case, call(server.go_on, case.query, self.limit))]

        def attempt(ask: Callable[[], T]) -> T | Raised:
            if isinstance(found := _attempt(ask), Raised) and not found.absent:
                return Raised(f"{found.message} {call(server.advice)}".strip())
            return found

        unasked = Raised("rounding does not change its inputs", absent=True)
        return Transcript(
            attempt(lambda: call(server.stop_ids)) if pipeline.decoder else Raised("it generates nothing", True),
            attempt(lambda: [together([case])[0] for case in cases.alone]),
            attempt(batch),
            attempt(going_on),
            unasked if exact else attempt(tokens),
            unasked if exact else attempt(features),
        )


def _attempt(ask: Callable[[], T]) -> T | Raised:
    try:
        return ask()
    except WorkerLost:
        raise
    except (GateError, NotApplicable) as error:
        return Raised(str(error), isinstance(error, NotApplicable))
