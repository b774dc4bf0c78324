"""From a PyTorch module to an ONNX graph with named ports and axes."""

import ast
import gc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from exportgate.make.rewrites.grouped_products import lower_grouped_products
from exportgate.make.rewrites.scans import lower_scans


@dataclass(frozen=True)
class Traceable:
    # Its forward takes one list of tensors, and it holds the real model as `model`.
    module: torch.nn.Module
    example: Mapping[str, torch.Tensor]
    outputs: list[str]
    # For each input and output, the names of its free axes.
    axes: Mapping[str, Mapping[int, str]]


def trace(traceable: Traceable, opset: int, weightless: bool) -> tuple[Any, dict[str, str]]:
    """The graph, and the name of each module's output in it. A weightless graph has its weights as inputs."""
    # Collecting garbage and recording stack traces take a third of the time. The process ends soon after.
    gc.disable()
    torch.fx.config.do_not_emit_stack_traces = True
    # With free axes, keeping each operator's result for later costs more than working it out again.
    torch._dynamo.config.fake_tensor_cache_enabled = False
    free = [dict.fromkeys(traceable.axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in traceable.example]
    with torch.no_grad():
        program = torch.export.export(traceable.module, (list(traceable.example.values()),), dynamic_shapes=(free,))
    names: dict[str, Any] = {"input_names": list(traceable.example), "output_names": traceable.outputs}
    exported = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False, **names)
    assert exported is not None
    model = exported.model
    for name in traceable.module.state_dict() if weightless else ():
        if (weight := model.graph.initializers.pop(name, None)) is not None:
            weight.const_value = None
            model.graph.inputs.append(weight)
    exported.optimize()
    model = exported.model
    fold_transposed_weights(model)
    lower_scans(model)
    _name_axes(model.graph, traceable.axes)
    modules = _module_outputs(model.graph)
    lower_grouped_products(model)
    passes.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    return model, modules


def fold_transposed_weights(model: Any) -> None:
    """onnxscript leaves large ones alone, and quantisers then miss them. Tied weights keep their Transpose."""
    for node in list(model.graph):
        if node.op_type == "Transpose" and node.inputs[0].is_initializer() and len(node.inputs[0].uses()) == 1:
            weight = node.inputs[0]
            weight.const_value = ir.Tensor(weight.const_value.numpy().transpose(node.attributes.get_ints("perm")))
            weight.shape = weight.const_value.shape
            node.outputs[0].replace_all_uses_with(weight)
            model.graph.remove(node, safe=True)


def _name_axes(graph: Any, axes: Mapping[str, Mapping[int, str]]) -> None:
    ports = [*graph.inputs, *graph.outputs]
    # torch's symbols for inner values would clash with the names given here.
    for value in (output for node in graph for output in node.outputs):
        if value not in ports and value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    for value in ports:
        names = axes.get(value.name, {})
        if names and value.shape is not None:
            value.shape = ir.Shape([names.get(axis, size) for axis, size in enumerate(value.shape)])


def _module_outputs(graph: Any) -> dict[str, str]:
    """The last value that is made inside each module."""
    found: dict[str, str] = {}
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        found |= {scope.removeprefix("model."): node.outputs[0].name for scope in scopes[2:-1]}
    return found
