"""`--gpu` fails at once unless a GPU will really be used."""

from collections.abc import Sequence

import pytest

from exportgate.core.errors import GateError
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell
from exportgate.run.run_config import RunConfig
from exportgate.workers.worker import WorkerLauncher

NO_GPU_TARGET = (
    "--gpu: no selected cell has a GPU target. Add onnx-cuda or tensorrt-fp16 to the model's targets, "
    "or use --large for large models on the CPU."
)


def require_gpu(cells: Sequence[Cell], run_config: RunConfig) -> None:
    targets = [cell.target for cell in cells if cell.gpu and isinstance(cell.target, Target)]
    if not targets:
        raise pytest.UsageError(NO_GPU_TARGET)
    launcher = WorkerLauncher(run_config.logs / "gpu.log", 120, run_config.tell, fresh=True)
    obstacles = []
    for runtime in {type(target.runtime): target.runtime for target in targets}.values():
        try:
            obstacles.append(runtime.obstacle() or launcher.run("looking for a GPU", runtime.device_obstacle))
        except GateError as error:
            obstacles.append(str(error))
    if any(obstacles):
        raise pytest.UsageError("--gpu: " + "\n".join(dict.fromkeys(filter(None, obstacles))))
