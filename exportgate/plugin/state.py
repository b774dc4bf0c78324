"""What the plugin's hooks share during one pytest session."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import pytest

from exportgate.checks import SUITES, all_checks
from exportgate.entry import MATRIX, PATH_OPTIONS, find_matrix
from exportgate.errors import GateError, MatrixError
from exportgate.gate.run import CellRun, Setting
from exportgate.matrix.reader import read_matrix, resolve_path
from exportgate.matrix.schema import Cell, Matrix
from exportgate.matrix.selection import select, single_model
from exportgate.plugin.options import option, seed
from exportgate.store import Store
from exportgate.targets import known_targets

CELL = "exportgate_cell"


@dataclass
class State:
    cells: list[Cell]
    matrix_file: Path | None
    report_folder: Path
    setting: Setting
    # Whether this session collects the suites at all.
    collecting: bool = False
    # The selected suites of each cell, and the cells that matched but were left out, with the option that adds them.
    suites: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    left_out: dict[str, str] = field(default_factory=dict)
    # Cells that cannot go on: the status and the reason that their remaining checks get.
    ended: dict[str, tuple[str, str]] = field(default_factory=dict)
    current: CellRun | None = None

    @cached_property
    def order(self) -> dict[str, int]:
        return {cell.id: index for index, cell in enumerate(self.cells)}

    def run(self, cell: Cell) -> CellRun:
        if self.current is None or self.current.cell is not cell:
            self.close()
            self.current = CellRun(cell, [suite for suite in SUITES if suite in self.suites[cell.id]], self.setting)
        return self.current

    def close(self) -> None:
        current, self.current = self.current, None
        if current:
            current.close()


STATE = pytest.StashKey[State]()


def cell_of(item: pytest.Item | None) -> Cell | None:
    cell = getattr(getattr(item, "callspec", None), "params", {}).get(CELL)
    return cell if isinstance(cell, Cell) else None


def suite_of(item: pytest.Item) -> str | None:
    """None for a user's own test."""
    module = getattr(getattr(item, "module", None), "__name__", "")
    return module.removeprefix("exportgate.suites.test_") if module.startswith("exportgate.suites.") else None


def make_state(config: pytest.Config) -> State:
    folder = config.invocation_params.dir
    if device := option(config, "gpu-device"):
        # Workers get this process's environment.
        os.environ["CUDA_VISIBLE_DEVICES"] = device

    def path(name: str, default: str) -> Path:
        return resolve_path(option(config, name) or default, folder)

    try:
        matrix, file = _matrix(config, path)
        cells = select(matrix, option(config, "target") or [], option(config, "large"), option(config, "gpu"))
        store, report = path("store", "artifacts"), path("report", "reports")
        for name, place in (("store", store), ("report", report)):
            if any(part.exists() and not part.is_dir() for part in (place, *place.parents)):
                raise MatrixError(f"{place} cannot be a folder, since a file is in the way. Choose another --{name}.")
    except GateError as error:
        raise pytest.UsageError(str(error)) from None
    return State(cells, file, report, Setting(Store(store), report / "logs", seed(config), partial(_tell, config), {}))


def _matrix(config: pytest.Config, path: Callable[[str, str], Path]) -> tuple[Matrix, Path | None]:
    folder, model, artifact = config.invocation_params.dir, option(config, "model"), option(config, "artifact")
    if empty := [name for name in PATH_OPTIONS if option(config, name) == ""]:
        raise MatrixError(f"--{empty[0]} is empty. Give it a value, or leave it out.")
    targets = known_targets(target for found in config.hook.pytest_exportgate_targets() for target in found)
    if artifact and not model:
        raise MatrixError("--artifact needs the model that it was made from. Add --model=SOURCE.")
    if artifact and option(config, "target"):
        raise MatrixError("--artifact checks an existing export, so there is no --target to make. Remove one.")
    if model and option(config, "matrix"):
        raise MatrixError("--model checks one model with no matrix file. Remove it or --matrix; -k selects models.")
    if model:
        return single_model(model, artifact and path("artifact", ""), folder, targets, option(config, "gpu")), None
    file = path("matrix", str(find_matrix(config.getoption("file_or_dir"), folder) or MATRIX))
    return read_matrix(file, targets, all_checks()), file


def _tell(config: pytest.Config, message: str) -> None:
    """Progress goes past pytest's capture. Under xdist, only a worker's stderr reaches the terminal."""
    capture, terminal = (config.pluginmanager.get_plugin(name) for name in ("capturemanager", "terminalreporter"))
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        if terminal and not hasattr(config, "workerinput"):
            if terminal._tw.width_of_current_line:
                terminal.write("\n")
            terminal.currentfspath = None
            terminal.write_line(message, light=True)
            terminal.flush()
        else:
            print(message, file=sys.stderr, flush=True)
