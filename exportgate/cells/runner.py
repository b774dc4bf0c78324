"""An artifact loaded in its runtime, as a handle."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from exportgate.cells.artifact import Artifact
from exportgate.cells.prepared_model import PreparedModel
from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, Refused, summarise
from exportgate.graphs.module_outputs import modules_of
from exportgate.parity.answer import Answer
from exportgate.runtimes.base import Session
from exportgate.tasks import Driver, Probe
from exportgate.workers.worker import Worker, WorkerLauncher


class Runner:
    """It loads on first use."""

    def __init__(self, artifact: Artifact, subject: PreparedModel, launcher: WorkerLauncher) -> None:
        self._artifact, self._subject, self._launcher = artifact, subject, launcher
        self._worker: Worker | None = None
        # What took effect in the runtime, once it is loaded.
        self.effective: Mapping[str, str] = {}

    def logits(self, ids: Any) -> Array:
        """The logits [length, vocabulary] for one row of token ids."""
        return self.replay(self._subject.task.probe(ids)).logits

    def replay(self, probe: Probe) -> Answer:
        return self._loaded().call(f"running {probe.name}", _Loaded.replay, probe)

    def overwritten(self, probe: Probe) -> list[str]:
        return self._loaded().call(f"running {probe.name}", _Loaded.overwritten, probe)

    def settings(self) -> Mapping[str, str]:
        self._loaded()
        return self.effective

    def cache(self, probe: Probe) -> dict[str, Array]:
        """What its cache holds after the probe, with a row for each position."""
        return self._loaded().call(f"running {probe.name}", _Loaded.trace, probe)

    def trace(self, probe: Probe) -> dict[str, Array]:
        taps = tuple({value for file in self._artifact.files.values() for value in modules_of(file).values()})
        with closing(self._variant(loading=replace(self._artifact.loading, taps=taps))) as runner:
            return runner._loaded().call("tracing the artifact", _Loaded.trace, probe)

    def unoptimised(self) -> "Runner | None":
        """The same with the runtime's graph optimisation off, if it can be turned off."""
        if not self._artifact.runtime.optimisation_is_optional:
            return None
        return self._variant(loading=replace(self._artifact.loading, optimise=False))

    def overflows(self, probes: Sequence[Probe]) -> Iterator[str]:
        """Where an fp16 graph would overflow on a device that really computes in fp16."""
        if self._artifact.precision.name != "fp16" or not self._artifact.runtime.hides_overflow:
            return
        self.close()
        with closing(self._variant(loading=replace(self._artifact.loading, watch_range=True))) as runner:
            for probe in probes:
                try:
                    runner.replay(probe)
                except Refused as error:
                    if OverflowError.__name__ not in str(error):
                        raise
                    yield f"On {probe.name}, {error}. The CPU hides that, and a GPU would not. Keep that part in fp32."
                    return

    @contextmanager
    def moved(self, scratch: Path) -> Iterator["Runner"]:
        """The same from a copy of its files in another place."""
        self.close()
        artifact = self._artifact
        home = artifact.files["model"].parent
        files = [file for file in home.rglob("*") if file.is_file()] if artifact.own else artifact.graph_files
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            for file in files:
                copy = Path(name, file.relative_to(home))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            copies = {role: Path(name, file.name) for role, file in artifact.files.items()}
            with closing(self._variant(files=copies)) as runner:
                yield runner

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _variant(self, **changes: Any) -> "Runner":
        return Runner(replace(self._artifact, **changes), self._subject, self._launcher)

    def _loaded(self) -> Worker:
        if self._worker is None:
            subject = self._subject
            self._worker = Worker(self._launcher).hold(
                "loading the artifact", _load, self._artifact, replace(subject, known={})
            )
            self.effective = self._worker.call("reading the runtime's settings", _Loaded.settings)
        return self._worker


class CannotLoad(GateError):
    """The runtime rejects the artifact, so none of its checks can run."""


@dataclass(frozen=True)
class _Loaded:
    driver: Driver
    session: Session

    def replay(self, probe: Probe) -> Answer:
        return self.driver.replay(probe)

    def overwritten(self, probe: Probe) -> list[str]:
        return self.driver.overwritten(probe)

    def trace(self, probe: Probe) -> dict[str, Array]:
        return self.driver.trace(probe)

    def settings(self) -> dict[str, str]:
        return dict(self.session.settings())


def _load(artifact: Artifact, subject: PreparedModel) -> _Loaded:
    sessions = {}
    for role, file in artifact.files.items():
        try:
            sessions[role] = artifact.runtime.load(file, artifact.loading)
        except Exception as error:
            reason = "; ".join(artifact.graphs[role].problems) or summarise(error)
            raise CannotLoad(f"The runtime cannot load {file.name}: {reason}") from None
    tapped = artifact.files.items() if artifact.loading.taps else ()
    taps = {role: {f"module {module}": value for module, value in modules_of(file).items()} for role, file in tapped}
    return _Loaded(subject.task.drive(sessions, artifact.wiring, subject.facts, taps), sessions["model"])
