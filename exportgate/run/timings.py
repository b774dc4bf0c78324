"""Times a cell's artifact as it would be served, with the machine to itself. Several checks share these times."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

from exportgate.core import hardware
from exportgate.models.clients.base import Client, Timed
from exportgate.models.source import SourceModel
from exportgate.pipelines.items import ids_of, query_of
from exportgate.pipelines.token_plan import PAD
from exportgate.run.artifact import Artifact
from exportgate.run.clients import launcher_for, serving_of
from exportgate.run.run_config import RunConfig
from exportgate.run.serving import Served
from exportgate.runtimes.base import threads
from exportgate.timing.one_core import can_share
from exportgate.timing.pairing import Side
from exportgate.timing.stopwatch import RequestTimes, Stopwatch
from exportgate.timing.workload import Workload
from exportgate.workers.worker import WorkerLauncher

_LOADS = 3
_SHORT, _LONG, _BATCH = 16, 512, 4
# Other sizes are only recorded, so they get fewer tokens and rounds. So does a graph that starts again for each token.
_FEW_TOKENS, _FEW_ROUNDS = 6, 3


@dataclass(frozen=True)
class Load:
    seconds: float
    requests: Sequence[RequestTimes]


@dataclass
class Timings:
    artifact: Artifact
    source: SourceModel
    run_config: RunConfig
    launcher: WorkerLauncher
    # The fields of the workload that the matrix sets.
    given: Mapping[str, int]
    # Takes the cell's other copies of the model out of memory.
    unload: Callable[[], None]
    # The library that budgets and history are measured in, if not our own loop.
    client: Client | None = None
    # The length of a prompt, where that must not follow the user's inputs.
    fixed_length: int | None = None
    _loads: list[Load] = field(default_factory=list)

    @cached_property
    def workload(self) -> Workload:
        """The one that budgets and a baseline are for."""
        length = self.given.get("prompt_tokens") or self.fixed_length
        return self.fit(replace(self._asked, prompt_tokens=length)) if length else self.typical

    @cached_property
    def typical(self) -> Workload:
        """The matrix's, or else as long as the user's inputs, cut to what the artifact takes."""
        return self.fit(self._asked)

    def in_words(self, workload: Workload) -> str:
        facts, count = self.source.facts, workload.batch
        kind, length = "input", ""
        if not facts.encoder or facts.encoder.reads_tokens:
            kind = "prompt" if facts.decoder else "pair" if query_of(facts.samples.builtin[0]) else "text"
            own = workload.prompt_tokens == self._own_length and "prompt_tokens" not in self.given
            length = f" of {workload.prompt_tokens} tokens" + " (the median of your inputs)" * own
        reply = " and an image" * bool(facts.vision) + f", then {workload.new_tokens} new tokens" * bool(facts.decoder)
        cores = f"{workload.threads} thread{'s' * (workload.threads > 1)}"
        return f"{count} {kind}{'s' * (count > 1)}{length}{reply}, on {cores}"

    def in_yardsticks(self) -> dict[str, float]:
        """For history: on one thread, as multiples of a fixed piece of work that is timed beside it."""
        side, each = self.side(self.artifact), []
        workload = replace(self.workload, new_tokens=min(self.workload.new_tokens, _FEW_TOKENS))
        for _ in range(_LOADS):
            with closing(replace(side, launcher=replace(side.launcher, threads=1)).start()) as worker:
                worker.call("warming up", Stopwatch.warm_up, workload)
                if can_share():
                    worker.call("warming up", Stopwatch.share_a_core)
                each.append(worker.call("timing", Stopwatch.in_yardsticks, workload, self.run_config.seconds / _LOADS))
        return {name: statistics.median(found[name] for found in each) for name in each[0]}

    @property
    def _own_length(self) -> int:
        """0 if the user gave no text."""
        encoder, own = self.source.facts.encoder, self.source.facts.samples.own
        lengths = (len(ids_of(item)) if encoder else sum(id > PAD for id in item.opening) for item in own)
        return statistics.median_low([*filter(None, lengths)] or [0])

    @property
    def _asked(self) -> Workload:
        defaults = {"threads": threads() or min(4, hardware.cores())}
        defaults |= {"prompt_tokens": self._own_length} if self._own_length else {}
        defaults |= {} if self.artifact.limits.cache else {"new_tokens": _FEW_TOKENS}
        return Workload(**{**defaults, **self.given})

    def within(self, limits: Mapping[str, float]) -> tuple[list[Load], dict[str, float]]:
        """The loads that it took to know, and the median of their medians in milliseconds.

        A time that is over its limit is measured again, on twice as many fresh loads.
        """
        for count in (_LOADS, 3 * _LOADS):
            self._loads += [self._load() for _ in range(count - len(self._loads))]
            each = [{name: statistics.median(s) for name, s in pooled(load.requests).items()} for load in self._loads]
            times = {name: 1000 * statistics.median(found[name] for found in each) for name in each[0]}
            if all(time <= limits.get(name, time) for name, time in times.items()):
                break
        return self._loads, times

    def peak_memory(self) -> int:
        with closing(self._as_served(fresh=True).start()) as worker:
            return worker.call("measuring memory", Stopwatch.peak_memory, self.workload)

    @cached_property
    def other_sizes(self) -> dict[str, tuple[Workload, list[RequestTimes]]]:
        """By a label such as "context 16"."""
        if not (sizes := dict(self._sizes())):
            return {}
        with closing(self.side(self.artifact).start()) as worker:
            return {k: (v, worker.call("timing", Stopwatch.requests, v, _FEW_ROUNDS)) for k, v in sizes.items()}

    def side(self, artifact: Artifact, fresh: bool = False) -> Side:
        """From here on, the machine is ours alone, and holds no other copy of the model."""
        self.unload()
        self.run_config.timing_lock.alone()
        loading = replace(artifact.loading, every_position=False)
        served = Served(artifact.runtime, artifact.files, loading, artifact.wiring, self.source)
        return Side(served, replace(self.launcher, fresh=fresh or self.launcher.fresh, threads=self.workload.threads))

    def fit(self, workload: Workload, other: Artifact | None = None) -> Workload:
        """Cut to what the cell's artifact takes, or the `other`."""
        limits, facts = (other or self.artifact).limits, self.source.facts
        workload = replace(workload, batch=min(workload.batch, limits.max_batch or workload.batch))
        if not (longest := min(filter(None, (limits.max_length, facts.max_length)), default=0)):
            return workload
        new = min(workload.new_tokens, max(1, longest // 2, longest - workload.prompt_tokens))
        room = max(1, longest - new * bool(facts.decoder) - (facts.vision.images[0].count if facts.vision else 0))
        sizes = {"prompt_tokens": min(workload.prompt_tokens, room), "said": min(workload.said, room)}
        return replace(workload, new_tokens=new if facts.decoder else workload.new_tokens, **sizes)

    def _as_served(self, fresh: bool = False) -> Side:
        side = self.side(self.artifact, fresh)
        if self.client is None:
            return side
        timed = Timed(self.client.server, serving_of(self.artifact, self.source))
        return Side(timed, launcher_for(self.client, side.launcher))

    def _load(self) -> Load:
        rounds, seconds = -(-self.run_config.rounds // _LOADS), self.run_config.seconds / _LOADS
        with closing(self._as_served().start()) as worker:
            requests = worker.call("timing", Stopwatch.requests, self.workload, rounds, seconds)
            return Load(worker.call("timing", Stopwatch.load_seconds), requests)

    def _sizes(self) -> Iterator[tuple[str, Workload]]:
        few, facts = replace(self.workload, new_tokens=min(self.workload.new_tokens, _FEW_TOKENS)), self.source.facts
        for tokens in (_SHORT, _LONG) if facts.decoder or facts.samples.vocabulary else ():
            sized = self.fit(replace(few, **{"said" if facts.encoder and facts.decoder else "prompt_tokens": tokens}))
            yield f"context {sized.said or sized.prompt_tokens}", sized
        if (batched := self.fit(replace(few, batch=_BATCH if few.batch == 1 else 1))).batch != few.batch:
            yield f"batch {batched.batch}", batched


def pooled(requests: Sequence[RequestTimes]) -> dict[str, list[float]]:
    found = {name: [s for request in requests for s in request.samples()[name]] for name in requests[0].samples()}
    return {name: seconds for name, seconds in found.items() if seconds}
