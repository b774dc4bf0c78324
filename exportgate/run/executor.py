"""Runs a cell's requests, and keeps their results. All work that a check causes goes through here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from exportgate.core.errors import GateError, NotApplicable, NotRecorded, Refused, WorkerLost
from exportgate.plan.answers import Answers, Unanswered
from exportgate.plan.measurements import Measurement
from exportgate.plan.planning import is_stored
from exportgate.plan.probe_requests import Feed, FeedWithFeatures, LastLogits, Reroute, Trace
from exportgate.plan.readings import Reading
from exportgate.plan.request import AnyRequest, ModelRequest, Request
from exportgate.plan.sides import Side, is_asked_once
from exportgate.run.file_reader import FileReader
from exportgate.run.loaded_models import LoadedModels
from exportgate.run.recorded_answers import RecordedAnswers
from exportgate.run.steps import BuiltCell, Export
from exportgate.run.stored_answers import StoredAnswers
from exportgate.run.timings import Timings
from exportgate.sources.recording_file import ANSWERS

T = TypeVar("T")
# Their results hold whole logits or inner values, so they are kept only while a check needs them.
_BULKY = (Feed, FeedWithFeatures, LastLogits, Reroute, Trace)


class CellResults:
    """Each request's value or error. The reference's answers stay on disk until they are read."""

    def __init__(self, stored: StoredAnswers | RecordedAnswers) -> None:
        self.in_memory: dict[AnyRequest, Any] = {}
        self._stored = stored

    def __contains__(self, request: AnyRequest) -> bool:
        return request in self.in_memory or (is_stored(request) and self._stored.has(request))

    def __getitem__(self, request: AnyRequest) -> Any:
        """Return a request's value or error. It raises KeyError if there is none, or if the stored one is damaged."""
        if request not in self.in_memory and is_stored(request):
            return self._stored.read(request)
        return self.in_memory[request]


