"""The end of a run, in the process that the user started: the reports, the baseline, the exit code, the last screen."""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pytest

from exportgate.core.errors import GateError, disk_cure
from exportgate.core.escaping import escaped, one_line
from exportgate.core.private import in_public
from exportgate.matrix.selection import NOT_FOR_TASK, unused_settings
from exportgate.plugin.benchmarking import comparison_fails, hand_over
from exportgate.plugin.devices import NO_GPU_TARGET, wants_gpu_for_reference
from exportgate.plugin.distributed import LOST_WORKERS
from exportgate.plugin.options import names_one_model, option, path_option
from exportgate.plugin.outcomes import carried_by
from exportgate.plugin.sharding import describe_shard
from exportgate.plugin.state import State
from exportgate.reports.baseline import pin, save_baseline
from exportgate.reports.cell import CellReport, Report
from exportgate.reports.notes import left_out_lines
from exportgate.reports.outcome_json import outcome_to_json
from exportgate.reports.recommendation import ranked
from exportgate.reports.results import CellCollector, make_report
from exportgate.reports.screen import Screen
from exportgate.reports.terminal import show_run
from exportgate.reports.writing import remove_reports, write_reports
from exportgate.verdict.decision import exit_code
from exportgate.verdict.outcome import Outcome, Status

# pytest's options under which it only shows what it would run.
_DRY_RUN_OPTIONS = ("collectonly", "setupplan", "show_fixtures_per_test")
_HOW_TO_COMPARE = "Only one target was checked. To compare several, repeat the option: --target=onnx --target=onnx-int8"
_HOW_TO_COMPARE_FILES = "Only one export was checked. To compare several, give --artifact a pattern with * in it."


