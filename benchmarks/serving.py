"""A matrix's cells, exported and timed in turns outside pytest."""

import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from exportgate.judge.larger_samples import score_on
from exportgate.matrix.reader import read_matrix
from exportgate.matrix.registry import known_targets
from exportgate.matrix.selection import select
from exportgate.plugin.suites import all_checks
from exportgate.run.executor import ArtifactExecutor
from exportgate.run.run_config import RunConfig
from exportgate.run.starting import start_cell
from exportgate.run.steps import CellContext, Export, build_cell, open_export, prepare_model
from exportgate.store.objects import Store
from exportgate.timing.interleaving import Side
from exportgate.timing.lock import TimingLock
from exportgate.timing.workload import Workload
from exportgate.workers.worker import Worker, preload
from tests import gate


def open_cells(folder: Path, models: str) -> dict[str, tuple[Export, Side]]:
    """By target."""

    def tell(message: str) -> None:
        print(message, file=sys.stderr)

    file = gate.write_matrix(folder, "timeout = 999999\n" + models) / "models.toml"
    preload(["onnxruntime", "openvino"])
    run_config = RunConfig(
        Store(folder / "artifacts"), folder / "logs", 0, tell, TimingLock(tell), folder, 0, 5, 1, False, None
    )
    cells = select(read_matrix(file, known_targets(), all_checks()), [], large=False, gpu=False)
    opened = {}
    for cell in cells:
        context = CellContext.of(cell, run_config)
        export = open_export(build_cell(context, prepare_model(context)))
        opened[cell.target.name] = export, ArtifactExecutor(export).timings.side(export.artifact)
    run_config.timing_lock.release()
    return opened


def judged(export: Export, judge: Callable[..., Any] = score_on) -> Any:
    """Return what a judging function makes of a cell's scored probes. By default, that is their score."""
    ready = start_cell(export, {}, ArtifactExecutor(export))
    try:
        return ready.executor.settle(lambda answers: judge(ready.setup, answers, ready.setup.probes.scored))
    finally:
        ready.executor.unload()


class _Serving:
    """A request that is under way."""

    def __init__(self, source: Any) -> None:
        self._driver = source.load()
        list(self._driver.serve(Workload(new_tokens=3)))

    def begin(self, workload: Workload) -> None:
        self._steps = self._driver.serve(workload)

    def step(self) -> tuple[str, float]:
        started = time.perf_counter()
        return next(self._steps), time.perf_counter() - started


def in_turns(sides: dict[str, Side], workloads: Sequence[Workload], loads: int) -> dict[str, dict[str, list[float]]]:
    """Step by step, and each time in another order."""
    times: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in sides}
    chance = random.Random(0)
    for _ in range(loads):
        with ExitStack() as stack:
            workers = {
                name: stack.enter_context(closing(Worker(side.launcher).hold("loading", _Serving, side.source)))
                for name, side in sides.items()
            }
            for workload in workloads:
                for worker in workers.values():
                    worker.call("timing", _Serving.begin, workload)
                for _ in range(workload.new_tokens):
                    for name in chance.sample(list(workers), len(workers)):
                        kind, seconds = workers[name].call("timing", _Serving.step)
                        times[name][f"{kind} {workload.prompt_tokens}"].append(seconds)
    return times
