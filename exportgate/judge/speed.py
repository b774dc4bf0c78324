"""A cell's times and memory against its budgets. With no budget, they are only measured."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from exportgate.core.errors import GateError, NotApplicable
from exportgate.judge.evidence import Evidence
from exportgate.matrix.budget_keys import TIME_BUDGETS
from exportgate.metrics.measure import Measure, Metric
from exportgate.plan.answers import Answers
from exportgate.plan.asks import TIMED_LOADS
from exportgate.plan.measurements import (
    PeakMemory,
    TimeBesidePyTorch,
    TimedLoad,
    TimeInYardsticks,
    TimeLoad,
    TimeOtherSizes,
    median_milliseconds,
    pooled_seconds,
)
from exportgate.plan.setup import ArtifactSetup, CellSetup
from exportgate.timing.speed_verdict import Decision
from exportgate.timing.stopwatch import RequestTimes
from exportgate.timing.workload import Workload

SPEEDUP = Metric("speedup", math.inf)
NO_DECODE = "decode_ms was not measured, as no later token could be timed by itself"
_NO_BUDGET = "it has no budget"
# A cached step may take this share of the time of working through the whole context again.
_CACHED_SHARE = 0.5
# Under this many tokens of context, or this many seconds for all of it, a cache has little to save.
_FEWEST_TOKENS_TO_SAVE = 100
_FEWEST_SECONDS_TO_SAVE = 0.02


def latency_within_budget(setup: CellSetup, answers: Answers) -> Evidence:
    """Its times to the first token and to each later one, or else its one latency, are within their budgets."""
    budgets, workload = setup.budgets, _budgeted_workload(setup)
    loads = loads_to_settle(answers, budgets)
    times = median_milliseconds(loads)
    basis = f"your budget; {_how_it_was_timed(setup, loads)}"
    evidence = _measured(
        *(Measure(Metric(name), times[name], budgets[name], basis) for name in times if name in budgets)
    )
    if "first_token_ms" in times and "decode_ms" not in times:
        if "decode_ms" in budgets:
            raise GateError(f"{NO_DECODE}. Remove that budget.")
        evidence.details["note"] = NO_DECODE

    # History then says that the workload has changed when the client has.
    client = {"client": setup.timed_in} if setup.timed_in else {}
    series = pooled_seconds([request for load in loads for request in load.requests])
    if load_seconds := [load.seconds for load in loads if load.seconds is not None]:
        series["load_ms"] = load_seconds
    _record_series(evidence, series, workload, client=client)
    if setup.needs_yardsticks:
        yardsticks = answers.get(TimeInYardsticks())
        evidence.details["yardsticks"] = yardsticks
        for sample in evidence.samples:
            if sample["metric"] in yardsticks:
                sample["yardsticks"] = yardsticks[str(sample["metric"])]
    evidence.details |= {"workload": asdict(workload), "request": setup.workloads.in_words(workload), **client}
    return evidence


def memory_within_budget(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Its peak memory is within its budget, if it has one."""
    basis = f"your budget, at {_budgeted_workload(setup)}"
    peak = answers.get(PeakMemory()) / 1e6
    if "memory_mb" in setup.budgets:
        return _measured(Measure(Metric("memory_mb"), peak, setup.budgets["memory_mb"], basis))
    return Evidence(unjudged=_NO_BUDGET, recorded={"memory_mb": peak})