class Summary:
    """The plugin that ends a run. It knows only what test reports carry, so xdist gives the same result."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._results = CellCollector()
        # It is made when the session ends, unless that ran nothing of ours.
        self._report: Report | None = None
        # Why the run has failed, where no cell shows that.
        self._problems: list[str] = []
        # Where the report and the baseline are.
        self._file_lines: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """Remove an earlier run's reports, which would pass for this one's if it were killed."""
        if self._state.collecting and not _is_dry_run(session.config):
            remove_reports(self._state.report_folder)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Take in what a test report says of its check and its cell."""
        if carried := carried_by(report):
            self._results.add(carried)
            _escape_control_codes(report)
        elif report.failed:
            self._add_lost_check(report)

    def _add_lost_check(self, report: pytest.TestReport) -> None:
        """Count it as an error in a cell if xdist has made the report itself, for a worker that has gone."""
        function_id, _, parameters = report.nodeid.partition("[")
        cell_id = parameters.removesuffix("]")
        if cell_id not in self._state.order:
            return
        check = function_id.rpartition("::")[2]
        message = str(report.longrepr)
        outcome = Outcome(check, "worker", Status.ERROR, report.nodeid, message, in_public(message))
        model, target = cell_id.split("/")
        self._results.add({"model": model, "target": target, "outcome": outcome_to_json(outcome)})

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Take the selection from an xdist worker that has ended, since the controller collects nothing."""
        selection = getattr(node, "workeroutput", {}).get("exportgate")
        if selection:
            self._state.left_out = selection["left_out"]
            self._state.collecting = selection["collecting"]
            self._state.sharded = selection["sharded"]

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_before_benchmarks(self, session: pytest.Session) -> Generator[None, object, object]:
        """Give pytest-benchmark the times before it saves and compares them."""
        hand_over(session.config, self._results.timed())
        return (yield)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Set the exit code, and write the reports and the baseline."""
        cells = self._results.cells()
        for cell_id in self._results.ended("left out"):
            self._state.left_out[cell_id] = NOT_FOR_TASK
        if _is_dry_run(session.config) or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        if not cells and not self._state.collecting:
            return

        config, state = session.config, self._state
        session.exitstatus = self._exit_code(session, cells)
        problems = [*self._problems, *self._remarks(config, cells)]
        self._report = make_report(
            cells, int(session.exitstatus), state.left_out, problems, describe_shard(config, state)
        )
        try:
            self._write_files(session, self._report)
        except GateError as error:
            self._fail(session, self._report, str(error))
        except OSError as error:
            self._fail(session, self._report, f"Cannot write: {error}. {disk_cure(error, 'place')}")

    def _fail(self, session: pytest.Session, report: Report, message: str) -> None:
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        self._report = replace(report, exit_code=int(session.exitstatus), problems=[message, *report.problems])
        # If it is the baseline that could not be written, the reports have been, and say that the run passed.
        if self._file_lines:
            with suppress(GateError, OSError):
                write_reports(self._state.report_folder, self._report)

    def _exit_code(self, session: pytest.Session, cells: Sequence[CellReport]) -> int:
        if self._results.ended("wrong matrix"):
            return pytest.ExitCode.USAGE_ERROR
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED and not any(cell.verdict.failed for cell in cells):
            self._problems.append("Another test of this project has failed. pytest's own output shows it.")
        if session.exitstatus != pytest.ExitCode.OK:
            return session.exitstatus
        if comparison_fails(session.config):
            self._problems.append("--benchmark-compare-fail has failed the run. pytest-benchmark's output says why.")
            return pytest.ExitCode.TESTS_FAILED
        if option(session.config, "gpu") and not self._has_a_use_for_a_gpu(session.config, cells):
            # This happens only under xdist, where the selection is not known at the start.
            self._problems.append(NO_GPU_TARGET)
            return pytest.ExitCode.USAGE_ERROR
        if not cells and not self._state.left_out:
            # Only tests of the project's own were selected, and they have passed.
            return pytest.ExitCode.OK
        return exit_code([cell.verdict for cell in cells])

    def _has_a_use_for_a_gpu(self, config: pytest.Config, cells: Sequence[CellReport]) -> bool:
        if wants_gpu_for_reference(config, self._state.cells):
            return True
        selected = {cell.id for cell in cells} | set(self._state.sharded)
        return any(cell.gpu and cell.id in selected for cell in self._state.cells)

    def _write_files(self, session: pytest.Session, report: Report) -> None:
        config = session.config
        state = self._state
        write_reports(state.report_folder, report)
        self._file_lines.append(f"Report: {state.run_config.shown(state.report_folder / 'index.html')}")

        if state.briefing.baseline is not None:
            pin(path_option(config, "baseline"), state.briefing.baseline, state.run_config.store)
        if option(config, "save-baseline"):
            self._save_baseline(session, report.cells)

    def _remarks(self, config: pytest.Config, cells: Sequence[CellReport]) -> list[str]:
        """Return a line for each thing that was asked for and not done. None of them decides the exit code."""
        state = self._state
        remarks = []
        if option(config, "baseline"):
            in_baseline = {cell.id for cell in state.cells if cell.recorded}
            new = [cell.id for cell in cells if cell.id not in in_baseline]
            if new:
                remarks.append(f"Not in the baseline, so not compared with it: {', '.join(new)}")
        remarks.extend(config.stash.get(LOST_WORKERS, ()))
        remarks.extend(unused_settings(state.matrix, state.cells, {cell.model for cell in cells}))
        return remarks

    def _save_baseline(self, session: pytest.Session, cells: Sequence[CellReport]) -> None:
        state = self._state
        file = path_option(session.config, "save-baseline")
        shown = state.run_config.shown(file)
        if session.exitstatus != pytest.ExitCode.OK:
            self._file_lines.append(f"The run did not pass, so {shown} was not written.")
            return
        # Given the matrix, the baseline drops the cells that are not in it.
        matrix = state.matrix if self._has_run_whole_matrix(session.config, cells) else None
        dropped = save_baseline(file, self._results.snapshots(), state.run_config.store, matrix)
        line = f"Baseline: {shown}"
        if dropped:
            line += f", now without {', '.join(dropped)}"
        self._file_lines.append(line)

    def _has_run_whole_matrix(self, config: pytest.Config, cells: Sequence[CellReport]) -> bool:
        state = self._state
        if not state.matrix_file or option(config, "target"):
            return False
        runnable = {cell.id for cell in state.cells if not cell.left_out and cell.id not in state.left_out}
        return runnable <= {cell.id for cell in cells}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, object, object]:
        """Show the results after pytest's own summary, from which the failures that they explain are hidden."""
        stats = terminalreporter.stats
        all_failures = {kind: reports for kind, reports in stats.items() if kind in ("failed", "error")}
        for kind, reports in all_failures.items():
            if self._report:
                stats[kind] = [report for report in reports if not carried_by(report).get("is_explained")]
            for report in stats[kind]:
                _quote_in_full(report)
        try:
            return (yield)
        finally:
            # pytest's last line counts them all.
            stats.update(all_failures)
            self._show_results(terminalreporter)

    def _show_results(self, terminal: pytest.TerminalReporter) -> None:
        writer = terminal.config.get_terminal_writer()
        screen = Screen(writer.fullwidth, colour=writer.hasmarkup)
        report = self._report
        if report and (report.cells or report.left_out or report.exit_code != pytest.ExitCode.OK):
            show_run(screen, escaped(report), _how_to_compare(terminal.config, report), self._file_lines)
        else:
            screen.lines(left_out_lines(self._state.left_out))
        if screen.text:
            terminal.section("exportgate")
            for line in screen.text.splitlines():
                terminal.line(line)


def _is_dry_run(config: pytest.Config) -> bool:
    return any(config.getoption(name, False) for name in _DRY_RUN_OPTIONS)


def _how_to_compare(config: pytest.Config, report: Report) -> list[str]:
    """Return how to give the recommendation a choice, if --model had only one artifact to recommend."""
    if not names_one_model(config) or len(report.cells) != 1 or not ranked(report.cells):
        return []
    return [_HOW_TO_COMPARE_FILES if option(config, "artifact") else _HOW_TO_COMPARE]


def _quote_in_full(report: pytest.TestReport) -> None:
    """Give a failure its whole message, for the terminal. The JUnit file has already taken the public one."""
    if whole := carried_by(report).get("for_the_terminal"):
        report.longrepr = escaped(whole)


def _escape_control_codes(report: pytest.TestReport) -> None:
    """Spell out the control codes in a report. In the terminal, they could not be told from pytest's own colours."""
    if hasattr(report, "wasxfail"):
        report.wasxfail = one_line(report.wasxfail)
    if isinstance(report.longrepr, str | tuple):
        report.longrepr = escaped(report.longrepr)
        return
    # A traceback is kept, unless its message has such a code.
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash and escaped(crash.message) != crash.message:
        report.longrepr = escaped(crash.message)
