"""An export on disk, ours or anyone's, and what its files show without running it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

from exportgate.core.digests import file_digest, value_digest
from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.core.precision import Activations, Precision
from exportgate.graphs.signature import Graph
from exportgate.make.target import Target, traits_of
from exportgate.matrix.schema import Foreign
from exportgate.models.graph.wiring import Wiring
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import PROBABILITIES, ExportTraits
from exportgate.run.extra_graphs import ExtraGraphs, Layout, find_extra_graphs
from exportgate.run.foreign import Location, find_foreign, find_in_folder, foreign_runtime
from exportgate.runtimes.base import Loading, Runtime
from exportgate.store.objects import Store
from exportgate.tasks.heads.sentence_modules import OUTPUT
from exportgate.workers.worker import WorkerLauncher

# Smaller matrices are tables and masks more often than weights.
_SMALLEST_MATRIX = 1024


@dataclass(frozen=True)
class Artifact:
    location: Location
    runtime: Runtime
    # Graph files by their role, and what each holds.
    files: Mapping[str, Path]
    graphs: Mapping[str, Graph]
    wiring: Wiring
    limits: Limits
    precision: Precision
    loading: Loading
    # Whether exportgate made it, and so promises its signature and its companions.
    own: bool
    traits: ExportTraits
    # What one of our own folders holds for serving libraries.
    extra: ExtraGraphs = field(default_factory=ExtraGraphs)

    @property
    def path(self) -> Path:
        return self.location.path

    @property
    def folder(self) -> Path | None:
        return self.location.folder

    @property
    def graph_files(self) -> list[Path]:
        return list(dict.fromkeys(file for graph in self.graphs.values() for file in graph.files))

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self.graph_files if file.is_file())

    def digest(self, known: Mapping[str, str] | None = None) -> str:
        """Of its graphs and weights. `known` are digests by file name that need not be worked out again."""
        files = (file for file in self.graph_files if file.is_file())
        return value_digest(sorted((known or {}).get(file.name) or file_digest(file) for file in files))[:12]

    @property
    def unchecked(self) -> list[str]:
        """Other graphs in its folder, and other outputs of its own, of which the verdict says nothing."""
        eager = any(graph.whole_model for graph in self.graphs.values())
        outputs = [] if eager else self.wiring.outputs_beside(self.traits.outputs)
        return [*self.location.unchecked, *(f"output {name} not checked" for name in outputs)]


def open_own(target: Target, folder: Path, source: SourceModel, launcher: WorkerLauncher) -> Artifact:
    location, files = find_in_folder(folder, target.runtime, source.task.pipeline)
    if not files:
        raise GateError(
            f"{target.name}'s exporter wrote no {target.runtime.suffix} file. Have it write into job.folder."
        )
    extra = find_extra_graphs(folder, files, source.task.pipeline)
    run_too = {f"{file.name} not checked" for layout in extra.layouts for file in layout.values()}
    location = replace(location, unchecked=tuple(note for note in location.unchecked if note not in run_too))
    loading = Loading(source.task.name, target.precision.name, options=target.settings, source=source.checkpoint)
    loading = replace(loading, every_position=bool(target.settings.get("last_logits")))
    graphs = _inspect(target.runtime, files, loading, launcher)
    wiring = source.wire(graphs, {}, folder)
    stated = (link.limits({**target.settings, "task": source.task.name}) for link in target.chain if link.limits)
    limits = reduce(Limits.within, stated, wiring.limits)
    traits = traits_of(target.settings)
    if OUTPUT in wiring.other_outputs and OUTPUT not in traits.outputs:
        traits = replace(traits, outputs=(*traits.outputs, OUTPUT))
    return Artifact(
        location,
        target.runtime,
        files,
        graphs,
        wiring,
        limits,
        target.precision,
        loading,
        True,
        _as_wired(traits, wiring, source.facts, {}).with_thresholds_of(graphs),
        extra,
    )


def in_layout(artifact: Artifact, layout: Layout, source: SourceModel, launcher: WorkerLauncher) -> Artifact:
    """Return the artifact with another set of its folder's graphs in place of the checked ones."""
    graphs = _inspect(artifact.runtime, layout, artifact.loading, launcher)
    wiring = source.wire(graphs, {}, artifact.folder)
    return replace(artifact, files=layout, graphs=graphs, wiring=wiring, limits=artifact.limits.within(wiring.limits))


def open_foreign(foreign: Foreign, source: SourceModel, store: Store, launcher: WorkerLauncher) -> Artifact:
    runtime = foreign_runtime(foreign)
    location, files = find_foreign(foreign, source.task.pipeline, store, launcher)
    loading = Loading(source.task.name)
    graphs = _inspect(runtime, files, loading, launcher)
    wiring = source.wire(graphs, foreign.names, location.folder)
    limits = wiring.limits.within(foreign.limits)
    name = foreign.precision or stored_precision(graphs, source.facts) or "fp32"
    precision = replace(Precision.claimed(name), activations=_activations(graphs))
    loading = replace(loading, precision=name)
    traits = _as_wired(ExportTraits(outputs=wiring.other_outputs), wiring, source.facts, foreign.transforms)
    traits = traits.with_thresholds_of(graphs)
    return Artifact(location, runtime, files, graphs, wiring, limits, precision, loading, False, traits)


def _as_wired(traits: ExportTraits, wiring: Wiring, facts: Facts, declared: Mapping[str, str]) -> ExportTraits:
    outputs = [wiring.output, *traits.outputs]
    if unknown := [name for name in declared if name not in outputs]:
        raise GateError(f"`transforms` names {unknown[0]}, and its checked outputs are {', '.join(outputs)}. Name one.")
    transforms = {**({PROBABILITIES: facts.probabilities} if PROBABILITIES in outputs else {}), **declared}
    usual = wiring.output in ("logits", "last_hidden_state")
    positions = bool(wiring.decoder and "position_ids" in wiring.decoder.prompt[0].inputs)
    return replace(
        traits, main="" if usual else wiring.output, transforms=tuple(transforms.items()), takes_positions=positions
    )


def stored_precision(graphs: Mapping[str, Graph], facts: Facts) -> str | None:
    """The precision of most of the matrices."""
    smallest = min([_SMALLEST_MATRIX, *facts.parameters.matrices])
    weights = [weight for graph in graphs.values() for weight in graph.weights or () if weight.count >= smallest]
    return Counter(weight.precision for weight in weights).most_common(1)[0][0] if weights else None


def _activations(graphs: Mapping[str, Graph]) -> Activations | None:
    """The coarsest rounding that a quantised graph's operators may do. None if one scale covers a whole tensor."""
    operators = frozenset().union(*(graph.operators for graph in graphs.values()))
    if operators & {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear", "QAttention", "FakeQuantize"}:
        return None
    # ONNX Runtime fuses a DequantizeLinear and its MatMul into a MatMulNBits.
    return "int8-block" if operators & {"MatMulNBits", "DequantizeLinear", "QMoE"} else "fp16"


def _inspect(
    runtime: Runtime, files: Mapping[str, Path], loading: Loading, launcher: WorkerLauncher
) -> dict[str, Graph]:
    return launcher.run(f"reading {files['model'].name}", _inspect_each, runtime, files, loading)


def _inspect_each(runtime: Runtime, files: Mapping[str, Path], loading: Loading) -> dict[str, Graph]:
    return {role: runtime.inspect(file, loading) for role, file in files.items()}
