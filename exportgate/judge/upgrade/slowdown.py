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
    SameAsBaseline,
    TimeBesideBaseline,
    TimedBesideBaseline,
    TimeInYardsticks,
    median_milliseconds,
)
from exportgate.plan.setup import CellSetup

# The default max_slowdown, as a share of the old time.
SLOWDOWN = 0.05
# Times from separate moments differ by this much on a shared machine, with nothing changed.
STORED_SLOWDOWN = 0.25
# Processors differ in how well they suit a model, against how well they suit the yardstick.
OTHER_HARDWARE_SLOWDOWN = 1.0


def no_slower(setup: CellSetup, answers: Answers) -> Evidence:
    """It is within max_slowdown of the baseline's artifact."""
    allowed = setup.budgets.get("max_slowdown", SLOWDOWN)
    timed = answers.get(TimeBesideBaseline(1 + allowed))
    if isinstance(timed, TimedBesideBaseline):
        return _side_by_side(timed, allowed)
    if isinstance(timed, SameAsBaseline):
        evidence = _of_changes("same", f"{timed.why}, so there is nothing to time", {}, allowed)
        # The two artifacts were compared in place of their times.
        evidence.compared = 1
        return evidence
    stored = _stored_times(setup, timed)
    if stored["hardware"] == setup.provenance["hardware"]:
        return _against_stored_times(answers, stored["ms"], timed, max(STORED_SLOWDOWN, allowed))
    return _against_other_hardware(setup, answers, stored, timed)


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
    answers: Answers, before: Mapping[str, float], unavailable: BaselineUnavailable, allowed: float
) -> Evidence:
    loads = loads_to_settle(answers, {name: time * (1 + allowed) for name, time in before.items()})
    changes = {name: time / before[name] - 1 for name, time in median_milliseconds(loads).items() if name in before}
    how = f"{_listed(changes)}, against stored times, which is weaker and allows {allowed:.0%}, since {unavailable.why}"
    worst = max(changes.values())
    if worst <= allowed:
        return _of_changes("faster" if worst < -allowed else "same", how, changes, allowed)
    evidence = _of_changes("slower", how, changes, allowed)
    evidence.problems.append(f"It is slower: {how}. {unavailable.cure}")
    return evidence


def _against_other_hardware(
    setup: CellSetup, answers: Answers, stored: Mapping[str, Any], unavailable: BaselineUnavailable
) -> Evidence:
    """Compare times as multiples of a fixed piece of work. That can rule out only a large slowdown, and prove none."""
    if "yardsticks" not in stored:
        raise _cannot_compare(unavailable, f"was timed on other hardware, {stored['hardware']}")
    now = answers.get(TimeInYardsticks())
    changes = {name: now[name] / before - 1 for name, before in stored["yardsticks"].items() if name in now}
    allowed = max(OTHER_HARDWARE_SLOWDOWN, setup.budgets.get("max_slowdown", 0))
    how = (
        f"{_listed(changes)}, by the yardstick against other hardware, which is weaker and allows {allowed:.0%}, "
        f"since {unavailable.why}"
    )
    is_within = max(changes.values()) <= allowed
    evidence = _of_changes("same" if is_within else "unclear", how, changes, allowed)
    cure = "Run once on the machine that saved the baseline, and save it again if that passes."
    if not is_within:
        evidence.doubts.append(f"It may be slower, or suit this hardware less well: {how}. {cure}")
    elif setup.budgets.get("max_slowdown", allowed) < allowed:
        evidence.doubts.append(f"Your max_slowdown is finer than can be told here: {how}. {cure}")
    else:
        evidence.not_checked.append(f"a slowdown of under {allowed:.0%}, since the baseline is from other hardware")
    return evidence


def _stored_times(setup: CellSetup, unavailable: BaselineUnavailable) -> Mapping[str, Any]:
    """Return the baseline's times. It raises unless there are some, of this workload."""
    stored: Mapping[str, Any] = setup.baseline.get("times") or {}
    if not stored:
        raise _cannot_compare(unavailable, "has no times")
    workload = asdict(setup.workloads.budgeted)
    if stored["hardware"] != setup.provenance["hardware"]:
        # Another machine has another number of cores, and the yardstick is timed on one.
        workload["threads"] = stored["workload"].get("threads")
    if stored["workload"] != workload:
        raise _cannot_compare(unavailable, "was timed on another workload")
    return stored


def _cannot_compare(unavailable: BaselineUnavailable, lack: str) -> GateError:
    return GateError(f"Speed cannot be compared: {unavailable.why}, and the baseline {lack}. {unavailable.cure}")


def _listed(changes: Mapping[str, float]) -> str:
    return ", ".join(f"{name.removesuffix('_ms')} {change:+.0%}" for name, change in changes.items())


def _of_changes(verdict: str, how: str, changes: Mapping[str, float], allowed: float) -> Evidence:
    """Return the evidence of some changes in time, each a share of the old time. The caller adds any problem."""
    values = {Metric(f"{name.removesuffix('_ms')}_slowdown"): change for name, change in changes.items()}
    evidence = Evidence(details={"speed": {"verdict": verdict, "how": how}})
    evidence.add(len(values), values, [Measure(metric, change, allowed) for metric, change in values.items()])
    return evidence
