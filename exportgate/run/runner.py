"""An artifact loaded in its runtime, as a handle."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from exportgate.core.arrays import Array
from exportgate.core.errors import GateError, Refused, summarise
from exportgate.core.findings import Findings
from exportgate.core.limits import Limits
from exportgate.graphs.module_outputs import modules_of
from exportgate.metrics.answer import Answer
from exportgate.metrics.odds import Losses, Odds
from exportgate.models.base import Features
from exportgate.models.graph.model import GraphModel
from exportgate.models.graph.vision_stages import Memory
from exportgate.models.graph.wiring import Wiring
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Tokens
from exportgate.pipelines.items import Item
from exportgate.pipelines.probe import Probe
from exportgate.probes.judging_reader import spelled
from exportgate.run.artifact import Artifact
from exportgate.workers.worker import Worker, WorkerLauncher

_VERY_LARGE = 1_000_000_000


class Runner:
    """It loads on first use."""

    def __init__(self, artifact: Artifact, source: SourceModel, launcher: WorkerLauncher) -> None:
        self._artifact, self._source, self._launcher = artifact, source, launcher
        self._worker: Worker | None = None
        # What took effect in the runtime, once it is loaded.
        self.effective: Mapping[str, str] = {}

    def logits(self, ids: Sequence[int]) -> Array:
        """The logits [length, vocabulary] for one row of token ids."""
        return self.replay(self._source.probe(ids)).logits

    def replay(self, probe: Probe) -> Answer:
        return self._loaded().call(f"running {probe.name}", GraphModel.answer, probe)

    def replay_with(self, probe: Probe, features: Mapping[Item, Features]) -> Answer:
        """Replay a probe of one row, with these features of its images or recording in place of the processor's."""
        return self._loaded().call(f"running {probe.name}", _replay_with, probe, features)

    def losses(self, probe: Probe, expected: Odds) -> Losses:
        return self._loaded().call(f"running {probe.name}", _losses, probe, expected)

    def spell(self, rows: Sequence[Tokens]) -> list[str]:
        """Each row of ids as text, by the source's tokenizer."""
        return self._launcher.run("spelling tokens", spelled, self._source.checkpoint, rows)

    def overwritten(self, probe: Probe) -> Findings:
        outputs = self._loaded().call(f"running {probe.name}", GraphModel.overwritten, probe)
        return Findings(
            len(outputs), [f"The next call overwrites the output {name}." for name in outputs if outputs[name]]
        )

    def settings(self) -> Mapping[str, str]:
        self._loaded()
        return self.effective

    def cache(self, probe: Probe) -> dict[str, Array]:
        """What its cache holds after the probe, with a row for each position."""
        return self._loaded().call(f"running {probe.name}", GraphModel.trace, probe)

    @property
    def wiring(self) -> Wiring:
        return self._artifact.wiring

    @property
    def limits(self) -> Limits:
        return self._artifact.limits

    @property
    def can_tap(self) -> bool:
        return any(map(modules_of, self._artifact.files.values()))

    def trace(self, probe: Probe) -> dict[str, Array]:
        taps = tuple({value for file in self._artifact.files.values() for value in modules_of(file).values()})
        with closing(self._variant(loading=replace(self._artifact.loading, taps=taps))) as runner:
            return runner._loaded().call("tracing the artifact", GraphModel.trace, probe)

    def of(self, other: Artifact) -> "Runner":
        """Return a runner for other graphs of the same model, on the same device."""
        return Runner(other, self._source, self._launcher)

    def unoptimised(self) -> "Runner | None":
        """The same with the runtime's graph optimisation off, if it can be turned off."""
        if not self._artifact.runtime.optimisation_is_optional:
            return None
        return self._variant(loading=replace(self._artifact.loading, optimise=False))

    def unrounded(self) -> "Runner":
        """The same with its quantised weights multiplied in floats."""
        return self._variant(loading=replace(self._artifact.loading, round_activations=False))

    def last_logits(self, probes: Sequence[Probe]) -> tuple[Array, Array]:
        """From the file as it is, and as the other checks load it, with the head fed every position."""

        def ask(runner: Runner) -> Array:
            with closing(runner):
                call = runner._loaded().call
                return np.concatenate(
                    [row for p in probes for row in call(f"running {p.name}", GraphModel.last_logits, p)]
                )

        every = ask(self)
        return ask(self._variant(loading=replace(self._artifact.loading, every_position=False))), every

    def overflows(self, probes: Sequence[Probe]) -> Findings:
        """Where an fp16 graph would overflow on a device that really computes in fp16."""
        if self._artifact.precision.name != "fp16" or not self._artifact.runtime.hides_overflow:
            return Findings(0)
        self.close()
        with closing(self._variant(loading=replace(self._artifact.loading, watch_range=True))) as runner:
            for probe in probes:
                try:
                    runner.replay(probe)
                except Refused as error:
                    if OverflowError.__name__ not in str(error):
                        raise
                    cure = "The CPU hides that, and a GPU would not. Keep that part in fp32."
                    return Findings(len(probes), [f"On {probe.name}, {error}. {cure}"])
        return Findings(len(probes))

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
        return self.of(replace(self._artifact, **changes))

    def _loaded(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(self._launcher).hold("loading the artifact", _load, self._artifact, self._source)
            self.effective = self._worker.call("reading the runtime's settings", _settings)
        return self._worker


class CannotLoad(GateError):
    """The runtime rejects the artifact, so none of its checks can run."""


def _replay_with(driver: GraphModel, probe: Probe, features: Mapping[Item, Features]) -> Answer:
    def prepare(part: Probe, folder: Path | None) -> Mapping[str, Array]:
        feeds = dict(driver.prepare(part, folder))
        if given := features.get(part.items[0]):
            feeds[given.name] = given.values
        return feeds

    return replace(driver, prepare=prepare, memory=Memory()).answer(probe)


def _losses(driver: GraphModel, probe: Probe, expected: Odds) -> Losses:
    return Losses.estimated(driver.answer(probe), expected)


def _settings(driver: GraphModel) -> dict[str, str]:
    return dict(driver.sessions["model"].settings())


def _load(artifact: Artifact, source: SourceModel) -> GraphModel:
    sessions, loading = {}, replace(artifact.loading, frugal=source.facts.parameters.needed > _VERY_LARGE)
    for role, file in artifact.files.items():
        try:
            sessions[role] = artifact.runtime.load(file, loading)
        except Exception as error:
            reason = "; ".join(artifact.graphs[role].problems) or summarise(error)
            raise CannotLoad(f"The runtime cannot load {file.name}: {reason}") from None
    tapped = artifact.files.items() if artifact.loading.taps else ()
    taps = {role: {f"module {module}": value for module, value in modules_of(file).items()} for role, file in tapped}
    return source.graph_model(sessions, artifact.wiring, taps)
