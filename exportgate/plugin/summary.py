"""The end of a run, in the process that the user started: the reports, the baseline, the exit code and the grid."""

import shutil
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from exportgate.core.errors import GateError, disk_cure
from exportgate.core.escaping import escaped, one_line
from exportgate.core.private import in_full, in_public
from exportgate.matrix.selection import NOT_FOR_TASK, unused_settings
from exportgate.plugin.benchmarking import comparison_fails, hand_over
from exportgate.plugin.command_line import output_path, shard_identity
from exportgate.plugin.devices import NO_GPU_TARGET
from exportgate.plugin.distributed import LOST
from exportgate.plugin.options import option, shard
from exportgate.plugin.state import State
from exportgate.reports.baseline import pin, save_baseline
from exportgate.reports.cell import CellReport, Shard
from exportgate.reports.grid import grid, left_out_lines, recommendations, upgrade_lines
from exportgate.reports.outcome_json import outcome_to_json
from exportgate.reports.results import Results, make_report
from exportgate.reports.writing import remove_reports, write_reports
from exportgate.verdict.decision import exit_code
from exportgate.verdict.outcome import Outcome, Status

_COLOURS = {"passed": "green", "failed": "red", "error": "red", "built": "yellow", "skipped": "yellow"}
_PLANNING = ("collectonly", "setupplan", "show_fixtures_per_test")


def _planning(config: pytest.Config) -> bool:
    return any(config.getoption(name, False) for name in _PLANNING)


def _carried_outcome(report: pytest.TestReport) -> dict[str, Any]:
    outcome: dict[str, Any] = getattr(report, "exportgate", {}).get("outcome", {})
    return outcome


def _quote_in_full(report: pytest.TestReport) -> None:
    """Give a failure its whole message, for the terminal. The JUnit file has taken the public one by now."""
    if whole := getattr(report, "exportgate", {}).get("for_the_terminal"):
        report.longrepr = escaped(whole)


def _escape(report: pytest.TestReport) -> None:
    """Spell out the control codes in a report. In the terminal, they could not be told from pytest's own colours."""
    if hasattr(report, "wasxfail"):
        report.wasxfail = one_line(report.wasxfail)
    if isinstance(report.longrepr, str | tuple):
        report.longrepr = escaped(report.longrepr)
    elif (crash := getattr(report.longrepr, "reprcrash", None)) and escaped(crash.message) != crash.message:
        report.longrepr = escaped(crash.message)


