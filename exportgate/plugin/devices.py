"""Chooses the GPU, and makes `--gpu` fail at once unless one will really be used."""

import os
from collections.abc import Sequence

import pytest

from exportgate.core.errors import GateError
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell
from exportgate.run.run_config import RunConfig
from exportgate.runtimes import cuda
from exportgate.workers.worker import WorkerLauncher

NO_GPU_TARGET = (
    "--gpu: no selected cell has a GPU target. Add onnx-cuda or tensorrt-fp16 to the model's targets, "
    "or use --large for large models on the CPU."
)
# For all the runtimes together to load their libraries and find a device.
_TIMEOUT_SECONDS = 120


def choose_gpu(named: str | None, place_on_machine: int, workers_on_machine: int) -> None:
    """Leave visible only the GPUs that --gpu-device names, and under xdist only this worker's one among them.

    The processes that load models get this one's environment, and use the first GPU that it leaves visible.
    """
    if named:
        os.environ["CUDA_VISIBLE_DEVICES"] = named
    if workers_on_machine > 1:
        devices = cuda.visible_devices()
        if devices:
            os.environ["CUDA_VISIBLE_DEVICES"] = devices[place_on_machine % len(devices)]


def require_gpu(cells: Sequence[Cell], run_config: RunConfig) -> None:
    """Raise a usage error unless some of the cells have a GPU target, and each of their runtimes finds a GPU."""
    targets = [cell.target for cell in cells if cell.gpu and isinstance(cell.target, Target)]
    if not targets:
        raise pytest.UsageError(NO_GPU_TARGET)

    runtimes_by_type = {type(target.runtime): target.runtime for target in targets}
    launcher = WorkerLauncher(run_config.logs / "gpu.log", _TIMEOUT_SECONDS, run_config.tell, fresh=True)
    obstacles = []
    for runtime in runtimes_by_type.values():
        try:
            obstacle = runtime.obstacle() or launcher.run("looking for a GPU", runtime.device_obstacle)
        except GateError as error:
            obstacle = str(error)
        if obstacle and obstacle not in obstacles:
            obstacles.append(obstacle)
    if obstacles:
        raise pytest.UsageError("--gpu: " + "\n".join(obstacles))
