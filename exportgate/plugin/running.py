"""The hooks around each check: start its cell, turn what it raises into a failure or a skip, and close the cell."""

import sqlite3
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import pytest

from exportgate.core.errors import (
    CannotLoad,
    GateError,
    Inconclusive,
    LeftOut,
    MatrixError,
    NotApplicable,
    NotChecked,
    OnlyBuilt,
    OnlyMeasured,
    Refused,
    WorkerLost,
)
from exportgate.diagnosis.steps import diagnose
from exportgate.judge.endpoint.since_baseline import endpoint_snapshot
from exportgate.judge.evidence import Evidence
from exportgate.judge.upgrade.snapshot import snapshot
from exportgate.matrix.schema import Cell
from exportgate.plan.setup import ArtifactSetup, EndpointSetup
from exportgate.plugin.open_cell import OpenCell
from exportgate.plugin.options import option, replay_command
from exportgate.plugin.repeats import follows_from, with_same_cause
from exportgate.plugin.reuse import replay
from exportgate.plugin.state import STATE, EarlyEnd, State, cell_of, name_of, suite_of
from exportgate.plugin.suites import all_checks
from exportgate.run.executor import ArtifactExecutor
from exportgate.run.racing import race_cells
from exportgate.run.starting import ReadyCell
from exportgate.run.steps import CellContext
from exportgate.verdict.outcome import Outcome, Status
from exportgate.verdict.roles import Role


