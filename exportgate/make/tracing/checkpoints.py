"""From a checkpoint to ONNX graphs.

Tracing takes seconds for each layer. Where it is safe, one layer of each kind is traced with the weights as inputs and
then repeated. That graph is stored for the architecture, and each checkpoint's weights are bound to it. A model with
an adapter that is traced whole is stored so too, since the next adapter on its base differs only in weights.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from exportgate.graphs.module_outputs import read_modules, write_modules
from exportgate.make.patches.experts import keep_dense
from exportgate.make.target import Job, traits_of
from exportgate.make.tracing.layer_repetition import Irregular, repeat_layers
from exportgate.make.tracing.sentence_graph import with_sentence_embedding
from exportgate.make.tracing.stacks import Stack, find_stacks, shortened
from exportgate.make.tracing.stage_functions import traceables
from exportgate.make.tracing.to_onnx import fold_transposed_weights, trace
from exportgate.models.pytorch.loading import load_model

# The model types on which `python -m benchmarks.layer_repetition` shows that both ways give the same outputs.
REPEATABLE_TYPES = {"gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3"}
REPEATABLE_TYPES |= {"bert", "distilbert", "t5", "vit", "vit+trocr", "whisper"}
# Graphs by their file's name, and for each the name of each module's output.
Made = tuple[dict[str, Any], dict[str, dict[str, str]]]


def make_graphs(job: Job) -> Made:
    model = job.source.task.head.completed(load_model(job.source.task, job.checkpoint), job.checkpoint.folder)
    if job.options["dense_experts"]:
        keep_dense(model)
    if architecture(model) in REPEATABLE_TYPES and not job.options["trace_whole"]:
        try:
            # An inner hidden state is asked for by its number among all the layers.
            return _shared(model, job, [] if "layer" in job.options else find_stacks(model))
        except Irregular as value:
            print(f"{value} crosses from one layer to another, so the whole model is traced")
    recurrent = job.source.facts.decoder and job.source.facts.decoder.replaces_state
    if job.checkpoint.adapter and architecture(model) and not (recurrent or job.options["trace_whole"]):
        return _shared(model, job, [])
    return _traced(model, job, weightless=False)


def architecture(model: Any) -> str | None:
    """None for code that is not transformers' own, whatever it calls itself."""
    if not type(model).__module__.startswith("transformers.models."):
        return None
    config = model.config
    if config.model_type == "vision-encoder-decoder":
        return f"{config.encoder.model_type}+{config.decoder.model_type}"
    return str(config.model_type)


def _traced(model: Any, job: Job, weightless: bool) -> Made:
    source, traits = job.source, traits_of(job.options)
    stages = traceables(source.task.pipeline, model, source.facts, traits, job.options["trace_length"])
    if hasattr(model, "sentence"):
        stages = {name: with_sentence_embedding(each, model) for name, each in stages.items()}
    traced = {name: trace(each, job.options["opset"], weightless) for name, each in stages.items()}
    return {name: pair[0] for name, pair in traced.items()}, {name: pair[1] for name, pair in traced.items()}


def _shared(model: Any, job: Job, stacks: Sequence[Stack]) -> Made:
    def build(folder: Path) -> None:
        with shortened(model, stacks):
            graphs, modules = _traced(model, job, weightless=True)
        for name, graph in graphs.items():
            for stack in stacks:
                repeat_layers(graph.graph, modules[name], stack)
            ir.save(graph, folder / name)
        write_modules(folder, modules)

    weights = {f"model.{name}": value for name, value in model.state_dict().items()}
    first: dict[int, str] = {}
    ties = {name: first.setdefault(value.data_ptr(), name) for name, value in weights.items()}
    shapes = {name: [tie, *weights[name].shape] for name, tie in ties.items()}
    config = _without_provenance(json.loads(model.config.to_json_string(use_diff=False)))
    key = {"class": type(model).__name__, "config": config, "weights": shapes}
    folder = job.shared({**key, "after": repr(getattr(model, "sentence", None))}, build)
    graphs = {file.name: ir.load(file) for file in sorted(folder.glob("*.onnx"))}
    for graph in graphs.values():
        _bind(graph.graph, weights, ties)
        fold_transposed_weights(graph)
    return graphs, read_modules(folder)


def _without_provenance(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: _without_provenance(v) for k, v in config.items() if k not in ("_name_or_path", "transformers_version")}


def _bind(graph: Any, weights: Mapping[str, Any], ties: Mapping[str, str]) -> None:
    bound: dict[str, Any] = {}
    for value in [value for value in graph.inputs if value.name in weights]:
        graph.inputs.remove(value)
        if ties[value.name] in bound:
            value.replace_all_uses_with(bound[ties[value.name]])
        elif value.uses():
            value.const_value = ir.Tensor(weights[value.name].numpy(), name=value.name)
            graph.register_initializer(value)
            bound[ties[value.name]] = value
