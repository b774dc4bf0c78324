"""A cell's times and memory against its budgets. With no budget, they are only measured."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from exportgate.core.errors import GateError, Inconclusive, NotApplicable
from exportgate.judge.evidence import Evidence
from exportgate.matrix.budget_keys import TIME_BUDGETS
from exportgate.metrics.measure import Measure, Metric
from exportgate.run.run import CellRun
from exportgate.run.serving import Original
from exportgate.run.timings import pooled
from exportgate.timing.pairing import Side, compare_sides
from exportgate.timing.speed_verdict import Decision
from exportgate.timing.stopwatch import RequestTimes
from exportgate.timing.workload import Workload

SPEEDUP = Metric("speedup", math.inf)
NO_DECODE = "decode_ms was not measured, as there is no room for a second token"
# A cached step may take this share of the time of working through the whole context again.
_CACHED_SHARE, _FEWEST_TO_SAVE = 0.5, 100


class Timer:
    def __init__(self, run: CellRun, evidence: Evidence) -> None:
        self._run, self._timings, self._evidence = run, run.timings, evidence
        self._workload = run.timings.workload
        self._client = {"client": run.timings.client.name} if run.timings.client else {}
        evidence.unjudged = "it has no budget"

    def latency_measures(self) -> list[Measure]:
        budgets, workload = self._run.budgets, self._budgeted_workload()
        loads, times = self._timings.within(budgets)
        if "first_token_ms" in times and "decode_ms" not in times:
            if "decode_ms" in budgets:
                raise GateError(f"{NO_DECODE}. Remove that budget.")
            self._evidence.details["note"] = NO_DECODE
        self._record(workload, [request for load in loads for request in load.requests], "")
        self._series("load_ms", workload, "", [load.seconds for load in loads])
        if self._run.run_config.for_history and not self._run.cell.gpu:
            steady = self._timings.in_yardsticks()
            for series in (series for series in self._evidence.samples if series["metric"] in steady):
                series["yardsticks"] = steady[str(series["metric"])]
        request = self._timings.in_words(workload)
        self._evidence.details |= {"workload": asdict(workload), "request": request, **self._client}
        basis = f"your budget; the median of {len(loads)} loads, at {workload}, on {workload.threads} threads"
        basis += f", in {self._client['client']}" if self._client else ""
        return [Measure(Metric(name), times[name], budgets[name], basis) for name in times if name in budgets]

    def memory_measures(self) -> list[Measure]:
        basis, budget = f"your budget, at {self._budgeted_workload()}", self._run.budgets.get("memory_mb")
        self._evidence.record(memory_mb=(peak := self._timings.peak_memory() / 1e6))
        return [] if budget is None else [Measure(Metric("memory_mb"), peak, budget, basis)]

    def record_other_sizes(self) -> None:
        if not self._timings.other_sizes:
            raise NotApplicable("it takes input of one size only")
        for label, (workload, requests) in self._timings.other_sizes.items():
            self._record(workload, requests, label)

    def cache_measure(self) -> Measure:
        """A cached step against a prompt of the same length. Noise only adds, so the least times are compared."""
        if not self._run.artifact.limits.cache or not self._run.artifact.wiring.decoder:
            raise NotApplicable("it has no cache")
        timed = [each for label, each in self._timings.other_sizes.items() if label.startswith("context")]
        (_, shortest), (size, longest) = timed[0], timed[-1]
        if (size.said or size.prompt_tokens) < _FEWEST_TO_SAVE:
            raise NotApplicable("its longest context is too short for a cache to save much")
        short, long = (min(request.prompt for request in requests) for requests in (shortest, longest))
        if long < 3 * short and (self._run.cell.gpu or long < 0.02):
            raise NotApplicable("its longest prompt is all but as quick as a short one, so there is no time to save")
        step = min(step for request in longest for step in request.steps)
        basis = f"a cached step takes {1000 * step:.3g} ms, and the whole context {1000 * long:.3g} ms"
        return Measure(Metric("cached_share"), step / long, _CACHED_SHARE, basis)

    def speedup_measure(self) -> Measure:
        """Of a whole request, against PyTorch in turns with it."""
        budget, workload = self._run.budgets["min_speedup"], self._budgeted_workload()
        ours = self._timings.side(self._run.artifact)
        self._run.launcher.tell("timing it beside PyTorch")
        decision = compare_sides(
            Side(Original(self._run.model.source), ours.launcher),
            ours,
            workload,
            1 / max(budget, 1e-9),
            lambda request: {"request": request.whole(workload.new_tokens)},
        )
        found = decision.intervals["request"]
        self._evidence.record(speedup=1 / found.ratio)
        require_decided(decision)
        basis = f"your budget, against the CPU; {1 / found.high:.2f} to {1 / found.low:.2f}"
        return Measure(SPEEDUP, 1 / found.ratio, budget, basis)

    def _budgeted_workload(self) -> Workload:
        cut = [f"{k} = {value}" for k, value in self._timings.given.items() if getattr(self._workload, k) != value]
        if cut and set(self._run.budgets) & set(TIME_BUDGETS):
            raise GateError(f"It cannot take the workload's {cut[0]}, so its budgets were not measured. Lower that.")
        return self._workload

    def _record(self, workload: Workload, requests: Sequence[RequestTimes], label: str) -> None:
        for name, seconds in pooled(requests).items():
            self._series(name, workload, label, seconds)
            if name == "decode_ms":
                self._evidence.record(
                    **{f"tokens_per_second{_suffix(label)}": workload.batch / statistics.median(seconds)}
                )

    def _series(self, name: str, workload: Workload, label: str, seconds: Sequence[float]) -> None:
        names = (f"{name}{_suffix(label)}", f"{name.removesuffix('_ms')}_p95_ms{_suffix(label)}")
        self._evidence.record(**dict(zip(names, (1000 * np.percentile(seconds, [50, 95])).tolist(), strict=True)))
        # History then says that the workload has changed when the client has. Other sizes are timed in our own loop.
        work = asdict(workload) | ({} if label else self._client)
        self._evidence.samples.append({"metric": name, "label": label, "workload": work, "seconds": list(seconds)})


def require_decided(decision: Decision) -> None:
    if decision.verdict == "too noisy":
        raise Inconclusive(
            f"It is too noisy to tell: {decision}. Run it on a quieter machine, or with fewer `threads` in the "
            "workload, or give the budget more room."
        )


def _suffix(label: str) -> str:
    return f"_at_{label.replace(' ', '_')}" if label else ""
