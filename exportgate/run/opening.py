"""Reads an export's graphs and works out how to drive them, without loading it in its runtime."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from exportgate.core.errors import GateError
from exportgate.core.limits import Limits
from exportgate.core.precision import Activations, Precision
from exportgate.graphs.signature import Graph
from exportgate.make.target import Target, traits_of
from exportgate.matrix.schema import Foreign
from exportgate.models.artifact import Artifact, stored_precision
from exportgate.models.graph.extra_graphs import ExtraGraphs, Layout, converted_tokenizers_in, find_extra_graphs
from exportgate.models.graph.transformers_manifest import read_decode_trace
from exportgate.models.graph.wiring import Wiring
from exportgate.models.source import SourceModel
from exportgate.pipelines.facts import Facts
from exportgate.pipelines.pipeline import PROBABILITIES, ExportTraits, main_trait
from exportgate.run.foreign import find_foreign, find_in_folder, foreign_runtime
from exportgate.runtimes.base import Loading, Runtime
from exportgate.store.objects import Store
from exportgate.tasks.heads.sentence_modules import OUTPUT
from exportgate.workers.worker import WorkerLauncher

# Operators that round activations with one scale for a whole tensor.
_ROUNDING_BY_TENSOR = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear", "QAttention", "FakeQuantize"}
# Those that may round them in blocks. ONNX Runtime fuses a DequantizeLinear and its MatMul into a MatMulNBits.
_ROUNDING_BY_BLOCK = {"MatMulNBits", "DequantizeLinear", "QMoE"}


def open_own(target: Target, folder: Path, source: SourceModel, launcher: WorkerLauncher) -> Artifact:
    """Return the artifact that a target's exporter wrote into a folder."""
    pipeline = source.task.pipeline
    location, files = find_in_folder(folder, target.runtime, pipeline)
    if not files:
        raise GateError(
            f"{target.name}'s exporter wrote no {target.runtime.suffix} file. Have it write into job.folder."
        )
    extra = find_extra_graphs(folder, files, pipeline)
    checked_as_extra = {f"{file.name} not checked" for layout in extra.layouts for file in layout.values()}
    unchecked = tuple(note for note in location.unchecked if note not in checked_as_extra)

    loading = Loading(
        source.task.name,
        target.precision.name,
        options=target.settings,
        source=source.checkpoint,
        every_position=bool(target.settings.get("last_logits")),
    )
    graphs = _inspect(target.runtime, files, loading, launcher)
    wiring = source.wire(graphs, {}, folder)
    traits = traits_of(target.settings)
    if OUTPUT in wiring.other_outputs and OUTPUT not in traits.outputs:
        traits = replace(traits, outputs=(*traits.outputs, OUTPUT))
    return Artifact(
        location=replace(location, unchecked=unchecked),
        runtime=target.runtime,
        files=files,
        graphs=graphs,
        wiring=wiring,
        limits=wiring.limits.within(promised_limits(target, source.task.name)),
        precision=target.precision,
        loading=loading,
        own=True,
        traits=_as_wired(traits, wiring, source.facts, {}).with_those_of(graphs),
        extra=extra,
    )


def promised_limits(target: Target, task: str) -> Limits:
    """Return the limits that a target, and those that it is made from, state for a task."""
    limits = Limits()
    for link in target.chain:
        if link.limits:
            limits = limits.within(link.limits({**target.settings, "task": task}))
    return limits


def open_foreign(foreign: Foreign, source: SourceModel, store: Store, launcher: WorkerLauncher) -> Artifact:
    """Return an export that was made elsewhere, which is fetched first if it is on the hub."""
    runtime = foreign_runtime(foreign)
    location, files = find_foreign(foreign, source.task.pipeline, store, launcher)
    if (runtime.stands_in_for or runtime.is_gguf) and source.facts.module:
        raise GateError(f"{foreign.path} holds a transformers model's weights. Give an ONNX or OpenVINO export.")
    if runtime.stands_in_for and source.is_recorded:
        cure = "Give --model or `source`, or check it in its server with --endpoint."
        raise GateError(f"{foreign.path} is unpacked into the source's own model, and a recording has none. {cure}")
    loading = Loading(source.task.name, source=source.checkpoint)
    graphs = _inspect(runtime, files, loading, launcher)
    wiring = source.wire(graphs, foreign.names, location.folder)
    precision = foreign.precision or stored_precision(graphs, source.facts) or "fp32"
    # A whole model in PyTorch can give any of its inner values, and none of those is served.
    is_whole_model = graphs["model"].whole_model
    outputs = () if is_whole_model else wiring.other_outputs
    traits = _as_wired(ExportTraits(outputs=outputs), wiring, source.facts, foreign.transforms)
    return Artifact(
        location=location,
        runtime=runtime,
        files=files,
        graphs=graphs,
        wiring=wiring,
        limits=wiring.limits.within(foreign.limits),
        precision=replace(Precision.claimed(precision), activations=_coarsest_activations(graphs, runtime)),
        loading=replace(loading, precision=precision),
        own=False,
        extra=ExtraGraphs(tokenizers=converted_tokenizers_in([location.path]) if source.facts.decoder else None),
        flaws=graphs["model"].problems if is_whole_model else read_decode_trace(files).flaws,
        traits=traits.with_those_of(graphs),
    )


def open_layout(artifact: Artifact, layout: Layout, source: SourceModel, launcher: WorkerLauncher) -> Artifact:
    """Return the artifact with another set of its folder's graphs in place of the checked ones."""
    graphs = _inspect(artifact.runtime, layout, artifact.loading, launcher)
    wiring = source.wire(graphs, {}, artifact.folder)
    return replace(artifact, files=layout, graphs=graphs, wiring=wiring, limits=artifact.limits.within(wiring.limits))


def _as_wired(traits: ExportTraits, wiring: Wiring, facts: Facts, declared: Mapping[str, str]) -> ExportTraits:
    """Return the traits with what the ports show, and with the transforms that the matrix has `declared`."""
    outputs = list(facts.module.scales) if facts.module else [wiring.output, *traits.outputs]
    for name in declared:
        if name not in outputs:
            raise GateError(f"`transforms` names {name}, and its checked outputs are {', '.join(outputs)}. Name one.")
    # A module's output is compared as it is, whatever its name.
    transforms = {PROBABILITIES: facts.probabilities} if PROBABILITIES in outputs and not facts.module else {}
    transforms.update(declared)
    return replace(
        traits,
        main=main_trait(wiring.output),
        transforms=tuple(transforms.items()),
        takes_positions=bool(wiring.decoder and "position_ids" in wiring.decoder.prompt[0].inputs),
    )


def _coarsest_activations(graphs: Mapping[str, Graph], runtime: Runtime) -> Activations | None:
    """Return the coarsest rounding that a quantised graph's operators may do. None if one scale covers a tensor."""
    operators = {operator for graph in graphs.values() for operator in graph.operators}
    if operators & _ROUNDING_BY_TENSOR:
        return None
    return "int8-block" if operators & _ROUNDING_BY_BLOCK or runtime.expands_weights else "fp16"


def _inspect(
    runtime: Runtime, files: Mapping[str, Path], loading: Loading, launcher: WorkerLauncher
) -> dict[str, Graph]:
    graphs = launcher.run(f"reading {files['model'].name}", _inspect_each, runtime, files, loading)
    return read_decode_trace(files).applied_to(graphs)


def _inspect_each(runtime: Runtime, files: Mapping[str, Path], loading: Loading) -> dict[str, Graph]:
    return {role: runtime.inspect(file, loading) for role, file in files.items()}
