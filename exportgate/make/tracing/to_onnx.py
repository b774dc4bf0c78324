"""Traces one stage into an ONNX graph whose ports and free axes have names."""

import ast
import gc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from exportgate.make.rewrites.grouped_products import lower_grouped_products
from exportgate.make.rewrites.scans import lower_scans
from exportgate.make.tracing.traceable import FreeAxes, Traceable


@dataclass(frozen=True)
class TracedGraph:
    """One stage as an ONNX model."""

    model: ir.Model
    # For the path of each PyTorch module, the name of the value that is its output.
    module_outputs: dict[str, str]


def trace(traceable: Traceable, opset: int, weights_as_inputs: bool = False) -> TracedGraph:
    """Return the stage's graph. With `weights_as_inputs` it holds no weights, and takes each by its name."""
    return convert(capture(traceable), traceable, opset, weights_as_inputs)


def capture(traceable: Traceable) -> Any:
    """Return torch.export's program for the stage."""
    speed_up_tracing()
    dynamic_axes = []
    for name in traceable.example:
        dynamic_axes.append(dict.fromkeys(traceable.axes.get(name, ()), torch.export.Dim.DYNAMIC))
    example = list(traceable.example.values())
    with torch.no_grad():
        return torch.export.export(traceable.module, (example,), dynamic_shapes=(dynamic_axes,))


def convert(captured: Any, traceable: Traceable, opset: int, weights_as_inputs: bool = False) -> TracedGraph:
    """Return the graph of a stage that has been captured."""
    program: Any = torch.onnx.export(
        captured,
        input_names=list(traceable.example),
        output_names=traceable.outputs,
        opset_version=opset,
        optimize=False,
        verbose=False,
    )
    # This comes first, since the optimiser would fold weights into constants.
    if weights_as_inputs:
        _turn_into_inputs(program.model.graph, traceable.module.state_dict())
    program.optimize()

    model = program.model
    fold_transposed_weights(model)
    lower_scans(model)
    _name_axes(model.graph, traceable.axes)
    module_outputs = _module_outputs(model.graph)
    lower_grouped_products(model)
    _clear_metadata(model)
    return TracedGraph(model, module_outputs)


def fold_transposed_weights(model: Any) -> None:
    """Store each weight that is only ever transposed as its transpose. A tied weight keeps its Transpose node.

    onnxscript's optimiser leaves large weights alone, and quantisers would then miss them.
    """
    for node in list(model.graph):
        if node.op_type != "Transpose":
            continue
        weight = node.inputs[0]
        if not weight.is_initializer() or len(weight.uses()) != 1:
            continue
        transposed = weight.const_value.numpy().transpose(node.attributes.get_ints("perm"))
        weight.const_value = ir.Tensor(transposed)
        weight.shape = weight.const_value.shape
        node.outputs[0].replace_all_uses_with(weight)
        model.graph.remove(node, safe=True)


def speed_up_tracing() -> None:
    """Change settings of the whole process, which is a worker that ends soon after."""
    # Collecting garbage and recording stack traces take a third of the time.
    gc.disable()
    torch.fx.config.do_not_emit_stack_traces = True
    # With free axes, keeping each operator's result for later costs more than working it out again.
    torch._dynamo.config.fake_tensor_cache_enabled = False


def _turn_into_inputs(graph: Any, weight_names: Iterable[str]) -> None:
    for name in weight_names:
        weight = graph.initializers.pop(name, None)
        if weight is not None:
            weight.const_value = None
            graph.inputs.append(weight)


def _name_axes(graph: Any, axes: Mapping[str, FreeAxes]) -> None:
    """Give the ports' free axes our names, and take PyTorch's symbols from inner values, where they would clash."""
    ports = [*graph.inputs, *graph.outputs]
    for node in graph:
        for value in node.outputs:
            if value not in ports and value.shape is not None:
                value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    for port in ports:
        names = axes.get(port.name, {})
        if names and port.shape is not None:
            port.shape = ir.Shape([names.get(axis, size) for axis, size in enumerate(port.shape)])


def _module_outputs(graph: Any) -> dict[str, str]:
    """Return, for the path of each PyTorch module, the name of the last value that is made inside it."""
    outputs: dict[str, str] = {}
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        # The first two scopes are the `StageModule` and the whole model, and the last is the node itself.
        for scope in scopes[2:-1]:
            outputs[scope.removeprefix("model.")] = node.outputs[0].name
    return outputs


def _clear_metadata(model: Any) -> None:
    passes.ClearMetadataAndDocStringPass()(model)
    # That pass leaves the metadata of values.
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
