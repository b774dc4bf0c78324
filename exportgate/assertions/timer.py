"""Times a cell's artifact as it would be served, with the machine to itself."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from exportgate.cells.artifact import Artifact
from exportgate.cells.run import CellRun
from exportgate.core import hardware
from exportgate.core.errors import GateError, NotApplicable
from exportgate.matrix.budgets import TIME_BUDGETS
from exportgate.parity.evidence import Evidence, Measure
from exportgate.runtimes.base import threads
from exportgate.tasks import GENERATIVE
from exportgate.timing.decision import Decision
from exportgate.timing.pairing import Side, compare_sides
from exportgate.timing.stopwatch import Original, Request, Served, Stopwatch
from exportgate.timing.workload import Workload

_LOADS = 3
_SHORT, _LONG, _BATCH = 16, 512, 4
# Other sizes are only recorded, so they get fewer tokens and rounds. So does a graph that starts again for each token.
_FEW_TOKENS, _FEW_ROUNDS = 6, 3
# A cached step may take this share of the time of working through the whole context again.
_CACHED_SHARE, _FEWEST_TO_SAVE = 0.5, 100


@dataclass(frozen=True)
class Load:
    seconds: float
    requests: Sequence[Request]


class Timer:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._evidence = run, evidence

    @cached_property
    def workload(self) -> Workload:
        """The matrix's, with our defaults cut to what the artifact takes."""
        run, given = self._run, self._run.cell.model.workload
        defaults = {"threads": threads() or min(4, hardware.cores())}
        defaults |= {} if run.artifact.limits.cache else {"new_tokens": _FEW_TOKENS}
        fitted = self.fit(Workload(**{**defaults, **given}))
        cut = [f"{name} = {value}" for name, value in given.items() if getattr(fitted, name) != value]
        if cut and set(run.budgets) & set(TIME_BUDGETS):
            raise GateError(f"It cannot take the workload's {cut[0]}, so its budgets were not measured. Lower that.")
        return fitted

    def latency_measures(self) -> list[Measure]:
        """At the workload. A time that is over its budget is measured again, on twice as many fresh loads."""
        budgets = self._run.budgets
        loads, times = self.times_within(budgets)
        if "decode_ms" in budgets and "decode_ms" not in times:
            raise GateError("decode_ms was not measured, as there is no room for a second token. Remove that budget.")
        self._record(self.workload, [request for load in loads for request in load.requests], "")
        self._series("load_ms", self.workload, "", [load.seconds for load in loads])
        self._evidence.details["workload"] = asdict(self.workload)
        basis = f"the median of {len(loads)} loads, at {self.workload}, on {self.workload.threads} threads"
        return [Measure(name, times[name], budgets[name], f"your budget; {basis}") for name in times if name in budgets]

    def times_within(self, limits: Mapping[str, float]) -> tuple[list[Load], dict[str, float]]:
        """The loads that it took to know, and the median of their medians in milliseconds."""
        loads: list[Load] = self._run.measured.setdefault("loads", [])
        for count in (_LOADS, 3 * _LOADS):
            loads += [self._load() for _ in range(count - len(loads))]
            each = [{name: statistics.median(s) for name, s in _pooled(load.requests).items()} for load in loads]
            times = {name: 1000 * statistics.median(found[name] for found in each) for name in each[0]}
            if all(time <= limits.get(name, time) for name, time in times.items()):
                break
        return loads, times

    def memory_measures(self) -> list[Measure]:
        with closing(self.side(self._run.artifact, fresh=True).start()) as worker:
            peak = worker.call("measuring memory", Stopwatch.peak_memory, self.workload) / 1e6
        self._evidence.add(1, {"memory_mb": peak})
        budget = self._run.budgets.get("memory_mb")
        return [] if budget is None else [Measure("memory_mb", peak, budget, f"your budget, at {self.workload}")]

    def record_other_sizes(self) -> None:
        if not (timed := self._other_sizes()):
            raise NotApplicable("it takes input of one size only")
        for label, (workload, requests) in timed.items():
            self._record(workload, requests, label)

    def cache_measure(self) -> Measure:
        """A cached step against a prompt of the same length. Noise only adds, so the least times are compared."""
        if not self._run.artifact.limits.cache or self._run.subject.task_name not in GENERATIVE:
            raise NotApplicable("it has no cache")
        sizes, contexts = zip(
            *(v for label, v in self._other_sizes().items() if label.startswith("context")), strict=True
        )
        if (sizes[-1].said or sizes[-1].prompt_tokens) < _FEWEST_TO_SAVE:
            raise NotApplicable("its longest context is too short for a cache to save much")
        short, long = (min(request.prompt for request in contexts[index]) for index in (0, -1))
        if long < 3 * short and (self._run.cell.gpu or long < 0.02):
            raise NotApplicable("its longest prompt is all but as quick as a short one, so there is no time to save")
        step = min(step for request in contexts[-1] for step in request.steps)
        basis = f"a cached step takes {1000 * step:.3g} ms, and the whole context {1000 * long:.3g} ms"
        return Measure("cached_share", step / long, _CACHED_SHARE, basis)

    def speedup_measure(self) -> Measure:
        """Of a whole request, against PyTorch in turns with it."""
        subject, budget, tokens = self._run.subject, self._run.budgets["min_speedup"], self.workload.new_tokens
        ours = self.side(self._run.artifact)
        original = Side(Original(subject.checkpoint, subject.task_name, subject.facts), ours.launcher)
        self._run.launcher.tell("timing it beside PyTorch")
        decision = compare_sides(
            original, ours, self.workload, 1 / max(budget, 1e-9), lambda request: {"request": request.whole(tokens)}
        )
        found = decision.intervals["request"]
        self._evidence.add(decision.loads, {"speedup": 1 / found.ratio})
        require_decided(decision)
        return Measure(
            "speedup",
            1 / found.ratio,
            budget,
            f"your budget, against the CPU; {1 / found.high:.2f} to {1 / found.low:.2f}",
        )

    def side(self, artifact: Artifact, fresh: bool = False) -> Side:
        """From here on, the machine is ours alone, and holds no other copy of the model."""
        run = self._run
        run.unload()
        run.run_config.timing_lock.alone()
        served = Served(artifact.runtime, artifact.files, artifact.loading, artifact.wiring, run.subject.facts)
        return Side(served, replace(run.launcher, fresh=fresh or run.cell.gpu, threads=self.workload.threads))

    def _load(self) -> Load:
        rounds, seconds = -(-self._run.run_config.rounds // _LOADS), self._run.run_config.seconds / _LOADS
        with closing(self.side(self._run.artifact).start()) as worker:
            requests = worker.call("timing", Stopwatch.requests, self.workload, rounds, seconds)
            return Load(worker.call("timing", Stopwatch.load_seconds), requests)

    def _other_sizes(self) -> dict[str, tuple[Workload, list[Request]]]:
        timed: dict[str, tuple[Workload, list[Request]]] = self._run.measured.setdefault("sizes", {})
        if not timed and (sizes := dict(self._sizes())):
            with closing(self.side(self._run.artifact).start()) as worker:
                timed |= {k: (v, worker.call("timing", Stopwatch.requests, v, _FEW_ROUNDS)) for k, v in sizes.items()}
        return timed

    def _sizes(self) -> Iterator[tuple[str, Workload]]:
        few = replace(self.workload, new_tokens=min(self.workload.new_tokens, _FEW_TOKENS))
        for tokens in (_SHORT, _LONG):
            if sized := self._run.subject.task.at_context(few, tokens):
                sized = self.fit(sized)
                yield f"context {sized.said or sized.prompt_tokens}", sized
        if (batched := self.fit(replace(few, batch=_BATCH if few.batch == 1 else 1))).batch != few.batch:
            yield f"batch {batched.batch}", batched

    def fit(self, workload: Workload, other: Artifact | None = None) -> Workload:
        """Cut to what the cell's artifact takes, or the `other`."""
        limits, subject = (other or self._run.artifact).limits, self._run.subject
        workload = replace(workload, batch=min(workload.batch, limits.max_batch or workload.batch))
        if not (longest := min(filter(None, (limits.max_length, subject.facts.max_length)), default=0)):
            return workload
        generates = subject.task_name in GENERATIVE
        new = min(workload.new_tokens, max(1, longest // 2, longest - workload.prompt_tokens))
        room = max(1, longest - new * generates)
        sizes = {"prompt_tokens": min(workload.prompt_tokens, room), "said": min(workload.said, room)}
        return replace(workload, new_tokens=new if generates else workload.new_tokens, **sizes)

    def _record(self, workload: Workload, requests: Sequence[Request], label: str) -> None:
        pooled = _pooled(requests)
        for name, seconds in pooled.items():
            self._series(name, workload, label, seconds)
        if "decode_ms" in pooled:
            rate = workload.batch / statistics.median(pooled["decode_ms"])
            self._evidence.add(0, {f"tokens_per_second{_suffix(label)}": rate})

    def _series(self, name: str, workload: Workload, label: str, seconds: Sequence[float]) -> None:
        median, p95 = 1000 * np.percentile(seconds, [50, 95])
        names = (f"{name}{_suffix(label)}", f"{name.removesuffix('_ms')}_p95_ms{_suffix(label)}")
        self._evidence.add(len(seconds), dict(zip(names, (float(median), float(p95)), strict=True)))
        self._evidence.samples.append(
            {"metric": name, "label": label, "workload": asdict(workload), "seconds": list(seconds)}
        )


def require_decided(decision: Decision) -> None:
    if decision.verdict == "too noisy":
        raise GateError(
            f"It is too noisy to tell: {decision}. Run it on a quieter machine, or with fewer `threads` in the "
            "workload, or give the budget more room."
        )


def _pooled(requests: Sequence[Request]) -> dict[str, list[float]]:
    pooled = {name: [s for request in requests for s in request.samples()[name]] for name in requests[0].samples()}
    return {name: seconds for name, seconds in pooled.items() if seconds}


def _suffix(label: str) -> str:
    return f"_at_{label.replace(' ', '_')}" if label else ""
