"""Puts the installed suites into pytest's collection, once, under ids that do not depend on where they are."""

import gc
from collections.abc import Collection, Generator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from exportgate.core.errors import MatrixError
from exportgate.matrix.budget_keys import TIME_BUDGETS
from exportgate.matrix.schema import Cell
from exportgate.plan.claims import claim_of
from exportgate.plugin import benchmarking, fixtures
from exportgate.plugin.briefing import is_xdist_worker
from exportgate.plugin.clients import clients_of_one_model, require_named_clients_to_run
from exportgate.plugin.devices import require_gpu, wants_gpu_for_reference
from exportgate.plugin.distributed import refuse
from exportgate.plugin.options import asks_only_for_cells, option
from exportgate.plugin.running import Fault
from exportgate.plugin.sharding import models_of_shard, requested_shard
from exportgate.plugin.state import CELL, STATE, State, cell_of, name_of, suite_of
from exportgate.plugin.suite_paths import is_asked_for, names_a_check, take_suite_paths
from exportgate.plugin.suites import SUITES, suite_module, suites_folder

# The prefixes of the ids of the built-in checks that the command line's paths ask for.
_ID_PREFIXES = pytest.StashKey[list[str]]()


class SuiteModule(pytest.Module):
    """Collects one of the built-in suites, which it imports by name and not from a path."""

    @cached_property
    def exportgate_suite(self) -> str:
        """The suite's name, such as logits. `suite_of` knows a built-in check by it."""
        return self.path.stem.removeprefix("test_")

    def _getobj(self) -> Any:
        module = suite_module(self.exportgate_suite)
        # Defined in the module itself, these win over any fixture of the same name in a user's conftest.py.
        vars(module).update(fixtures.FOR_SUITES)
        return module

    def collect(self) -> list[pytest.Item | pytest.Collector]:
        """Return the checks that the command line's paths ask for. Only those then count as collected."""
        prefixes = self.config.stash[_ID_PREFIXES]
        checks = [node for node in super().collect() if isinstance(node, pytest.Item)]
        # For a check that applies to no cell, pytest makes one skipped item with no cell.
        return [check for check in checks if cell_of(check) and is_asked_for(check.nodeid, prefixes)]


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    """Decide whether the command line asks for the suites, and then let pytest collect."""
    config = session.config
    state = config.stash[STATE]
    config.stash[_ID_PREFIXES] = take_suite_paths(config, state.matrix_file)
    state.collecting = bool(config.stash[_ID_PREFIXES])

    # A matrix makes tens of thousands of objects that all stay, and looking among them for garbage doubles the time.
    gc_was_enabled = gc.isenabled()
    gc.disable()
    try:
        return (yield)
    finally:
        if gc_was_enabled:
            gc.freeze()
            gc.enable()


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Keep pytest from finding the suites a second time, through their folder."""
    if collection_path.resolve() == suites_folder().resolve():
        return True
    return None


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Add the suites to what the session itself has collected."""
    report = yield
    if isinstance(collector, pytest.Session) and collector.config.stash[STATE].collecting:
        for suite in SUITES:
            name = f"test_{suite}.py"
            module = SuiteModule.from_parent(collector, path=suites_folder() / name, nodeid=f"suites/{name}")
            report.result.append(module)
    return report


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make one test for each cell that a check, or a test of the user's own, applies to."""
    if CELL not in metafunc.fixturenames:
        return
    claim = claim_of(metafunc.function)
    cells = [cell for cell in metafunc.config.stash[STATE].cells if claim.applies(cell)]
    metafunc.parametrize(CELL, cells, ids=[cell.id for cell in cells], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, object, object]:
    """Sort the tests by cell, narrow them down, and note which checks of each cell are left."""
    state = config.stash[STATE]
    _require_checks_asked_for(items, config.stash[_ID_PREFIXES])
    has_whole_project = not config.getoption("file_or_dir") and not asks_only_for_cells(config)
    if has_whole_project:
        state.run_config.collected.update(item.nodeid for item in items)
    _sort_by_cell(state, items)

    # pytest applies -k and -m here.
    result = yield

    _follow_benchmark_options(config, items)
    _deselect_left_out(config, state, items)
    _settle_clients(config, state, items)
    _deselect_other_shards(config, state, items)
    for item, cell in _cells_by_item(items).items():
        # A cell with only tests of the user's own is selected too.
        checks = state.checks[cell.id]
        if suite_of(item):
            checks.add(name_of(item))
            _expect_known_failure(item, cell)
    if option(config, "gpu") and not is_xdist_worker(config):
        selected = [cell for cell in state.cells if cell.id in state.checks]
        require_gpu(selected, state.run_config, wants_gpu_for_reference(config, state.cells))
    return result