class Fault(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """The artifact is wrong. Any other failure means that the check could not run."""

    # As for pytest's own, so that summaries do not spell out the module.
    __module__ = "builtins"


@dataclass
class CheckState:
    """What the hooks here learn of one check, for `outcomes.py` to put on its test reports."""

    evidence: Evidence = field(default_factory=Evidence)
    # Why it was skipped, if it was skipped by us.
    skipped_as: Status | None = None
    # The reason that models.toml gives, if it is inconclusive and accepted there.
    reason: str = ""
    # The earlier failure that explains this one.
    repeats: str | None = None
    # Its outcome in an earlier run, under --reuse-verdicts.
    reused: Outcome | None = None
    # Its cell, from its teardown on.
    open_cell: OpenCell | None = None
    # On a cell's last check: the cell's entry for the baseline that is being saved.
    snapshot: dict[str, Any] | None = None
    # On a model's last check: the interleaved times of the model's artifacts, by target.
    in_turns: dict[str, dict[str, object]] = field(default_factory=dict)


CHECK = pytest.StashKey[CheckState]()
# How the message of each kind of skipped check begins.
_OPENINGS = {
    Status.NOT_APPLICABLE: "does not apply: ",
    Status.NOT_CHECKED: "not checked: ",
    Status.INCONCLUSIVE: "inconclusive: ",
    Status.ACCEPTED: "inconclusive, and accepted: ",
    Status.MEASURED: "measured, not judged: ",
    Status.NO_DEVICE: "built, not run: ",
    Status.NOT_RUN: "not run, ",
}


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Open the check's cell, wait for any timing on this machine to end, and replay an outcome that is reused."""
    state = item.config.stash[STATE]
    cell = cell_of(item)
    state.progress.doing(f"{cell.id}: running {name_of(item)}" if cell else "")
    if cell is None:
        return
    item.stash[CHECK] = CheckState()
    state.run_config.timing_lock.share()
    stored_pass = state.open(cell).reused if suite_of(item) else None
    if stored_pass and (outcome := stored_pass.outcomes.get(name_of(item))):
        item.stash[CHECK].reused = outcome
        replay(item, outcome)


def started_cell(item: pytest.Item, cell: Cell) -> ReadyCell:
    """Return the cell, exported and ready. One that cannot be built fails its first check, and runs no other."""
    state = item.config.stash[STATE]
    open_cell = state.open(cell)
    if cell.id not in state.ended:
        try:
            state.hold_store()
            return open_cell.start()
        except OnlyBuilt as reason:
            state.ended[cell.id] = EarlyEnd("built", Status.NO_DEVICE, str(reason))
        except LeftOut as reason:
            state.ended[cell.id] = EarlyEnd("left out", Status.NOT_APPLICABLE, str(reason))
        except (GateError, OSError, sqlite3.Error) as error:
            _end_cell(state, open_cell.context, error)
    _skip(item, state.ended[cell.id].status, state.ended[cell.id].reason)


def _end_cell(state: State, context: CellContext, error: Exception) -> NoReturn:
    """Fail the check with an error after which none of its cell's other checks can run."""
    cell = context.cell
    how = "wrong matrix" if isinstance(error, MatrixError) else "error"
    state.ended[cell.id] = EarlyEnd(how, Status.NOT_RUN, f"after the error in {cell.id}")
    message = str(error)
    if not isinstance(error, GateError):
        message += ". Free some space, or choose another --store."
    log = context.launcher.log
    if log.is_file() and log.stat().st_size:
        message += f"\nThe libraries' output is in {context.run_config.shown(log)}"
    raise pytest.fail.Exception(message, pytrace=False) from None


def _skip(item: pytest.Item, status: Status, why: str) -> NoReturn:
    """Skip the check, and note its status. To pytest, a check that neither passed nor failed is skipped."""
    item.stash[CHECK].skipped_as = status
    raise pytest.skip.Exception(f"{_OPENINGS[status]}{why}", _use_item_location=True) from None


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """Run the check's planned requests and then the check, and turn what it raises into a failure or a skip."""
    item, cell = pyfuncitem, cell_of(pyfuncitem)
    if cell is None:
        return (yield)
    state = item.config.stash[STATE]
    open_cell = state.open(cell)
    suite = suite_of(item)
    try:
        if suite is None:
            return (yield)
        with _planned_round(open_cell, name_of(item)):
            result = yield
        item.stash[CHECK].evidence.require_proof()
        return result
    except (NotApplicable, NotChecked, Inconclusive, OnlyMeasured) as reason:
        _end_undecided(item, cell, reason)
    except (WorkerLost, CannotLoad, OSError) as error:
        if isinstance(error, OSError) and suite is None:
            raise
        _end_cell(state, open_cell.context, error)
    except GateError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    except (AssertionError, Refused) as error:
        if suite is None:
            raise
        if item.stash[CHECK].evidence.ends_the_cell and not item.get_closest_marker("xfail"):
            state.ended[cell.id] = EarlyEnd("failed", Status.NOT_RUN, f"after the failure of {name_of(item)}")
        raise Fault(_explain(item, suite, open_cell, error), pytrace=False) from None
    finally:
        open_cell.end_check()


@contextmanager
def _planned_round(open_cell: OpenCell, check: str) -> Iterator[None]:
    """Run the requests that the plan has for a check, which is then judged inside the block."""
    ready = open_cell.ready
    # A check that takes no artifact does not start its cell.
    if ready is None or check not in ready.plan.by_check:
        yield
        return
    ready.executor.run(ready.plan.by_check[check])
    with ready.executor.interleaving() if all_checks()[check].interleaves_sides else nullcontext():
        yield


def _end_undecided(item: pytest.Item, cell: Cell, reason: Exception) -> NoReturn:
    """Skip a check that neither passed nor failed, with the status that says why."""
    check = item.stash[CHECK]
    # A doubt from an earlier step of the check stands, even if a later step does not apply.
    doubts = [str(reason)] if isinstance(reason, Inconclusive) else check.evidence.doubts
    if doubts:
        for waiver in cell.model.accepted:
            if (waiver.target, waiver.check) == (cell.target.name, name_of(item)):
                check.reason = waiver.reason
                _skip(item, Status.ACCEPTED, doubts[0])
        _skip(item, Status.INCONCLUSIVE, doubts[0])
    if isinstance(reason, NotChecked):
        if not check.evidence.not_checked:
            check.evidence.not_checked.append(str(reason))
        _skip(item, Status.NOT_CHECKED, str(reason))
    if isinstance(reason, OnlyMeasured):
        _skip(item, Status.MEASURED, str(reason))
    _skip(item, Status.NOT_APPLICABLE, str(reason))


def _explain(item: pytest.Item, suite: str, open_cell: OpenCell, error: Exception) -> str:
    """Return a failure's message, with its diagnosis and the command that replays it."""
    check = item.stash[CHECK]
    check.repeats = follows_from(suite, name_of(item), open_cell.built_in_outcomes)
    # A known failure has been understood already.
    wants_diagnosis = not item.get_closest_marker("xfail") and not option(item.config, "no-diagnosis")
    ready, mismatch = open_cell.ready, check.evidence.mismatch
    lines = []
    if check.repeats:
        lines = [("cause", f"most likely that of {check.repeats}, which has the diagnosis")]
    elif ready and isinstance(ready.setup, ArtifactSetup) and mismatch and wants_diagnosis:
        open_cell.context.launcher.tell(f"diagnosing {name_of(item)}")
        lines = diagnose(ready.setup, ready.executor, mismatch, check.evidence)
        check.repeats = with_same_cause(dict(lines).get("cause"), open_cell.built_in_outcomes)
    lines.append(("replay", replay_command(item.config, item.name, open_cell.context.cell.target.name)))
    return "\n".join([str(error), *(f"  {label + ':':<10} {line}" for label, line in lines)])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, object, object]:
    """Finish with a check that has a cell, even if the teardown of its fixtures fails."""
    try:
        return (yield)
    finally:
        if cell := cell_of(item):
            _after_check(item, cell, nextitem)


