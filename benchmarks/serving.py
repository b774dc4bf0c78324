"""A matrix's cells, exported and ready to be timed outside pytest."""

import sys
from pathlib import Path

from exportgate.cells.answers import Questions
from exportgate.cells.run import CellRun
from exportgate.cells.run_config import RunConfig
from exportgate.matrix.reader import read_matrix
from exportgate.matrix.registry import known_targets
from exportgate.matrix.selection import select
from exportgate.plugin.suites import all_checks
from exportgate.store.objects import Store
from exportgate.timing.lock import TimingLock
from exportgate.timing.pairing import Side
from exportgate.workers.worker import preload
from tests import gate


def open_cells(folder: Path, models: str) -> dict[str, tuple[CellRun, Side]]:
    """By target."""

    def tell(message: str) -> None:
        print(message, file=sys.stderr)

    file = gate.write_matrix(folder, "timeout = 999999\n" + models) / "models.toml"
    preload(["onnxruntime", "openvino"])
    run_config = RunConfig(
        Store(folder / "artifacts"), folder / "logs", 0, tell, TimingLock(tell), folder, 0, 5, 1, False, None
    )
    cells = select(read_matrix(file, known_targets(), all_checks()), [], large=False, gpu=False)
    runs = [CellRun(cell, Questions(), run_config) for cell in cells]
    opened = {run.cell.target.name: (run, run.timings.side(run.artifact)) for run in runs}
    run_config.timing_lock.release()
    return opened
