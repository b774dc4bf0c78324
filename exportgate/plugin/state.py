"""What the plugin's hooks share during one pytest session."""

import sqlite3
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pytest

from exportgate.core.errors import GateError, LeftOut, OnlyBuilt
from exportgate.core.locks import mended
from exportgate.matrix.schema import Cell, Foreign, Matrix
from exportgate.plugin.briefing import Briefing
from exportgate.plugin.open_cell import OpenCell
from exportgate.plugin.progress import Progress
from exportgate.plugin.recording import close_cell
from exportgate.plugin.reuse import find_pass, has_pass
from exportgate.run.run_config import RunConfig
from exportgate.run.steps import CellContext
from exportgate.run.timings import Timings
from exportgate.verdict.outcome import Status

# The fixture that is parametrised with the cells.
CELL = "exportgate_cell"


@dataclass(frozen=True)
class EarlyEnd:
    """Why a cell cannot go on."""

    # One of "built", "left out", "wrong matrix", "error" and "failed".
    how: str
    # What its remaining checks get.
    status: Status
    reason: str


@dataclass
class State:
    """The session's matrix, its selection and its open cell. Each process has one, in `config.stash[STATE]`."""

    cells: list[Cell]
    matrix: Matrix
    matrix_file: Path | None
    report_folder: Path
    run_config: RunConfig
    # What an xdist worker is told, so that it sees the same cells.
    briefing: Briefing
    progress: Progress
    # Whether --reuse-verdicts is given.
    reusing: bool = False
    # Whether this session collects the suites at all.
    collecting: bool = False
    # The built-in checks of each cell that are left after -k, -m and our own options.
    checks: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The cells that matched but were left out, each with the option that adds it or the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    # The selected cells of all the shards.
    sharded: list[str] = field(default_factory=list)
    # The built-in checks of each cell that are left once every plugin has deselected its share, as --lf does.
    selected: dict[str, list[str]] = field(default_factory=dict)
    # The cells that cannot go on, by id.
    ended: dict[str, EarlyEnd] = field(default_factory=dict)
    current: OpenCell | None = None
    # The cells of the model that is being checked which passed and were timed.
    timed: list[Timings] = field(default_factory=list)
    # Holds the store against `gc`, from the first cell that starts.
    holding: ExitStack | None = None

    @cached_property
    def order(self) -> dict[str, int]:
        """Each cell's place in the matrix, by its id."""
        return {cell.id: index for index, cell in enumerate(self.cells)}

    def open(self, cell: Cell) -> OpenCell:
        """Return the open cell. One is open at a time, so asking for another closes it."""
        if self.current is None or self.current.context.cell is not cell:
            self.close(finished=True)
            self.current = OpenCell(CellContext.of(cell, self.run_config), self.checks[cell.id])
            if self.reusing:
                self._look_for_a_pass(self.current)
        return self.current

    def _look_for_a_pass(self, cell: OpenCell) -> None:
        """Give the cell its stored pass, if that still stands. Whatever is wrong is left for its checks to report."""
        with suppress(GateError, LeftOut, OnlyBuilt, OSError, sqlite3.Error):
            self.hold_store()
            if has_pass(cell.context):
                # The files of our own build are known without opening it.
                is_foreign = isinstance(cell.context.cell.target, Foreign)
                cell.reused = find_pass(cell.open() if is_foreign else cell.build())

    def hold_store(self) -> None:
        """Keep `gc` out of the store until the session ends."""
        if self.holding is None:
            with ExitStack() as stack:
                stack.enter_context(mended(self.run_config.store.in_use()).read_lock())
                self.holding = stack.pop_all()

    def close(self, finished: bool) -> None:
        """Close the open cell, if there is one. It is not `finished` if the run was interrupted in it."""
        current, self.current = self.current, None
        if current:
            close_cell(current, finished)


STATE = pytest.StashKey[State]()


def cell_of(item: pytest.Item | None) -> Cell | None:
    """Return the cell that a test is for, or None if it has none."""
    # Only a parametrised test has a callspec.
    callspec = getattr(item, "callspec", None)
    cell = getattr(callspec, "params", {}).get(CELL)
    return cell if isinstance(cell, Cell) else None


def name_of(item: pytest.Item) -> str:
    """Return the name of its test function, such as test_prompt."""
    return item.name.partition("[")[0]


def suite_of(item: pytest.Item) -> str | None:
    """Return the name of a built-in check's suite, or None for a test of the user's own."""
    return getattr(item.parent, "exportgate_suite", None)
