"""Chooses the GPU, and makes `--gpu` fail at once unless there is one that the run can use."""

import os
from collections.abc import Callable, Sequence

import pytest

from exportgate.core.errors import GateError
from exportgate.make.target import Target
from exportgate.matrix.schema import Cell
from exportgate.plugin.options import option
from exportgate.run.run_config import RunConfig
from exportgate.runtimes import cuda
from exportgate.workers.worker import WorkerLauncher

NO_GPU_TARGET = (
    "--gpu: no selected cell has a GPU target. Add onnx-cuda or tensorrt-fp16 to the model's targets. "
    "To check a CPU target with the reference on the GPU, name it with --target. For large models alone, use --large."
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


def wants_gpu_for_reference(config: pytest.Config, all_cells: Sequence[Cell]) -> bool:
    """Return whether --target names only CPU targets, so that --gpu can only be meant for the reference."""
    return bool(option(config, "target")) and not any(cell.gpu for cell in all_cells)


def require_gpu(cells: Sequence[Cell], run_config: RunConfig, for_reference: bool) -> None:
    """Raise a usage error unless some of the cells have a GPU target, and each of their runtimes finds a GPU.

    If the GPU is only `for_reference`, it is PyTorch that must find one.
    """
    targets = [cell.target for cell in cells if cell.gpu and isinstance(cell.target, Target)]
    if not targets and not for_reference:
        raise pytest.UsageError(NO_GPU_TARGET)

    launcher = WorkerLauncher(run_config.logs / "gpu.log", _TIMEOUT_SECONDS, run_config.tell, fresh=True)
    runtimes_by_type = {type(target.runtime): target.runtime for target in targets}
    obstacles_by_type = {
        kind: runtime.obstacle() or _asked_in_worker(launcher, runtime.device_obstacle)
        for kind, runtime in runtimes_by_type.items()
    }
    obstacles = list(obstacles_by_type.values()) if targets else [_asked_in_worker(launcher, cuda.pytorch_obstacle)]
    lines = list(dict.fromkeys(obstacle for obstacle in obstacles if obstacle))
    if not lines:
        return
    usable = dict.fromkeys(target.name for target in targets if not obstacles_by_type[type(target.runtime)])
    if usable:
        options = " ".join(f"--target={name}" for name in usable)
        lines.append(f"To run only the GPU targets that work here, select them: {options}")
    raise pytest.UsageError("--gpu: " + "\n".join(lines))


def _asked_in_worker(launcher: WorkerLauncher, find_obstacle: Callable[[], str | None]) -> str | None:
    """Return why a library cannot use the GPU, if it cannot. It is asked in a worker, which it may crash."""
    try:
        return launcher.run("looking for a GPU", find_obstacle)
    except GateError as error:
        return str(error)
