"""What all the cells of a run share."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.matrix.schema import ModelEntry
from exportgate.run.prepared_model import PreparedModel, prepare
from exportgate.store.objects import Store
from exportgate.timing.lock import TimingLock
from exportgate.workers.worker import Counting, WorkerLauncher, uncounted


@dataclass(frozen=True)
class RunConfig:
    store: Store
    logs: Path
    seed: int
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
    recording: bool
    baseline_python: str | None
    counting: Counting = uncounted
    # Whether this run's times are saved for `exportgate history`.
    for_history: bool = False
    # The model that is ready, or the reason why not, by its name.
    _models: dict[str, PreparedModel | GateError] = field(default_factory=dict)
    # The id of every test that the project has, if this session has collected them all.
    collected: set[str] = field(default_factory=set)
    # By model: the clients that would run nowhere if they did not suit it.
    needed_clients: dict[str, set[str]] = field(default_factory=dict)

    def prepared(self, entry: ModelEntry, launcher: WorkerLauncher) -> PreparedModel:
        """A model's cells come one after another, so only the last model is kept."""
        if entry.name not in self._models:
            self._models.clear()
            try:
                self._models[entry.name] = prepare(entry, self.store, launcher)
            except GateError as error:
                self._models[entry.name] = error
        if isinstance(model := self._models[entry.name], GateError):
            raise model
        return model

    def shown(self, path: Path) -> str:
        """A path as the user would type it."""
        return os.path.relpath(path, self.home) if path.is_relative_to(self.home) else str(path)
