"""Puts the installed suites into pytest's collection, once, under ids that do not depend on where they are."""

import gc
import re
from collections.abc import Collection, Generator
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from exportgate.matrix.budget_keys import TIME_BUDGETS
from exportgate.matrix.schema import Cell
from exportgate.plan.claims import claim_of
from exportgate.plugin import fixtures
from exportgate.plugin.benchmarking import turned_off
from exportgate.plugin.clients import idle_client, sole_users
from exportgate.plugin.devices import require_gpu
from exportgate.plugin.distributed import refuse
from exportgate.plugin.options import option, shard
from exportgate.plugin.running import Fault
from exportgate.plugin.state import CELL, STATE, State, cell_of, name_of, suite_of
from exportgate.plugin.suites import SUITES, suite_module

_SUITE_ARGUMENT = re.compile(r"(?:\./)?(suites(?:/|/test_(\w+)\.py(::.+)?)?)")
_WANTED = pytest.StashKey[list[str]]()


class SuiteModule(pytest.Module):
    @cached_property
    def exportgate_suite(self) -> str:
        return self.path.stem.removeprefix("test_")

    def _getobj(self) -> Any:
        module = suite_module(self.exportgate_suite)
        # Defined in the module itself, these win over any fixture of the same name in a user's conftest.py.
        vars(module).update(fixtures.FOR_SUITES)
        return module


def _suites_folder() -> Path:
    return Path(str(suite_module("artifact").__file__)).parent


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    _read_arguments(session)
    # A matrix makes tens of thousands of objects that all stay, and looking among them for garbage doubles the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return (yield)
    finally:
        if collecting:
            gc.freeze()
            gc.enable()


def _read_arguments(session: pytest.Session) -> None:
    """Decide whether the arguments ask for the matrix, and take out those that only we understand."""
    config, state = session.config, session.config.stash[STATE]
    folder, given = config.invocation_params.dir, bool(config.getoption("file_or_dir"))
    whole = not given
    wanted, others = [], []
    for argument in map(str, config.args):
        path = (folder / argument).resolve()
        if prefix := _suite_prefix(argument, folder):
            wanted.append(prefix)
        elif state.matrix_file and path == state.matrix_file.resolve():
            whole = True
        else:
            whole |= (state.matrix_file or folder).resolve().is_relative_to(path)
            others.append(argument)
    only_ours = not given and any(option(config, name) for name in ("command", "model", "matrix"))
    config.args[:] = [] if only_ours else others
    config.stash[_WANTED] = ["suites/"] if whole else wanted
    state.collecting = bool(config.stash[_WANTED])


def _suite_prefix(argument: str, folder: Path) -> str | None:
    """The start of the test ids that an argument asks for, if it names our suites."""
    name, separator, rest = argument.partition("::")
    path = (folder / name).resolve()
    if path.is_relative_to(_suites_folder().resolve()):
        argument = (Path("suites") / path.relative_to(_suites_folder().resolve())).as_posix() + separator + rest
    elif path.exists():
        return None
    match = _SUITE_ARGUMENT.fullmatch(argument)
    return match[1] if match and match[2] in (None, *SUITES) else None


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    return True if collection_path.resolve() == _suites_folder().resolve() else None


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Session) and collector.config.stash[STATE].collecting:
        for name in (f"test_{suite}.py" for suite in SUITES):
            report.result.append(
                SuiteModule.from_parent(collector, path=_suites_folder() / name, nodeid=f"suites/{name}")
            )
    return report


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if CELL in metafunc.fixturenames:
        claim = claim_of(metafunc.function)
        cells = [cell for cell in metafunc.config.stash[STATE].cells if claim.applies(cell)]
        metafunc.parametrize(CELL, cells, ids=[cell.id for cell in cells], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, object, object]:
    state, wanted = config.stash[STATE], config.stash[_WANTED]
    # For a check that is for no cell, pytest makes one skipped item.
    items[:] = [item for item in items if not suite_of(item) or (cell_of(item) and _asked(item.nodeid, wanted))]
    for prefix in wanted:
        if "::" in prefix and not any(_asked(item.nodeid, [prefix]) for item in items):
            raise pytest.UsageError(f"There is no check {prefix}. `pytest --collect-only -q` lists them.")
    narrowed = config.getoption("file_or_dir") or any(option(config, name) for name in ("command", "model", "matrix"))
    state.run_config.collected.update(() if narrowed else (item.nodeid for item in items))
    items.sort(key=lambda item: state.order[cell.id] if (cell := cell_of(item)) else -1)
    result = yield
    _follow_benchmark_options(config, items)
    _leave_out(config, state, items)
    selected = [cell for item in items if (cell := cell_of(item))]
    state.run_config.needed_clients.update(sole_users(selected if option(config, "client") else state.cells))
    if problem := idle_client(config, selected):
        refuse(config, items, problem)
    _take_shard(config, state, items)
    for item in items:
        if cell := cell_of(item):
            state.checks[cell.id].update([name_of(item)] if suite_of(item) else [])
            _expect_known_failure(item, cell)
    if option(config, "gpu") and not hasattr(config, "workerinput"):
        require_gpu([cell for cell in state.cells if cell.id in state.checks], state.run_config)
    return result


def _asked(nodeid: str, prefixes: list[str]) -> bool:
    return any(nodeid == prefix or nodeid.startswith(prefix + "[" * ("::" in prefix)) for prefix in prefixes)


def _leave_out(config: pytest.Config, state: State, items: list[pytest.Item]) -> None:
    """After -k and -m, so that the summary can name what matched."""
    dropped = {item: cell for item in items if (cell := cell_of(item)) and cell.left_out}
    state.left_out = {cell.id: str(cell.left_out) for cell in dropped.values()}
    _deselect(config, items, dropped)


def _follow_benchmark_options(config: pytest.Config, items: list[pytest.Item]) -> None:
    """pytest-benchmark knows a benchmark by its fixture, which ours do not take."""
    only, off = config.getoption("benchmark_only", False), turned_off(config)
    timed = (
        {item: cell for item in items if suite_of(item) == "latency" and (cell := cell_of(item))} if only or off else {}
    )
    if only:
        for item in timed:
            item.own_markers[:] = [mark for mark in item.own_markers if mark.name != "skip"]
        _deselect(config, items, {item for item in items if cell_of(item) and item not in timed})
    elif off:
        _deselect(config, items, {item for item, cell in timed.items() if not set(cell.budgets) & set(TIME_BUDGETS)})


def _take_shard(config: pytest.Config, state: State, items: list[pytest.Item]) -> None:
    """The selected models are dealt out in the matrix's order."""
    if share := shard(config):
        cells = {item: cell for item in items if (cell := cell_of(item))}
        state.sharded = list(dict.fromkeys(cell.id for cell in cells.values()))
        mine = set(list(dict.fromkeys(cell.model.name for cell in cells.values()))[share[0] - 1 :: share[1]])
        _deselect(config, items, {item for item, cell in cells.items() if cell.model.name not in mine})


def _deselect(config: pytest.Config, items: list[pytest.Item], dropped: Collection[pytest.Item]) -> None:
    if dropped:
        config.hook.pytest_deselected(items=[item for item in items if item in dropped])
        items[:] = [item for item in items if item not in dropped]


def _expect_known_failure(item: pytest.Item, cell: Cell) -> None:
    for known in cell.model.known_failures if suite_of(item) else ():
        if (known.target, known.check) == (cell.target.name, name_of(item)):
            item.add_marker(pytest.mark.xfail(reason=known.reason, raises=Fault, strict=True))
