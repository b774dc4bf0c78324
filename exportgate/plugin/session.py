"""The start and end of a session: the matrix, the summary, report.json and the exit code."""

import shutil
from typing import Any

import pytest

from exportgate.checks import SUITES
from exportgate.gate.run import shown
from exportgate.matrix.selection import NOT_FOR_TASK
from exportgate.plugin.devices import NO_GPU_TARGET, require_gpu
from exportgate.plugin.options import option
from exportgate.plugin.state import STATE, State, make_state
from exportgate.reports.grid import grid, left_out_lines
from exportgate.reports.listing import listing
from exportgate.reports.results import Results, write_report

_COLOURS = {"passed": "green", "failed": "red", "error": "red", "built": "yellow", "skipped": "yellow"}


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if option(config, "command") != "list" or config.getoption("help"):
        return None
    print("\n".join(listing(make_state(config).cells)))
    return 0


def pytest_configure(config: pytest.Config) -> None:
    for suite, claim in SUITES.items():
        config.addinivalue_line("markers", f"{suite}: exportgate checks that {claim}")
    if config.getoption("help") or config.getoption("markers"):
        return
    config.stash[STATE] = state = make_state(config)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(state))
        # Under xdist this process collects nothing, and so cannot wait for the selection.
        if option(config, "gpu") and config.getoption("dist", "no") != "no":
            require_gpu(state.cells, state.setting)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    state = session.config.stash[STATE]
    state.close()
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["exportgate"] = {"left_out": state.left_out, "collecting": state.collecting}


def pytest_collection_finish(session: pytest.Session) -> None:
    state = session.config.stash[STATE]
    for cell in state.suites if not session.config.getoption("collectonly") else ():
        (state.setting.logs / f"{cell}.log").unlink(missing_ok=True)


class Summary:
    """Runs in the process that the user started, and knows only what test reports carry."""

    def __init__(self, state: State) -> None:
        self._state, self._results = state, Results()
        self._written = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if carried := getattr(report, "exportgate", None):
            self._results.add(carried)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if output := getattr(node, "workeroutput", {}).get("exportgate"):
            self._state.left_out, self._state.collecting = output["left_out"], output["collecting"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        cells = self._results.cells()
        self._state.left_out |= dict.fromkeys(self._results.ended("left out"), NOT_FOR_TASK)
        planning = any(
            session.config.getoption(name, False) for name in ("collectonly", "setupplan", "show_fixtures_per_test")
        )
        if planning or not (cells or self._state.collecting) or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        try:
            write_report(self._state.report_folder / "report.json", cells, self._state.left_out)
        except OSError as error:
            pytest.exit(f"Cannot write the report: {error}. Choose another --report.", pytest.ExitCode.TESTS_FAILED)
        self._written = True
        ran = {f"{cell['model']}/{cell['target']}" for cell in cells}
        if (
            option(session.config, "gpu")
            and session.exitstatus == pytest.ExitCode.OK
            and not any(cell.gpu and cell.id in ran for cell in self._state.cells)
        ):
            # Only under xdist, where the selection is not known at the start.
            pytest.exit(NO_GPU_TARGET, pytest.ExitCode.USAGE_ERROR)
        if self._results.ended("wrong matrix"):
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        checked = any(check["status"] == "passed" or "known_failure" in check for c in cells for check in c["checks"])
        unproven = any(cell["status"] == "built" for cell in cells) or ((cells or self._state.left_out) and not checked)
        if unproven and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        cells, left_out = self._results.cells(), self._state.left_out
        if not cells and not left_out:
            return
        terminalreporter.section("exportgate")
        for line, status in grid(cells):
            terminalreporter.line(line, **({_COLOURS[status]: True} if status else {}))
        for line in left_out_lines(left_out, shutil.get_terminal_size((120, 0)).columns):
            terminalreporter.line(line)
        if self._written:
            terminalreporter.line(f"Report: {shown(self._state.report_folder / 'report.json')}")
