"""Makes an `Outcome` of each check, and puts it on pytest's test report, which is all that xdist passes on."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from exportgate.core.escaping import map_texts
from exportgate.core.private import in_full, in_public, public_path
from exportgate.judge.evidence import Evidence
from exportgate.matrix.schema import Cell
from exportgate.plugin.description import describe
from exportgate.plugin.open_cell import OpenCell
from exportgate.plugin.recording import add_outcome
from exportgate.plugin.repeats import said_before
from exportgate.plugin.running import CHECK, CheckState, Fault
from exportgate.plugin.state import STATE, State, cell_of, name_of, suite_of
from exportgate.plugin.suites import checks_of
from exportgate.reports.outcome_json import outcome_to_json
from exportgate.verdict.outcome import USER_SUITE, Outcome, Status


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Put what a check has found on its test report, as plain values. `summary.py` takes them off again."""
    report = yield
    cell = cell_of(item)
    if cell is None:
        return report
    state = item.config.stash[STATE]
    check = item.stash.setdefault(CHECK, CheckState())

    carried: dict[str, Any] = {"model": cell.model.name, "target": cell.target.name}
    if call.when == "teardown":
        carried["cell"] = _cell_state(state, cell, check)
        carried["in_turns"] = check.in_turns
        if report.failed:
            carried["outcome"] = outcome_to_json(_outcome(item, call, report))
    elif call.when == "call" or not report.passed:
        # The check has ended: in its call, or in a setup that failed or skipped it.
        outcome = _conclude(item, call, report, state.open(cell))
        carried["outcome"] = outcome_to_json(outcome)
        carried["samples"] = check.evidence.samples
    if "outcome" in carried:
        carried["for_the_terminal"] = _make_public(report, item, call, state)
        carried["is_explained"] = suite_of(item) is not None and not _has_traceback(call)
    vars(report)["exportgate"] = carried
    return report


def carried_by(report: pytest.TestReport) -> dict[str, Any]:
    """Return what has been put on a test report. It is empty for a test that has no cell."""
    return getattr(report, "exportgate", {})


def _has_traceback(call: pytest.CallInfo[None]) -> bool:
    """Return whether a call has ended in an error that nobody foresaw, and that so has no message of ours."""
    if call.excinfo is None:
        return False
    error = call.excinfo.value
    return not isinstance(error, pytest.fail.Exception) or error.pytrace


def _conclude(
    item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport, open_cell: OpenCell
) -> Outcome:
    """Return the outcome of a check that has ended, having added it to its cell and its metrics to the JUnit file."""
    check = item.stash[CHECK]
    outcome = replace(check.reused, reused=True) if check.reused else _outcome(item, call, report)
    if report.failed and suite_of(item):
        repeats = check.repeats or said_before(outcome, open_cell.built_in_outcomes)
        outcome = replace(outcome, repeats=repeats)
    add_outcome(open_cell, outcome)
    item.user_properties.extend(outcome.metrics.items())
    return outcome


def _cell_state(state: State, cell: Cell, check: CheckState) -> dict[str, Any]:
    """Return what is known of a cell after one of its checks. `reports/results.py` takes it in."""
    assert check.open_cell
    return {
        "order": state.order[cell.id],
        "expected": checks_of(cell),
        "selected": state.selected.get(cell.id, []),
        "ended": state.ended[cell.id].how if cell.id in state.ended else "",
        "unlinked": check.open_cell.unlinked,
        "snapshot": check.snapshot,
        "about": describe(check.open_cell),
    }


def _outcome(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> Outcome:
    """Return the outcome that a test report and the check's evidence amount to."""
    check = item.stash[CHECK]
    evidence = check.evidence
    status = _status(item, call, report)
    error = call.excinfo.value if call.excinfo else None

    message = "" if error is None else str(error)
    if status is Status.FAILED and error is None and suite_of(item):
        message = f"This known failure is gone. Remove its entry from models.toml. {report.longrepr}"
        report.longrepr = message

    home = item.config.stash[STATE].run_config.home
    public_message = in_public(message, home)
    if status is Status.ERROR and error is not None and not isinstance(error, pytest.fail.Exception):
        public_message = _unforeseen(error)

    return Outcome(
        check=name_of(item),
        suite=suite_of(item) or USER_SUITE,
        status=status,
        test_id=item.nodeid,
        message=in_full(message),
        public_message=public_message,
        reason=report.wasxfail if status is Status.KNOWN_FAILURE else check.reason,
        not_checked=tuple(dict.fromkeys(in_public(part, home) for part in evidence.not_checked)),
        compared=evidence.compared,
        metrics={**evidence.metrics, "compared": evidence.compared},
        details=_details(evidence),
    )


def _details(evidence: Evidence) -> dict[str, Any]:
    """Return what the report keeps of a check's evidence, with the measure that came nearest to its limit."""
    details: dict[str, Any] = map_texts(evidence.details, in_full)
    if worst := evidence.worst:
        details["worst"] = {
            "name": worst.metric.name,
            "value": worst.value,
            "limit": worst.limit,
            "basis": in_full(worst.basis),
            "load": worst.fraction_used,
        }
    return details


def _status(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> Status:
    is_ours = suite_of(item) is not None
    if report.passed:
        return Status.PASSED
    if report.failed:
        if call.when != "call":
            return Status.ERROR
        # With no exception, it is a known failure that has passed.
        is_fault = not is_ours or call.excinfo is None or isinstance(call.excinfo.value, Fault)
        return Status.FAILED if is_fault else Status.ERROR
    if hasattr(report, "wasxfail"):
        return Status.KNOWN_FAILURE
    if status := item.stash[CHECK].skipped_as:
        return status
    # Somebody else has skipped it. That is up to a test of the user's own, but one of ours has then proven nothing.
    return Status.NOT_RUN if is_ours else Status.NOT_APPLICABLE


def _make_public(report: pytest.TestReport, item: pytest.Item, call: pytest.CallInfo[None], state: State) -> str | None:
    """Take inputs and absolute paths out of what the JUnit file gets. Return a failure's whole text, if it is cut."""
    home = state.run_config.home
    if isinstance(report.longrepr, tuple):
        file, line, message = report.longrepr
        reused = item.stash[CHECK].reused
        message = f"Skipped: {reused.public_message}" if reused else in_public(message, home)
        report.longrepr = public_path(file, home), line, message
        return None
    if not report.failed or call.excinfo is None:
        return None
    error = call.excinfo.value
    if not _has_traceback(call):
        report.longrepr = in_public(str(error), home)
        return in_full(str(error))
    if suite_of(item):
        # Nobody foresaw this error, so its traceback may show any path and any value.
        traceback = str(report.longrepr)
        report.longrepr = _unforeseen(error)
        return in_full(traceback)
    # What a test of the user's own says is up to them.
    return None


def _unforeseen(error: BaseException) -> str:
    return f"An unexpected {type(error).__name__}. The terminal has its traceback."
