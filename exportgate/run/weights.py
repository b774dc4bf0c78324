"""What reading an artifact's weights back shows, and whether they make an exact twin."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from exportgate.audit.weights.adapter_share import AdapterShares, adapter_shares
from exportgate.audit.weights.weight_audit import WeightAudit, WeightCoverage, audit_weights
from exportgate.core.arrays import Array
from exportgate.core.digests import code_digest
from exportgate.core.precision import BITS, Activations
from exportgate.models.graph.vision_stages import Memory
from exportgate.models.source import SourceModel
from exportgate.pipelines.probe import Probe
from exportgate.probes.groups import Probes
from exportgate.run.artifact import Artifact
from exportgate.run.prepared_model import PreparedModel, remembered
from exportgate.store.objects import Store
from exportgate.workers.worker import WorkerLauncher


@dataclass(frozen=True)
class ExactTwin:
    """The reference can hold every quantised weight of these graphs, so only activations' rounding is left."""

    graphs: tuple[Path, ...]
    digest: str
    activations: Activations
    # What is left of that if the runtime is told not to round them, where it can be.
    unrounded: Activations | None


@dataclass
class Weights:
    artifact: Artifact
    # Of the artifact's files.
    digest: str
    model: PreparedModel
    store: Store
    launcher: WorkerLauncher
    # The entries of the store that it has used.
    needs: list[str]

    @cached_property
    def audit(self) -> WeightAudit:
        graphs = list(self.artifact.files.values())
        return self.launcher.run("reading the weights", audit_weights, self.model.source.checkpoint, graphs)

    def coverage(self, probes: Probes) -> WeightCoverage:
        """Return which of the matrices that the task needs were matched. It loads the model, unless the store knows."""
        chosen, graphs = _reaching_every_part(probes), tuple(self.artifact.files.values())
        recipe = {**self.model.identity, "code": [self.model.code, code_digest(Path(__file__))], "files": self.digest}
        recipe |= {"probes": [probe.digest() for probe in chosen]}
        work = partial(self.launcher.run, "accounting for the weights", _coverage, self.model.source, chosen, graphs)
        return remembered(self.store, "coverage", WeightCoverage, recipe, work, self.needs)

    @cached_property
    def adapter(self) -> AdapterShares | None:
        """How much of the source's adapter they hold, if it has one."""
        if not (adapter := (checkpoint := self.model.source.checkpoint).adapter):
            return None
        graphs = list(self.artifact.files.values())
        return self.launcher.run("looking for the adapter", adapter_shares, checkpoint, adapter.base, graphs)

    @cached_property
    def exact_twin(self) -> ExactTwin | None:
        """None for wrong weights, which a twin would take in and so hide, and where a runtime's rounding is unknown."""
        artifact, graphs = self.artifact, tuple(self.artifact.files.values())
        if BITS[artifact.precision.name] > 8 or not artifact.runtime.built_in or self.audit.faults:
            return None
        if self.adapter and self.adapter.fault:
            return None
        recipe = {**self.model.identity, "code": self.model.code, "files": self.digest}
        work = partial(self.launcher.run, "fitting the exact twin", _fit, self.model.source, graphs)
        fit = remembered(self.store, "twin", _Fit, recipe, work, self.needs)
        optional = fit.activations == "int8-block" and artifact.runtime.rounding_is_optional
        return fit.activations and ExactTwin(graphs, self.digest, fit.activations, fit.floats if optional else None)


@dataclass(frozen=True)
class _Fit:
    # None if some weights found no place, or if a twin cannot follow how it rounds.
    activations: Activations | None
    floats: Activations


def _fit(source: SourceModel, graphs: tuple[Path, ...]) -> _Fit:
    from exportgate.audit.weights.exact_twin import load_exact_weights
    from exportgate.models.pytorch.loading import load_model

    loaded = load_exact_weights(load_model(source.task, source.checkpoint, whole=True), graphs)
    return _Fit(loaded.activations if loaded.share == 1 else None, "fp16" if loaded.half else "fp32")


def _reaching_every_part(probes: Probes) -> list[Probe]:
    """Return a small probe, those with an image, and one for each other output that the artifact has."""
    with_images = [probe for probe in probes.among(["text"]) if probe.plan and probe.plan.images]
    by_output: dict[str, Probe] = {}
    for probe in probes.among(["outputs"]):
        by_output.setdefault(probe.output, probe)
    return [probes.smallest, *with_images, *by_output.values()]


def _coverage(source: SourceModel, probes: Sequence[Probe], graphs: tuple[Path, ...]) -> WeightCoverage:
    from exportgate.audit.weights.coverage import weight_coverage
    from exportgate.models.pytorch.loading import load_model

    model = load_model(source.task, source.checkpoint, whole=True)
    driver = source.eager_model(model)

    def run() -> list[Array]:
        # A driver remembers the features of each image that it has seen.
        fresh = replace(driver, memory=Memory())
        answers = [fresh.answer(probe) for probe in probes]
        return [output for answer in answers for output in (answer.sketch, *answer.extras.values())]

    return weight_coverage(model, run, graphs)