def _after_check(item: pytest.Item, cell: Cell, nextitem: pytest.Item | None) -> None:
    """Close the cell after its last check, time a model's artifacts after its last cell, and release the lock."""
    state = item.config.stash[STATE]
    next_cell = cell_of(nextitem)
    check = item.stash.setdefault(CHECK, CheckState())
    check.open_cell = state.open(cell)
    try:
        if next_cell is not cell:
            _finish(state, check.open_cell, check)
        if state.timed and (next_cell is None or next_cell.model is not cell.model):
            timed, state.timed = state.timed, []
            state.progress.doing(f"{cell.model.name}: timing its artifacts against each other")
            check.in_turns = race_cells(timed)
    finally:
        # A cell keeps the machine to itself from its first timing to its last.
        still_timing = next_cell is cell and nextitem and suite_of(nextitem) == suite_of(item) == "latency"
        if not still_timing:
            state.run_config.timing_lock.release()


def _finish(state: State, open_cell: OpenCell, last_check: CheckState) -> None:
    """Close a cell after its last check. One that has passed goes into the baseline, and into its model's race."""
    cell = open_cell.context.cell
    has_passed = not open_cell.verdict.blocks
    try:
        try:
            if (
                state.run_config.saves_baseline
                and has_passed
                and (open_cell.export or open_cell.connection or open_cell.reused)
            ):
                last_check.snapshot = _snapshot(open_cell)
        finally:
            state.close(finished=True)
    except (GateError, Inconclusive, NotChecked, Refused, OSError) as error:
        raise pytest.fail.Exception(f"Cannot record {cell.id}: {error}", pytrace=False) from None
    latency = open_cell.built_in_outcomes.get(Role.LATENCY)
    was_timed = latency is not None and "workload" in latency.details
    # A miniature is not for shipping, so it is not raced.
    if (
        isinstance(open_cell.executor, ArtifactExecutor)
        and was_timed
        and has_passed
        and not cell.model.source.miniature
    ):
        state.timed.append(open_cell.executor.timings)


def _snapshot(open_cell: OpenCell) -> dict[str, Any]:
    """Return the cell's entry for a baseline. A cell whose verdict was reused is started for it."""
    ready = open_cell.start()
    setup = ready.setup
    if isinstance(setup, EndpointSetup):
        return ready.executor.settle(partial(endpoint_snapshot, setup))
    key = open_cell.stored.key if open_cell.stored else None
    return ready.executor.settle(lambda answers: snapshot(setup, answers, key, open_cell.context.run_config.home))