def serves_other_sizes(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """Other context lengths and batch sizes are timed in our own loop, and have no budget."""
    timed = _other_sizes(setup, answers)
    if not timed:
        raise NotApplicable("it takes input of one size only")
    evidence = Evidence(unjudged=_NO_BUDGET)
    for label, (workload, requests) in timed.items():
        _record_series(evidence, pooled_seconds(requests), workload, label)
    return evidence


def cache_saves_time(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """A cached step is much quicker than a prompt of that length. Noise only adds, so the least times count."""
    if not setup.capabilities.limits.cache or not setup.source.facts.decoder:
        raise NotApplicable("it has no cache")
    contexts = [timed for label, timed in _other_sizes(setup, answers).items() if label.startswith("context")]
    _, with_shortest = contexts[0]
    longest, with_longest = contexts[-1]
    if (longest.said or longest.prompt_tokens) < _FEWEST_TOKENS_TO_SAVE:
        raise NotApplicable("its longest context is too short for a cache to save much")
    short_prompt = min(request.prompt for request in with_shortest)
    long_prompt = min(request.prompt for request in with_longest)
    if long_prompt < 3 * short_prompt and (setup.cell.gpu or long_prompt < _FEWEST_SECONDS_TO_SAVE):
        raise NotApplicable("its longest prompt is all but as quick as a short one, so there is no time to save")
    step = min(step for request in with_longest for step in request.steps)
    basis = f"a cached step takes {1000 * step:.3g} ms, and the whole context {1000 * long_prompt:.3g} ms"
    return _measured(Measure(Metric("cached_share"), step / long_prompt, _CACHED_SHARE, basis))


def faster_than_pytorch(setup: ArtifactSetup, answers: Answers) -> Evidence:
    """A whole request is quicker than PyTorch's by the budget, the two interleaved."""
    # This raises if the workload had to be cut to fit.
    _budgeted_workload(setup)
    budget = setup.budgets["min_speedup"]
    decision = answers.get(TimeBesidePyTorch(1 / max(budget, 1e-9)))
    time_ratio = decision.intervals["request"]
    speedup = 1 / time_ratio.ratio
    if doubts := doubts_about_timing(decision):
        return Evidence(doubts=doubts, recorded={"speedup": speedup})
    basis = f"your budget, against the CPU; {1 / time_ratio.high:.2f} to {1 / time_ratio.low:.2f}"
    return _measured(Measure(SPEEDUP, speedup, budget, basis))


def loads_to_settle(answers: Answers, limits: Mapping[str, float]) -> list[TimedLoad]:
    """Return the timed loads. If a time is over its limit in milliseconds, there are three times as many."""
    loads = answers.get_all(map(TimeLoad, range(TIMED_LOADS)))
    if all(time <= limits.get(name, time) for name, time in median_milliseconds(loads).items()):
        return loads
    return answers.get_all(map(TimeLoad, range(3 * TIMED_LOADS)))


def doubts_about_timing(decision: Decision) -> list[str]:
    """Return a doubt if the timing was too noisy to tell, and otherwise none."""
    if decision.verdict != "too noisy":
        return []
    cure = "Run it on a quieter machine, or with fewer `threads` in the workload, or give the budget more room."
    return [f"It is too noisy to tell: {decision}. {cure}"]


def _how_it_was_timed(setup: CellSetup, loads: Sequence[TimedLoad]) -> str:
    workload = setup.workloads.budgeted
    if setup.cell.is_endpoint:
        return f"the median of {sum(len(load.requests) for load in loads)} requests, at {workload}"
    how = f"the median of {len(loads)} rounds, at {workload}, on {workload.threads} threads"
    return f"{how}, in {setup.timed_in}" if setup.timed_in else how


def _measured(*measures: Measure) -> Evidence:
    """Return the evidence of some measures. With none, the check is only a measurement."""
    evidence = Evidence.of_measures(*measures)
    evidence.unjudged = _NO_BUDGET
    return evidence


def _budgeted_workload(setup: CellSetup) -> Workload:
    """Return the workload that budgets are for. It raises if that had to be cut to fit the artifact."""
    workload = setup.workloads.budgeted
    if set(setup.budgets) & set(TIME_BUDGETS):
        for name, value in setup.workloads.given.items():
            if getattr(workload, name) != value:
                cause = f"It cannot take the workload's {name} = {value}, so its budgets were not measured."
                raise GateError(f"{cause} Lower that.")
    return workload


def _other_sizes(setup: ArtifactSetup, answers: Answers) -> dict[str, tuple[Workload, Sequence[RequestTimes]]]:
    """Return each other workload with its times, by labels such as "context 16"."""
    timed = answers.get(TimeOtherSizes())
    return {label: (workload, timed[label]) for label, workload in setup.workloads.other_sizes.items()}


def _record_series(
    evidence: Evidence,
    series: Mapping[str, Sequence[float]],
    workload: Workload,
    label: str = "",
    client: Mapping[str, str] | None = None,
) -> None:
    """Record the median and the 95th percentile of each series of seconds, and the series itself for history."""
    suffix = f"_at_{label.replace(' ', '_')}" if label else ""
    for name, seconds in series.items():
        median, p95 = (1000 * np.percentile(seconds, [50, 95])).tolist()
        evidence.recorded[f"{name}{suffix}"] = median
        evidence.recorded[f"{name.removesuffix('_ms')}_p95_ms{suffix}"] = p95
        if name == "decode_ms":
            evidence.recorded[f"tokens_per_second{suffix}"] = workload.batch / statistics.median(seconds)
        described = {**asdict(workload), **(client or {})}
        evidence.samples.append({"metric": name, "label": label, "workload": described, "seconds": list(seconds)})
