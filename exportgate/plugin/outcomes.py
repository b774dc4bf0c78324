"""Turns what a check raises into pytest's outcomes, and puts what it measured on its test report."""

import sqlite3
from collections.abc import Generator, Mapping
from typing import Any, NoReturn

import pytest

from exportgate.assertions.diagnosis import Mismatch, diagnose
from exportgate.assertions.signature import AnotherModel
from exportgate.cells.racing import Runners
from exportgate.cells.run import CellRun
from exportgate.cells.runner import CannotLoad
from exportgate.core.errors import (
    GateError,
    Inconclusive,
    LeftOut,
    MatrixError,
    NotApplicable,
    NotChecked,
    OnlyBuilt,
    OnlyMeasured,
    Refused,
    Undecided,
    WorkerLost,
)
from exportgate.matrix.schema import Cell
from exportgate.parity.evidence import Evidence
from exportgate.plugin.options import option, replay_command
from exportgate.plugin.repeats import follows_from, said_before
from exportgate.plugin.reuse import replay
from exportgate.plugin.state import STATE, State, cell_of, suite_of
from exportgate.plugin.suites import checks_of
from exportgate.plugin.verdicts import Verdicts
from exportgate.reports.results import INCONCLUSIVE, MEASURED, NOT_APPLICABLE
from exportgate.reports.snapshot import snapshot
from exportgate.store.ledger import is_sound

EVIDENCE = pytest.StashKey[Evidence]()
_FINISHED = pytest.StashKey[Verdicts]()
_REUSED = pytest.StashKey[Mapping[str, Any]]()
_IN_TURNS = pytest.StashKey[dict[str, dict[str, object]]]()
_SNAPSHOT = pytest.StashKey[dict[str, Any]]()
# A pass with one seed must not erase a failure with another.
_SEEDED = "test_drawn_shapes"
# How the message of each kind of skipped check begins, and the keys that are true in its report.
_SKIPS: dict[type[Exception], tuple[str, list[str]]] = {
    NotApplicable: (NOT_APPLICABLE, []),
    NotChecked: ("not checked: ", []),
    Inconclusive: (INCONCLUSIVE, ["inconclusive"]),
    Undecided: (INCONCLUSIVE, ["inconclusive", "required"]),
    OnlyMeasured: (MEASURED, ["measured"]),
}


class Fault(pytest.fail.Exception):  # type: ignore[name-defined,misc]
    """The artifact is wrong. Any other failure means that the check could not run."""

    # As for pytest's own, so that summaries do not spell out the module.
    __module__ = "builtins"


def started_run(config: pytest.Config, cell: Cell) -> CellRun:
    """A cell that cannot be built fails its first check, and its other checks are not run."""
    state = config.stash[STATE]
    run = state.open(cell).run
    if cell.id not in state.ended:
        try:
            state.hold_store()
            run.start()
        except OnlyBuilt as reason:
            state.ended[cell.id] = "built", f"built, not run: {reason}"
        except LeftOut as reason:
            state.ended[cell.id] = "left out", f"{NOT_APPLICABLE}{reason}"
        except (GateError, OSError, sqlite3.Error) as error:
            _end_cell(config, run, error)
    if cell.id in state.ended:
        pytest.skip(state.ended[cell.id][1])
    return run


def _end_cell(config: pytest.Config, run: CellRun, error: Exception) -> NoReturn:
    kind = "wrong matrix" if isinstance(error, MatrixError) else "error"
    config.stash[STATE].ended[run.cell.id] = kind, f"not run, after the error in {run.cell.id}"
    log = run.launcher.log
    hint = f"\nThe libraries' output is in {run.run_config.shown(log)}" if log.is_file() and log.stat().st_size else ""
    cure = ". Free some space, or choose another --store." if not isinstance(error, GateError) else ""
    raise pytest.fail.Exception(f"{error}{cure}{hint}", pytrace=False) from None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    state = item.config.stash[STATE]
    state.progress.doing(f"in {item.name}" if (cell := cell_of(item)) else "")
    if cell:
        item.stash[EVIDENCE] = Evidence()
        state.run_config.timing_lock.share()
        if suite_of(item) and (reused := state.open(cell).reused) and (check := reused.checks.get(_name(item))):
            item.stash[_REUSED] = check
            replay(item, check)


def _name(item: pytest.Item) -> str:
    return item.name.partition("[")[0]


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    item, cell = pyfuncitem, cell_of(pyfuncitem)
    if cell is None:
        return (yield)
    run = item.config.stash[STATE].open(cell).run
    try:
        result = yield
        if suite_of(item):
            _keep_known_failure(item)
            item.stash[EVIDENCE].require_proof()
        return result
    except (NotApplicable, NotChecked, Inconclusive, OnlyMeasured) as reason:
        _keep_known_failure(item)
        start, keys = _SKIPS[type(reason)]
        item.stash[EVIDENCE].details |= dict.fromkeys(keys, True)
        raise pytest.skip.Exception(f"{start}{reason}", _use_item_location=True) from None
    except (WorkerLost, CannotLoad, OSError) as error:
        if isinstance(error, OSError) and not suite_of(item):
            raise
        _end_cell(item.config, run, error)
    except GateError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    except (AssertionError, Refused) as error:
        if not suite_of(item):
            raise
        if isinstance(error, AnotherModel) and not item.get_closest_marker("xfail"):
            item.config.stash[STATE].ended[cell.id] = "failed", f"not run, after the failure of {_name(item)}"
        raise Fault(_explain(item, run, error), pytrace=False) from None


