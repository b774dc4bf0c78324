"""Graphs with no weights, which the store keeps for an architecture, and to which a checkpoint's weights are bound."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from exportgate.graphs.module_outputs import read_modules, write_modules
from exportgate.make.target import Job
from exportgate.make.tracing.layer_repetition import repeat_layers
from exportgate.make.tracing.stacks import LayerStack, shortened
from exportgate.make.tracing.stages import PipelineGraphs, trace_stages
from exportgate.make.tracing.to_onnx import fold_transposed_weights

# These say where a config came from, and change no graph.
_PROVENANCE_FIELDS = ("_name_or_path", "transformers_version")


def bind_shared_graphs(model: Any, job: Job, stacks: Sequence[LayerStack]) -> PipelineGraphs:
    """Return the architecture's graphs with the model's weights. They are traced only if the store lacks them.

    Of each of the `stacks`, only the first few layers are traced.
    """
    # A graph knows a weight by its path in the `StageModule`.
    weights = {f"model.{name}": weight for name, weight in model.state_dict().items()}
    first_names = _first_names(weights)
    key = _architecture_key(model, weights, first_names)
    folder = job.shared(key, partial(_write_without_weights, model, job, stacks))

    graphs = {file.name: ir.load(file) for file in sorted(folder.glob("*.onnx"))}
    for graph in graphs.values():
        _bind_weights(graph.graph, weights, first_names)
        fold_transposed_weights(graph)
    return PipelineGraphs(graphs, read_modules(folder))


def _write_without_weights(model: Any, job: Job, stacks: Sequence[LayerStack], folder: Path) -> None:
    with shortened(model, stacks):
        traced = trace_stages(model, job, weights_as_inputs=True)
    for file_name, graph in traced.graphs.items():
        for stack in stacks:
            repeat_layers(graph.graph, traced.module_outputs[file_name], stack)
        ir.save(graph, folder / file_name)
    write_modules(folder, traced.module_outputs)


def _first_names(weights: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Return, for each weight, the first name that its tensor has. Tied weights have the same."""
    name_at_address: dict[int, str] = {}
    first_names = {}
    for name, weight in weights.items():
        first_names[name] = name_at_address.setdefault(weight.data_ptr(), name)
    return first_names


def _architecture_key(
    model: Any, weights: Mapping[str, torch.Tensor], first_names: Mapping[str, str]
) -> dict[str, Any]:
    """Return all that decides the model's graphs, apart from the values of its weights, for the store's key."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    return {
        "class": type(model).__name__,
        "config": _without_provenance(config),
        "weights": {name: [first_names[name], *weight.shape] for name, weight in weights.items()},
        # The modules that sentence-transformers runs after the model.
        "after": repr(getattr(model, "sentence", None)),
    }


def _without_provenance(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {name: _without_provenance(value) for name, value in config.items() if name not in _PROVENANCE_FIELDS}


def _bind_weights(graph: Any, weights: Mapping[str, torch.Tensor], first_names: Mapping[str, str]) -> None:
    """Turn the graph's inputs for weights into initializers. Tied weights become one, and unused ones are dropped."""
    initializers: dict[str, Any] = {}
    for value in list(graph.inputs):
        if value.name not in weights:
            continue
        graph.inputs.remove(value)
        first_name = first_names[value.name]
        if first_name in initializers:
            value.replace_all_uses_with(initializers[first_name])
        elif value.uses():
            value.const_value = ir.Tensor(weights[value.name].numpy(), name=value.name)
            graph.register_initializer(value)
            initializers[first_name] = value
