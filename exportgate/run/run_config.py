"""What all the cells of a run share."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from exportgate.core.errors import GateError, NoRoom
from exportgate.matrix.schema import ModelEntry
from exportgate.run.checkpoints import VetDownload
from exportgate.run.prepared_model import PreparedModel, prepare
from exportgate.run.recorded_model import prepare_recorded
from exportgate.store.objects import Store
from exportgate.timing.lock import TimingLock
from exportgate.workers.worker import Counting, WorkerLauncher, uncounted


@dataclass(frozen=True)
class RunConfig:
    """The settings of a run, and the store, the lock and the terminal that its cells share."""

    store: Store
    # The folder that gets each cell's log.
    logs: Path
    # From --hypothesis-seed.
    seed: int
    # Shows the user a line of progress.
    tell: Callable[[str], None]
    timing_lock: TimingLock
    # The folder in which the user typed the command.
    home: Path
    # This process's share of the cores; 0 is all of them.
    threads: int
    # The least rounds and seconds of timing, from pytest-benchmark's options.
    rounds: int
    seconds: float
    # Whether a baseline is being saved, and the interpreter in which an old one's artifacts run.
    saves_baseline: bool
    baseline_python: str | None
    # Whether --gpu is given.
    gpu: bool = False
    # Shows the user how much of some work is done.
    counting: Counting = uncounted
    # Is told now and then what a worker is still doing.
    heartbeat: Callable[[str], None] = lambda message: None
    # Whether this run's times are saved for `exportgate history`.
    for_history: bool = False
    # The last model that was prepared, or the error that preparing it raised, by its name.
    _models: dict[str, PreparedModel | GateError] = field(default_factory=dict)
    # The id of every test that the project has, if this session has collected them all.
    collected: set[str] = field(default_factory=set)
    # By model: the clients that would run nowhere if they did not suit it.
    needed_clients: dict[str, set[str]] = field(default_factory=dict)

    def prepared(self, entry: ModelEntry, launcher: WorkerLauncher, vet: VetDownload | None = None) -> PreparedModel:
        """Return a model, which is prepared once for all its cells. If that failed, raise the same error for each.

        A model's cells come one after another, so only the last model is kept.
        """
        if entry.name not in self._models:
            self._models.clear()
            try:
                if entry.source.recording:
                    self._models[entry.name] = prepare_recorded(entry, self.store, launcher)
                else:
                    self._models[entry.name] = prepare(entry, self.store, launcher, vet)
            except NoRoom:
                # That is of this cell alone.
                raise
            except GateError as error:
                self._models[entry.name] = error
        model = self._models[entry.name]
        if isinstance(model, GateError):
            raise model
        return model

    def shown(self, path: Path) -> str:
        """Return a path as the user would type it."""
        if path.is_relative_to(self.home):
            return os.path.relpath(path, self.home)
        return str(path)
