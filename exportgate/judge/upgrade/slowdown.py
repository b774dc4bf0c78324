"""Whether a cell has become slower since the baseline, by the strongest comparison that can be made here."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from exportgate.core.errors import GateError
from exportgate.judge.evidence import Evidence
from exportgate.judge.speed import doubts_about_timing, loads_to_settle
from exportgate.metrics.measure import Measure, Metric
from exportgate.plan.answers import Answers
from exportgate.plan.measurements import (
    BaselineUnavailable,
    TimeBesideBaseline,
    TimedBesideBaseline,
    median_milliseconds,
)
from exportgate.plan.setup import CellSetup

# The default max_slowdown, as a share of the old time.
SLOWDOWN = 0.05
# Times from separate moments differ by this much on a shared machine, with nothing changed.
STORED_SLOWDOWN = 0.25


def no_slower(setup: CellSetup, answers: Answers) -> Evidence:
    """It is within max_slowdown of the baseline's artifact: timed side by side, or else against stored times."""
    allowed = setup.budgets.get("max_slowdown", SLOWDOWN)
    timed = answers.get(TimeBesideBaseline(1 + allowed))
    if isinstance(timed, TimedBesideBaseline):
        return _side_by_side(timed, allowed)
    if isinstance(timed, BaselineUnavailable):
        return _against_stored_times(setup, answers, timed, max(STORED_SLOWDOWN, allowed))
    evidence = _of_changes("same", "the files and the runtime are the same, so there is nothing to time", {}, allowed)
    evidence.compared = len(setup.artifact.graph_files)
    return evidence


def _side_by_side(timed: TimedBesideBaseline, allowed: float) -> Evidence:
    decision = timed.decision
    changes = {name: interval.ratio - 1 for name, interval in decision.intervals.items()}
    evidence = _of_changes(decision.verdict, str(decision), changes, allowed)
    evidence.doubts += doubts_about_timing(decision)
    if decision.verdict == "slower":
        problem = f"It is slower by more than {allowed:.0%}: {decision}."
        if timed.on_one_core:
            problem += " To judge it only on as many threads as serve it, set `threads` in the workload."
        evidence.problems.append(problem)
    return evidence


def _against_stored_times(
    setup: CellSetup, answers: Answers, unavailable: BaselineUnavailable, allowed: float
) -> Evidence:
    before = _comparable_times(setup, unavailable)
    loads = loads_to_settle(answers, {name: time * (1 + allowed) for name, time in before.items()})
    changes = {name: time / before[name] - 1 for name, time in median_milliseconds(loads).items() if name in before}
    listed = ", ".join(f"{name.removesuffix('_ms')} {change:+.0%}" for name, change in changes.items())
    how = f"{listed}, against stored times, which is weaker and allows {allowed:.0%}, since {unavailable.why}"
    worst = max(changes.values())
    if worst <= allowed:
        return _of_changes("faster" if worst < -allowed else "same", how, changes, allowed)
    evidence = _of_changes("slower", how, changes, allowed)
    evidence.problems.append(f"It is slower: {how}. {unavailable.cure}")
    return evidence


def _comparable_times(setup: CellSetup, unavailable: BaselineUnavailable) -> Mapping[str, float]:
    """Return the baseline's times in milliseconds. It raises unless they are of this hardware and this workload."""
    stored: Mapping[str, Any] = setup.baseline.get("times") or {}
    if not stored:
        lack = "has no times"
    elif stored["hardware"] != setup.provenance["hardware"]:
        lack = f"was timed on other hardware, {stored['hardware']}"
    elif stored["workload"] != asdict(setup.workloads.budgeted):
        lack = "was timed on another workload"
    else:
        return dict(stored["ms"])
    raise GateError(f"Speed cannot be compared: {unavailable.why}, and the baseline {lack}. {unavailable.cure}")


def _of_changes(verdict: str, how: str, changes: Mapping[str, float], allowed: float) -> Evidence:
    """Return the evidence of some changes in time, each a share of the old time. The caller adds any problem."""
    values = {Metric(f"{name.removesuffix('_ms')}_slowdown"): change for name, change in changes.items()}
    evidence = Evidence(details={"speed": {"verdict": verdict, "how": how}})
    evidence.add(len(values), values, [Measure(metric, change, allowed) for metric, change in values.items()])
    return evidence