class Summary:
    """The plugin that ends a run. It knows only what test reports carry, so xdist gives the same result."""

    def __init__(self, state: State) -> None:
        self._state, self._results = state, Results()
        self._last_words: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if carried := getattr(report, "exportgate", None):
            self._results.add(carried)
            _escape(report)
        elif report.failed and (id := report.nodeid.partition("[")[2].removesuffix("]")) in self._state.order:
            # xdist makes this report itself, for a worker that has gone.
            check, message = report.nodeid.partition("[")[0].rpartition("::")[2], str(report.longrepr)
            outcome = Outcome(check, "worker", Status.ERROR, report.nodeid, message, in_public(message))
            model, target = id.split("/")
            self._results.add({"model": model, "target": target, "outcome": outcome_to_json(outcome)})

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        vars(self._state).update(getattr(node, "workeroutput", {}).get("exportgate", {}))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """If this run is killed, an earlier one's report must not pass for its own."""
        if self._state.collecting and not _planning(session.config):
            remove_reports(self._state.report_folder)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_before_benchmarks(self, session: pytest.Session) -> Generator[None, object, object]:
        hand_over(session.config, self._results.timed())
        return (yield)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config, state, cells = session.config, self._state, self._results.cells()
        state.left_out |= dict.fromkeys(self._results.ended("left out"), NOT_FOR_TASK)
        if not _planning(config) and (cells or state.collecting) and session.exitstatus != pytest.ExitCode.USAGE_ERROR:
            session.exitstatus = self._exit_code(session, cells)
            try:
                self._write(session, cells)
            except (OSError, GateError) as error:
                unexplained = f"Cannot write: {error}. {disk_cure(error, 'place')}"
                self._last_words.append(str(error) if isinstance(error, GateError) else unexplained)
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def _exit_code(self, session: pytest.Session, cells: list[CellReport]) -> int:
        if self._results.ended("wrong matrix"):
            return pytest.ExitCode.USAGE_ERROR
        if session.exitstatus != pytest.ExitCode.OK:
            return session.exitstatus
        if comparison_fails(session.config):
            return pytest.ExitCode.TESTS_FAILED
        selected = {*(cell.id for cell in cells), *self._state.sharded}
        if option(session.config, "gpu") and not any(cell.gpu and cell.id in selected for cell in self._state.cells):
            # Only under xdist, where the selection is not known at the start.
            self._last_words.append(NO_GPU_TARGET)
            return pytest.ExitCode.USAGE_ERROR
        if not cells and not self._state.left_out:
            # Only tests of the project's own were selected, and they have passed.
            return pytest.ExitCode.OK
        return exit_code([cell.verdict for cell in cells])

    def _write(self, session: pytest.Session, cells: list[CellReport]) -> None:
        config, state, shown = session.config, self._state, self._state.run_config.shown
        problems = list(self._remarks(config, cells))
        self._last_words += problems
        share = shard(config)
        this_shard = Shard(*share, state.sharded, **shard_identity(config, state)) if share else None
        report = make_report(cells, int(session.exitstatus), state.left_out, problems, this_shard)
        write_reports(state.report_folder, report)
        self._last_words.append(f"Reports: {shown(state.report_folder / 'index.html')} and report.json")
        if option(config, "baseline"):
            pin(output_path(config, "baseline"), state.briefing["baseline"], state.run_config.store)
        if option(config, "save-baseline"):
            self._save_baseline(session, cells)

    def _remarks(self, config: pytest.Config, cells: list[CellReport]) -> Iterator[str]:
        """What was asked for and not done. None of it decides the exit code."""
        state = self._state
        recorded = {cell.id for cell in state.cells if cell.recorded}
        if option(config, "baseline") and (new := [cell.id for cell in cells if cell.id not in recorded]):
            yield f"Not in the baseline, so not compared with it: {', '.join(new)}"
        yield from config.stash.get(LOST, ())
        yield from unused_settings(state.matrix, state.cells, {cell.model for cell in cells})

    def _save_baseline(self, session: pytest.Session, cells: list[CellReport]) -> None:
        state, file = self._state, output_path(session.config, "save-baseline")
        if session.exitstatus != pytest.ExitCode.OK:
            self._last_words.append(f"The run did not pass, so {state.run_config.shown(file)} was not written.")
            return
        wanted = {cell.id for cell in state.cells if not cell.left_out and cell.id not in state.left_out}
        whole = state.matrix_file and not option(session.config, "target") and wanted <= {cell.id for cell in cells}
        gone = save_baseline(file, self._results.snapshots(), state.run_config.store, state.matrix if whole else None)
        without = f", now without {', '.join(gone)}" if gone else ""
        self._last_words.append(f"Baseline: {state.run_config.shown(file)}{without}")

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_without_repeats(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, object, object]:
        """pytest lists failures around this hook, and counts them afterwards."""
        stats = terminalreporter.stats
        whole = {kind: reports for kind, reports in stats.items() if kind in ("failed", "error")}
        for kind, reports in whole.items():
            stats[kind] = [report for report in reports if "repeats" not in _carried_outcome(report)]
            for report in stats[kind]:
                _quote_in_full(report)
        try:
            return (yield)
        finally:
            stats |= whole

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        cells, left_out = escaped(self._results.cells()), self._state.left_out
        if not cells and not left_out:
            return
        terminalreporter.section("exportgate")
        for line, status in grid(cells):
            terminalreporter.line(one_line(line), **({_COLOURS[status]: True} if status else {}))
        width = shutil.get_terminal_size((120, 0)).columns
        for line in (*upgrade_lines(cells), *left_out_lines(left_out, width), *self._last_words):
            terminalreporter.line(one_line(in_full(line)))
        for line in recommendations(cells):
            terminalreporter.line(one_line(line), bold=not line.startswith(" "))