class Executor(ABC):
    """Runs one cell's requests in rounds. A round is the requests that are asked for together, grouped by side."""

    def __init__(self, cell: BuiltCell, files_digest: str | None) -> None:
        self._models = LoadedModels(cell)
        self._stored: StoredAnswers | RecordedAnswers
        if recording := cell.model.recording:
            self._stored = RecordedAnswers(recording.file, recording.folder / ANSWERS, cell.model.source.facts)
        else:
            self._stored = StoredAnswers(cell.context, cell.model, files_digest)
        self._results = CellResults(self._stored)
        self._answers = Answers(self._results)

    @abstractmethod
    def _do(self, request: AnyRequest) -> object:
        """Return the result of a request that no loaded side answers."""

    @property
    def needs(self) -> list[str]:
        """The entries of the store that it has used."""
        return self._stored.needs

    @property
    def runtime_settings(self) -> Mapping[str, str] | None:
        """What took effect in the artifact's runtime, once that has been loaded."""
        return self._models.runtime_settings

    @property
    def reference_devices(self) -> list[str]:
        """Where the reference has been loaded: "CPU", "GPU", both, or nowhere if its answers were stored."""
        return sorted(self._models.reference_devices)

    def run(self, requests: Iterable[AnyRequest]) -> None:
        """Run a planned round. Of the sides that it loads, only the resident ones stay (see `loaded_models.py`)."""
        self._run_round(requests, keep_loaded=False)

    def settle(self, function: Callable[[Answers], T]) -> T:
        """Call a function of the answers until it returns, running a further round whenever it asks for more."""
        while True:
            try:
                return function(self._answers)
            except Unanswered as missing:
                requests = missing.requests
            # One more round often leads to another, so its sides stay loaded until the check ends.
            self._run_round(requests, keep_loaded=True)

    def fetch(self, request: Request[T]) -> T:
        """Return one request's value, running it if need be."""
        return self.settle(lambda answers: answers.get(request))

    def fetch_once(self, request: Request[T]) -> T:
        """Return one request's value, and drop it from the results. Asking again runs it again, unless it is stored."""
        try:
            return self.fetch(request)
        finally:
            self._results.in_memory.pop(request, None)

    def require_answers(self, requests: Iterable[AnyRequest]) -> None:
        """Raise the first error among these requests' results. But a probe may not apply, or not be recorded."""
        for request in requests:
            result = self._results.in_memory.get(request)
            if isinstance(result, Exception) and not isinstance(result, NotApplicable | NotRecorded):
                raise result

    @contextmanager
    def interleaving(self) -> Iterator[None]:
        """Let the sides of even a large model be in memory together, for rounds that go back and forth."""
        self._models.take_turns = False
        try:
            yield
        finally:
            self._models.take_turns = True

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Drop the bulky results that arrive during a block, at its end."""
        earlier = set(self._results.in_memory)
        try:
            yield
        finally:
            self.forget(keep=earlier)

    def forget(self, keep: Collection[AnyRequest]) -> None:
        """Drop the bulky results, except those in `keep`. They are worked out again if they are asked for."""
        for request in list(self._results.in_memory):
            if isinstance(request, _BULKY) and request not in keep:
                del self._results.in_memory[request]

    def unload_extras(self) -> None:
        """Take every side out of memory, but for the resident ones."""
        self._models.unload_extras()

    def unload(self) -> None:
        """Take every side out of memory. Each loads again when it is next asked."""
        self._models.unload()

    def _run_round(self, requests: Iterable[AnyRequest], keep_loaded: bool) -> None:
        """Give a result to each request that has none. Without `keep_loaded`, each extra side leaves once asked."""
        by_side: dict[Side, list[ModelRequest[Any]]] = {}
        for request in dict.fromkeys(requests):
            if request in self._results:
                continue
            if isinstance(request, ModelRequest):
                by_side.setdefault(request.side, []).append(request)
            else:
                self._keep_result(request, self._do)
        for side in self._models.in_loading_order(list(by_side)):
            if not keep_loaded:
                self._models.unload_extras(next_side=side)
            self._ask_side(side, by_side[side])
            if self._models.is_on_gpu(side):
                self._retry_on_cpu(side, by_side[side])
            if is_asked_once(side):
                self._models.unload_side(side)
        if not keep_loaded:
            self._models.unload_extras()

    def _ask_side(self, side: Side, requests: Sequence[ModelRequest[Any]]) -> None:
        """Have one side answer its requests. If it cannot be loaded, that error is the result of each."""
        try:
            worker = self._models.worker(side)
        except WorkerLost:
            raise
        except (GateError, NotApplicable, NotRecorded) as error:
            self._results.in_memory.update(dict.fromkeys(requests, error))
            return
        to_store = [request for request in requests if is_stored(request)]
        if to_store:
            assert isinstance(self._stored, StoredAnswers)
            errors = self._stored.fill(worker, to_store)
            self._results.in_memory.update(errors)
        for request in requests:
            if not is_stored(request):
                self._keep_result(request, self._models.ask)

    def _retry_on_cpu(self, side: Side, requests: Sequence[ModelRequest[Any]]) -> None:
        """Ask a reference again, on the CPU, for what it could not answer on the GPU.

        The GPU may have run out of memory. And after one bad index, CUDA refuses every later call of that process.
        """
        failed = self._failed(requests)
        if not failed:
            return
        self._models.leave_gpu(reason=self._results.in_memory[failed[0]])
        for request in failed:
            del self._results.in_memory[request]
        self._ask_side(side, failed)
        if self._failed(failed) == failed:
            # The source itself refuses them, so the GPU was not at fault.
            self._models.use_gpu(True)

    def _failed(self, requests: Sequence[ModelRequest[Any]]) -> list[ModelRequest[Any]]:
        return [request for request in requests if isinstance(self._results.in_memory.get(request), Exception)]

    def _keep_result(self, request: Any, work: Callable[[Any], object]) -> None:
        """Keep what `work` returns for a request, or the error that it raises, which judging reads.

        A crash or a time-out is raised, since the cell cannot go on after it.
        """
        try:
            self._results.in_memory[request] = work(request)
        except WorkerLost:
            raise
        except (GateError, NotApplicable, NotRecorded, Refused) as error:
            self._results.in_memory[request] = error


class ArtifactExecutor(Executor):
    """The executor of a cell that has files, which it can also read and time."""

    def __init__(self, export: Export) -> None:
        super().__init__(export, export.files_digest)
        self._reader = FileReader(export, self._models)
        self.timings = Timings(export, self._models.unload)

    @property
    def needs(self) -> list[str]:
        return [*self._reader.needs, *super().needs]

    def _do(self, request: AnyRequest) -> object:
        if isinstance(request, Reading):
            return self._reader.read(request)
        if isinstance(request, Measurement):
            return self.timings.measure(request)
        raise TypeError(f"Nothing runs a {type(request).__name__}.")