def _cells_by_item(items: Sequence[pytest.Item]) -> dict[pytest.Item, Cell]:
    """Return the cell of each test that has one, in the tests' order."""
    cells = {}
    for item in items:
        if cell := cell_of(item):
            cells[item] = cell
    return cells


def _require_checks_asked_for(items: Sequence[pytest.Item], prefixes: Sequence[str]) -> None:
    """Raise a usage error if the command line names a built-in check that no cell has."""
    for prefix in filter(names_a_check, prefixes):
        if not any(is_asked_for(item.nodeid, [prefix]) for item in items):
            raise pytest.UsageError(f"There is no check {prefix}. `pytest --collect-only -q` lists them.")


def _sort_by_cell(state: State, items: list[pytest.Item]) -> None:
    """Put the tests in the order of the matrix's cells, after those that have no cell."""

    def position(item: pytest.Item) -> int:
        cell = cell_of(item)
        return state.order[cell.id] if cell else -1

    items.sort(key=position)


def _follow_benchmark_options(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Apply --benchmark-only, --benchmark-skip and --benchmark-disable to the latency suite.

    pytest-benchmark knows a benchmark by its fixture, which our checks do not take.
    """
    if benchmarking.is_given(config, "only"):
        untimed = set()
        for item in _cells_by_item(items):
            if suite_of(item) == "latency":
                # pytest-benchmark has marked it to be skipped.
                item.own_markers[:] = [mark for mark in item.own_markers if mark.name != "skip"]
            else:
                untimed.add(item)
        _deselect(config, items, untimed)
    elif benchmarking.turned_off(config):
        # The checks of a cell with a budget on time stay, and will say that it was not measured.
        without_budget = set()
        for item, cell in _cells_by_item(items).items():
            if suite_of(item) == "latency" and set(cell.budgets).isdisjoint(TIME_BUDGETS):
                without_budget.add(item)
        _deselect(config, items, without_budget)


def _deselect_left_out(config: pytest.Config, state: State, items: list[pytest.Item]) -> None:
    """Deselect the cells that the run leaves out. It comes after -k and -m, so the summary names only what matched."""
    left_out = {item: cell for item, cell in _cells_by_item(items).items() if cell.left_out}
    state.left_out = {cell.id: str(cell.left_out) for cell in left_out.values()}
    _deselect(config, items, left_out)


def _settle_clients(config: pytest.Config, state: State, items: list[pytest.Item]) -> None:
    """Refuse a client that would run on no cell, and note those that depend on one model."""
    selected = list(_cells_by_item(items).values())
    # --client is about the selection, and a list in the matrix is about the whole matrix.
    in_scope = selected if option(config, "client") else state.cells
    state.run_config.needed_clients.update(clients_of_one_model(in_scope))
    try:
        require_named_clients_to_run(config, selected)
    except MatrixError as error:
        refuse(config, items, str(error))


def _deselect_other_shards(config: pytest.Config, state: State, items: list[pytest.Item]) -> None:
    shard = requested_shard(config)
    if shard is None:
        return
    cells = _cells_by_item(items)
    state.sharded = list(dict.fromkeys(cell.id for cell in cells.values()))
    models = models_of_shard(shard, cells.values())
    _deselect(config, items, {item for item, cell in cells.items() if cell.model.name not in models})


def _deselect(config: pytest.Config, items: list[pytest.Item], dropped: Collection[pytest.Item]) -> None:
    if dropped:
        config.hook.pytest_deselected(items=[item for item in items if item in dropped])
        items[:] = [item for item in items if item not in dropped]


def _expect_known_failure(item: pytest.Item, cell: Cell) -> None:
    """Mark a built-in check as one that must fail, if the matrix lists it under `known_failures`."""
    for known in cell.model.known_failures:
        if known.target == cell.target.name and known.check == name_of(item):
            item.add_marker(pytest.mark.xfail(reason=known.reason, raises=Fault, strict=True))
