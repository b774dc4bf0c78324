"""Shows progress as one whole line for each suite of each cell, in place of pytest's row of dots.

A cell says what it is doing while its checks run, and that would cut a row of dots into pieces.
"""

from collections import defaultdict
from collections.abc import Generator, Mapping
from typing import Any

import pytest

from exportgate.plugin.outcomes import carried_by
from exportgate.plugin.state import State
from exportgate.reports.notes import statuses_in_words
from exportgate.reports.outcome_json import outcome_from_json
from exportgate.verdict.outcome import Status

_START_OF_IDS = "suites/test_"


class SuiteLines:
    """The plugin that writes those lines. With -v, pytest has a line for each check, and this does nothing."""

    def __init__(self, config: pytest.Config, state: State) -> None:
        self._config = config
        self._state = state
        self._is_active = False
        self._shows_paths = False
        self._session: pytest.Session | None = None
        self._finished = 0
        # The status of each check that has ended, by the cell's id and the check's name.
        self._statuses: dict[str, dict[str, Status]] = defaultdict(dict)

    @property
    def _terminal(self) -> pytest.TerminalReporter | None:
        return self._config.pluginmanager.get_plugin("terminalreporter")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Be active while the tests run, unless pytest has a line for each."""
        self._session = session
        if self._terminal and self._config.get_verbosity(pytest.Config.VERBOSITY_TEST_CASES) <= 0:
            self._is_active = True
            self._shows_paths = self._terminal.showfspath
        try:
            return (yield)
        finally:
            self._is_active = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        """Keep pytest from starting a row of dots with the name of a suite's file."""
        if self._is_active and self._terminal:
            self._terminal.showfspath = self._shows_paths and not self._is_ours(nodeid)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        """Give a built-in check no dot. It still counts as pytest would count it."""
        status = yield
        if self._is_active and self._is_ours(report.nodeid):
            category, _letter, word = status
            return category, "", word
        return status

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_logreport")
    def pytest_runtest_logreport_before_the_terminal(self) -> None:
        """Wipe any status from the terminal, where pytest is about to write."""
        self._state.progress.make_way()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Note how a check has ended, and write its suite's line if it was the last of that."""
        if report.when == "teardown":
            self._finished += 1
        carried = carried_by(report)
        if not self._is_active or not carried or not self._is_ours(report.nodeid):
            return
        cell_id = f"{carried['model']}/{carried['target']}"
        if "outcome" in carried:
            outcome = outcome_from_json(carried["outcome"])
            self._statuses[cell_id][outcome.check] = outcome.status
        if "cell" in carried:
            suite = report.nodeid.removeprefix(_START_OF_IDS).partition(".")[0]
            self._write_if_complete(cell_id, suite, carried["cell"])

    def _write_if_complete(self, cell_id: str, suite: str, cell_state: Mapping[str, Any]) -> None:
        selected = [check for check in cell_state["selected"] if cell_state["expected"].get(check) == suite]
        statuses = [self._statuses[cell_id][check] for check in selected if check in self._statuses[cell_id]]
        # After an error, the rest of a cell's suites have nothing to add.
        if len(statuses) < len(selected) or set(statuses) <= {Status.NOT_RUN}:
            return
        assert self._session
        percent = 100 * self._finished // self._session.testscollected
        self._state.progress.tell(f"{cell_id}: {suite} checks: {statuses_in_words(statuses)} [{percent}%]")

    def _is_ours(self, test_id: str) -> bool:
        cell_id = test_id.partition("[")[2].removesuffix("]")
        return test_id.startswith(_START_OF_IDS) and cell_id in self._state.order
