"""The start and end of a session, in every process."""

import contextlib
from collections.abc import Generator, Sequence

import pytest
from _pytest.mark import KeywordMatcher, _parse_expression

from exportgate.core.errors import GateError
from exportgate.core.files import make_ignored
from exportgate.core.project import MATRIX, find_matrix
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell
from exportgate.matrix.selection import unused_settings
from exportgate.plugin.briefing import is_xdist_worker
from exportgate.plugin.command_line import make_state
from exportgate.plugin.devices import require_gpu, wants_gpu_for_reference
from exportgate.plugin.distributed import is_local, refuse
from exportgate.plugin.options import option
from exportgate.plugin.state import STATE, State, cell_of, name_of, suite_of
from exportgate.plugin.suite_lines import SuiteLines
from exportgate.plugin.suites import SUITES, checks_of
from exportgate.plugin.summary import Summary
from exportgate.reports.baseline import nothing_in_common
from exportgate.reports.listing import listing
from exportgate.reports.screen import Screen
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.workers.worker import preload, start_server


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """For `exportgate list`, print the cells in place of running a session."""
    if option(config, "command") != "list" or config.getoption("help"):
        return None
    state = make_state(config)
    keywords = config.getoption("keyword").strip()
    cells = _matching(state.cells, keywords) if keywords else state.cells
    screen = Screen.for_stdout()
    if cells:
        screen.table(listing(cells))
    else:
        screen.lines([f"No model or target matches -k {keywords!r}."])
    screen.lines(unused_settings(state.matrix, state.cells, {cell.model.name for cell in cells}))
    file = state.matrix_file
    if file and file.name == MATRIX and not find_matrix([], file.parent):
        screen.lines([f"Plain `pytest` will not run {file}, since it has no [exportgate] table. Add that at its end."])
    print(screen.text, end="")
    return pytest.ExitCode.OK if cells else pytest.ExitCode.NO_TESTS_COLLECTED


def _matching(cells: Sequence[Cell], keywords: str) -> list[Cell]:
    """Return the cells of which -k would select any check. pytest 9 has no public way to ask without collecting."""
    expression = _parse_expression(keywords, "Wrong expression passed to '-k'")

    def matches(cell: Cell) -> bool:
        names_of_checks = ({f"{check}[{cell.id}]", f"test_{suite}.py"} for check, suite in checks_of(cell).items())
        return any(expression.evaluate(KeywordMatcher(names)) for names in names_of_checks)

    return [cell for cell in cells if matches(cell)]


def pytest_configure(config: pytest.Config) -> None:
    """Register each suite's marker, and make the session's state."""
    for name, suite in SUITES.items():
        config.addinivalue_line("markers", f"{name}: exportgate checks that {suite.claim}")
    if config.getoption("help") or config.getoption("markers"):
        return
    state = make_state(config)
    config.stash[STATE] = state
    state.progress.start()
    if is_xdist_worker(config):
        return
    config.pluginmanager.register(Summary(state))
    config.pluginmanager.register(SuiteLines(config, state))
    # Under xdist this process collects nothing, and so cannot wait for the selection.
    is_distributed = config.getoption("dist", "no") != "no"
    if option(config, "gpu") and is_distributed and is_local(config):
        require_gpu(state.cells, state.run_config, wants_gpu_for_reference(config, state.cells))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, object, object]:
    """Refuse a baseline that has none of the cells which are left after -k and -m, in one shard or another."""
    result = yield
    state = config.stash[STATE]
    baseline = state.briefing.baseline
    selected = {*state.sharded, *state.checks}
    if baseline is not None and selected and selected.isdisjoint(baseline):
        refuse(config, items, nothing_in_common(baseline))
    return result


def pytest_collection_finish(session: pytest.Session) -> None:
    """Note the final selection, and get ready to run it."""
    state = session.config.stash[STATE]
    for item in session.items:
        cell = cell_of(item)
        if cell and suite_of(item):
            state.selected.setdefault(cell.id, []).append(name_of(item))
    preload(_runtime_modules(state))
    if not session.config.getoption("collectonly"):
        _remove_old_logs(state)
        # A verdict that is reused needs no worker.
        if state.selected and not state.reusing:
            start_server()


def _runtime_modules(state: State) -> list[str]:
    """Return the modules that the selected cells' runtimes will import."""
    modules: list[str] = []
    for cell in state.cells:
        if cell.id not in state.checks:
            continue
        if isinstance(cell.target, Target):
            modules.extend(cell.target.runtime.modules)
        elif not cell.is_endpoint:
            # Most exports that are made elsewhere are ONNX graphs.
            modules.extend(OnnxRuntime.modules)
    return modules


def _remove_old_logs(state: State) -> None:
    for cell_id in state.checks:
        # The cell will say if the folder cannot be written.
        with contextlib.suppress(OSError):
            make_ignored(state.report_folder)
            (state.run_config.logs / f"{cell_id}.log").unlink()


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Let go of all that the session holds. An xdist worker also tells the controller what it had selected."""
    state = session.config.stash[STATE]
    state.progress.doing("")
    # A cell is still open only if the run was interrupted.
    with contextlib.suppress(GateError, OSError):
        state.close(finished=False)
    state.run_config.timing_lock.release()
    if state.holding:
        state.holding.close()
    if hasattr(session.config, "workeroutput"):
        # `Summary.pytest_testnodedown` reads it.
        session.config.workeroutput["exportgate"] = {
            "left_out": state.left_out,
            "collecting": state.collecting,
            "sharded": state.sharded,
        }
