"""The start and end of a session, in every process."""

import contextlib
from collections.abc import Generator

import pytest

from exportgate.core.errors import GateError
from exportgate.core.files import make_ignored
from exportgate.core.project import MATRIX, find_matrix
from exportgate.make.target import Target
from exportgate.matrix.selection import unused_settings
from exportgate.plugin.command_line import make_state
from exportgate.plugin.devices import require_gpu
from exportgate.plugin.distributed import is_local, refuse
from exportgate.plugin.options import option
from exportgate.plugin.state import STATE, cell_of, name_of, suite_of
from exportgate.plugin.suites import SUITES
from exportgate.plugin.summary import Summary
from exportgate.reports.baseline import nothing_in_common
from exportgate.reports.listing import listing
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.workers.worker import preload


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if option(config, "command") != "list" or config.getoption("help"):
        return None
    state = make_state(config)
    models, file = {cell.model.name for cell in state.cells}, state.matrix_file
    print(*listing(state.cells), *unused_settings(state.matrix, state.cells, models), sep="\n")
    if file and file.name == MATRIX and not find_matrix([], file.parent):
        print(f"Plain `pytest` will not run {file}, since it has no [exportgate] table. Add that line at its end.")
    return 0


def pytest_configure(config: pytest.Config) -> None:
    for name, suite in SUITES.items():
        config.addinivalue_line("markers", f"{name}: exportgate checks that {suite.claim}")
    if config.getoption("help") or config.getoption("markers"):
        return
    config.stash[STATE] = state = make_state(config)
    state.progress.start()
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(state))
        # Under xdist this process collects nothing, and so cannot wait for the selection.
        if option(config, "gpu") and config.getoption("dist", "no") != "no" and is_local(config):
            require_gpu(state.cells, state.run_config)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    state = session.config.stash[STATE]
    state.progress.doing("")
    # A cell is still open only if the run was interrupted.
    with contextlib.suppress(GateError, OSError):
        state.close(finished=False)
    state.run_config.timing_lock.release()
    if state.holding:
        state.holding.close()
    if hasattr(session.config, "workeroutput"):
        selection = {name: getattr(state, name) for name in ("left_out", "collecting", "sharded")}
        session.config.workeroutput["exportgate"] = selection


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, object, object]:
    """A baseline must have some of the cells that are left after -k and -m, in one shard or another."""
    result = yield
    state = config.stash[STATE]
    entries, selected = state.briefing["baseline"], {*state.sharded, *state.checks}
    if entries is not None and selected and selected.isdisjoint(entries):
        refuse(config, items, nothing_in_common(entries))
    return result


def pytest_collection_finish(session: pytest.Session) -> None:
    state = session.config.stash[STATE]
    for item in session.items:
        if suite_of(item) and (of_item := cell_of(item)):
            state.selected.setdefault(of_item.id, []).append(name_of(item))
    selected = (cell.target for cell in state.cells if cell.id in state.checks)
    preload(
        name for target in selected for name in (target.runtime if isinstance(target, Target) else OnnxRuntime).modules
    )
    for cell in state.checks if not session.config.getoption("collectonly") else ():
        # The cell will say if the folder cannot be written.
        with contextlib.suppress(OSError):
            make_ignored(state.report_folder)
            (state.run_config.logs / f"{cell}.log").unlink()
