"""A matrix's cells, exported and ready to be timed outside pytest."""

import sys
from pathlib import Path

from exportgate.checks import all_checks
from exportgate.gate.run import CellRun
from exportgate.gate.setting import Setting
from exportgate.gate.timer import Timer
from exportgate.matrix.reader import read_matrix
from exportgate.matrix.selection import select
from exportgate.parity.evidence import Evidence
from exportgate.store import Store
from exportgate.targets import known_targets
from exportgate.timing.pairing import Side
from exportgate.timing.turns import Turns
from exportgate.workers.worker import preload
from tests import gate


def open_cells(folder: Path, models: str) -> dict[str, tuple[CellRun, Side]]:
    """By target."""

    def tell(message: str) -> None:
        print(message, file=sys.stderr)

    file = gate.write_matrix(folder, "timeout = 999999\n" + models) / "models.toml"
    preload(["onnxruntime", "openvino"])
    setting = Setting(Store(folder / "artifacts"), folder / "logs", 0, tell, Turns(tell), folder, 0, 5, 1, False, None)
    cells = select(read_matrix(file, known_targets(), all_checks()), [], large=False, gpu=False)
    runs = [CellRun(cell, [], setting) for cell in cells]
    opened = {run.cell.target.name: (run, Timer(run, Evidence()).side(run.artifact)) for run in runs}
    setting.turns.release()
    return opened