def _keep_known_failure(item: pytest.Item) -> None:
    if item.get_closest_marker("xfail") and (fault := item.stash[EVIDENCE].known_fault):
        raise Fault(f"On the short sample, {fault}.", pytrace=False) from None


def _explain(item: pytest.Item, run: CellRun, error: Exception) -> str:
    lines = []
    if cause := follows_from(suite_of(item), _name(item), item.config.stash[STATE].open(run.cell).checks):
        item.stash[EVIDENCE].details["repeats"] = cause
        lines = [("cause", f"most likely that of {cause}, which has the diagnosis")]
    # A known failure has been understood already.
    elif (
        isinstance(error, Mismatch) and not item.get_closest_marker("xfail") and not option(item.config, "no-diagnosis")
    ):
        run.launcher.tell(f"diagnosing {_name(item)}")
        lines = diagnose(error, item.stash[EVIDENCE], run.weights)
    lines.append(("replay", replay_command(item.config, item.name, run.cell.target.name)))
    return "\n".join([str(error), *(f"  {label + ':':<10} {line}" for label, line in lines)])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, object, object]:
    try:
        return (yield)
    finally:
        if cell := cell_of(item):
            state, last = item.config.stash[STATE], cell_of(nextitem) is not cell
            item.stash[_FINISHED] = verdicts = state.open(cell)
            try:
                if last:
                    _finish(item, state, verdicts)
                following = cell_of(nextitem)
                if state.timed and (following is None or following.model is not cell.model):
                    timed, state.timed = state.timed, []
                    state.progress.doing(f"timing {cell.model.name}'s artifacts in turns")
                    item.stash[_IN_TURNS] = Runners(timed).race()
            finally:
                # A cell keeps the machine to itself from its first timing to its last.
                if last or nextitem is None or suite_of(nextitem) != "latency" or suite_of(item) != "latency":
                    state.run_config.timing_lock.release()


def _finish(item: pytest.Item, state: State, verdicts: Verdicts) -> None:
    run = verdicts.run
    try:
        try:
            if state.run_config.recording and (run.made("artifact") or verdicts.reused) and is_sound(verdicts.statuses):
                item.stash[_SNAPSHOT] = snapshot(run)
        finally:
            state.close(finished=True)
        # A miniature is not for shipping.
        timed = "workload" in verdicts.checks.get("test_latency", {}) and not run.cell.model.source.miniature
        state.timed += [run] * (timed and is_sound(verdicts.statuses))
    except (GateError, Refused, OSError) as error:
        raise pytest.fail.Exception(f"Cannot record {run.cell.id}: {error}", pytrace=False) from None


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (cell := cell_of(item)) is None:
        return report
    state = item.config.stash[STATE]
    carried: dict[str, Any] = {"model": cell.model.name, "target": cell.target.name}
    if call.when == "teardown":
        about = {
            "order": state.order[cell.id],
            "expected": checks_of(cell),
            "ended": state.ended.get(cell.id, ("",))[0],
        }
        about |= item.stash[_FINISHED].about
        carried["in_turns"] = item.stash.get(_IN_TURNS, {})
        carried["cell"] = {**about, "snapshot": item.stash.get(_SNAPSHOT, None)}
        if report.failed:
            carried["check"] = _check(item, call, report)
    elif call.when == "call" or not report.passed:
        check = {**item.stash[_REUSED], "reused": True} if _REUSED in item.stash else _check(item, call, report)
        carried["check"], earlier = check, state.open(cell).checks
        if report.failed and suite_of(item) and (cause := said_before(check, earlier)):
            check.setdefault("repeats", cause)
        carried["samples"] = item.stash.get(EVIDENCE, Evidence()).samples
        item.user_properties.extend(check["metrics"].items())
        status, name = _lasting_status(check), _name(item) if suite_of(item) else item.nodeid
        if suite_of(item):
            earlier[name] = check if status else {**check, "not_run": True}
        if status:
            state.open(cell).note(f"{name} with seed {state.run_config.seed}" if name == _SEEDED else name, status)
    vars(report)["exportgate"] = carried
    return report


def _lasting_status(check: Mapping[str, Any]) -> str | None:
    """What the ledger keeps. A check that was skipped after an error has not run."""
    if check["status"] != "skipped":
        return str(check["status"])
    kinds = (key.replace("_", " ") for key in ("known_failure", "inconclusive", "measured") if check.get(key))
    return next(kinds, "n/a" if check["message"].startswith(NOT_APPLICABLE) else None)


def _check(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> dict[str, Any]:
    evidence, error = item.stash.get(EVIDENCE, Evidence()), call.excinfo.value if call.excinfo else None
    check: dict[str, Any] = {"id": item.nodeid, "suite": suite_of(item) or "user", "status": report.outcome}
    check |= {"metrics": {**evidence.metrics, "compared": evidence.compared}, "message": str(error or "")}
    check |= {"compared": evidence.compared, "inconclusive": False, **evidence.details}
    if hasattr(report, "wasxfail") and report.skipped:
        check.pop("repeats", None)
        return check | {"known_failure": report.wasxfail}
    if report.failed and error is None and suite_of(item):
        check["message"] = f"This known failure is gone. Remove its entry from models.toml. {report.longrepr}"
        report.longrepr = check["message"]
    elif report.failed and (call.when != "call" or (suite_of(item) and not isinstance(error, Fault))):
        check["status"] = "error"
    if worst := evidence.worst:
        check["worst"] = {
            "name": worst.metric.name,
            **{k: getattr(worst, k) for k in ("value", "limit", "basis", "load")},
        }
    return check
