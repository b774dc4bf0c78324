"""Reads the dataflow of an ONNX graph."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from exportgate.core.arrays import Array
from exportgate.graphs.dataflow import Constant, Dataflow, Dimension, Operation
from exportgate.graphs.signature import SizeAxis

# Shape inference needs the values of no tensor that is larger than this.
_LARGEST_SHAPE_TENSOR = 64
# Operators whose older versions take these inputs as attributes.
_FORMER_ATTRIBUTES = {"Slice": ("starts", "ends", "axes"), "Clip": ("min", "max")}

# From a value's name in one graph to its name in the dataflow.
Scope = Mapping[str, str]


def onnx_dataflow(model: Any, folder: Path) -> Dataflow:
    """Return the dataflow of a model that was loaded from `folder` without its external data."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    reader = _Reader(folder)
    reader.add_graph(model.graph, {}, "")
    inputs = [value.name for value in model.graph.input if value.name not in reader.constants]
    return Dataflow(inputs, reader.operations, reader.constants, _Shapes(model, reader.own_names).of)


def subgraphs(graph: Any) -> Iterator[Any]:
    """Yield a graph, and then every graph that is nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from subgraphs(attribute.g)


class _Reader:
    """Collects the operations and constants of a graph and of its subgraphs, as one flat list."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.operations: list[Operation] = []
        self.constants: dict[str, Constant] = {}
        # Two subgraphs may use one name, so each one's values get a prefix. These are their names without it.
        self.own_names: dict[str, str] = {}

    def add_graph(self, graph: Any, outer: Scope, prefix: str) -> list[str]:
        """Add a graph's nodes, and return the names of its outputs."""
        defined = [value.name for value in (*graph.input, *graph.initializer)]
        defined += [name for node in graph.node for name in node.output if name]
        self.own_names |= {prefix + name: name for name in defined}
        scope = {**outer, **{name: prefix + name for name in defined}}
        for tensor in graph.initializer:
            self._add_tensor(scope[tensor.name], tensor)
        for node in graph.node:
            self._add_node(node, scope)
        return [scope.get(value.name, "") for value in graph.output]

    def _add_node(self, node: Any, scope: Scope) -> None:
        inputs = [scope.get(name, "") for name in node.input]
        outputs = tuple(scope.get(name, "") for name in node.output)
        if node.op_type == "Constant":
            self._add_attribute(outputs[0], node.attribute[0])
            return
        bodies = [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]
        if bodies:
            self._add_control_flow(node.op_type, bodies, inputs, outputs, scope)
            return
        if node.op_type in _FORMER_ATTRIBUTES and node.attribute:
            inputs = [inputs[0], *self._attributes_as_inputs(node, outputs[0])]
        numbers = {each.name: each.i for each in node.attribute if each.type == onnx.AttributeProto.INT}
        self.operations.append(Operation(node.op_type, tuple(inputs), outputs, numbers))

    def _add_control_flow(
        self, operator: str, bodies: list[Any], inputs: list[str], outputs: tuple[str, ...], scope: Scope
    ) -> None:
        """Add the bodies of an If, a Loop or a Scan. Each output of an If becomes a Where of its two branches'."""
        results = []
        for number, body in enumerate(bodies):
            prefix = f"{outputs[0]}/{number}/"
            # A Loop's counter takes the place of its trip count, so a counter up to a size counts as that size.
            for outer_name, value in zip(inputs, body.input, strict=False):
                self.operations.append(Operation("Identity", (outer_name,), (prefix + value.name,)))
            results.append(self.add_graph(body, scope, prefix))
        if operator == "If":
            for output, *branches in zip(outputs, *results, strict=False):
                self.operations.append(Operation("Where", (inputs[0], *branches), (output,)))

    def _attributes_as_inputs(self, node: Any, output: str) -> list[str]:
        for attribute in node.attribute:
            self._add_attribute(f"{output}/{attribute.name}", attribute)
        names = [f"{output}/{name}" for name in _FORMER_ATTRIBUTES[node.op_type]]
        return [name if name in self.constants else "" for name in names]

    def _add_attribute(self, name: str, attribute: Any) -> None:
        if attribute.type == onnx.AttributeProto.TENSOR:
            self._add_tensor(name, attribute.t)
            return
        values = np.array(onnx.helper.get_attribute_value(attribute))
        self.constants[name] = Constant(values.shape, lambda: values)

    def _add_tensor(self, name: str, tensor: Any) -> None:
        self.constants[name] = Constant(tuple(tensor.dims), partial(_values, tensor, self._folder))


def _values(tensor: Any, folder: Path) -> Array | None:
    # Reading external data changes the tensor. onnx itself refuses a file outside the folder.
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    try:
        return np.asarray(onnx.numpy_helper.to_array(copy, str(folder)))
    except (OSError, ValueError, TypeError, onnx.checker.ValidationError):
        return None


class _Shapes:
    """The shapes of a model's values: as the file states them, or else as ONNX infers them."""

    def __init__(self, model: Any, own_names: Mapping[str, str]) -> None:
        self._model = model
        self._own_names = own_names
        self._stated = _stated_shapes(model)
        self._input_axes = _input_axes(model.graph)

    def of(self, name: str) -> tuple[Dimension, ...] | None:
        name = self._own_names.get(name, name)
        shape = self._stated[name] if name in self._stated else self._inferred.get(name)
        if shape is None:
            return None
        return tuple(self._dimension(axis) for axis in shape.dim)

    def _dimension(self, axis: Any) -> Dimension:
        if axis.dim_value > 0:
            return int(axis.dim_value)
        if axis.dim_param in self._input_axes:
            return self._input_axes[axis.dim_param]
        # torch.export names an axis by a formula, such as "past_length + sequence_length".
        lengths = [name for name, kind in self._input_axes.items() if kind is SizeAxis.LENGTH]
        return SizeAxis.LENGTH if any(name in axis.dim_param for name in lengths) else None

    @cached_property
    def _inferred(self) -> dict[str, Any]:
        try:
            return _stated_shapes(onnx.shape_inference.infer_shapes(_without_weights(self._model), data_prop=True))
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return {}


def _stated_shapes(model: Any) -> dict[str, Any]:
    shapes = {}
    for graph in subgraphs(model.graph):
        for value in (*graph.input, *graph.value_info, *graph.output):
            if value.type.tensor_type.HasField("shape"):
                shapes[value.name] = value.type.tensor_type.shape
    return shapes


def _input_axes(graph: Any) -> dict[str, SizeAxis]:
    """Return what each named axis of the inputs is. An input with several axes begins with the batch."""
    names = [axis.dim_param for value in graph.input for axis in value.type.tensor_type.shape.dim]
    axes = {name: SizeAxis.LENGTH for name in names if name}
    for value in graph.input:
        shape = value.type.tensor_type.shape.dim
        if len(shape) > 1 and shape[0].dim_param:
            axes[shape[0].dim_param] = SizeAxis.BATCH
    return axes


def _without_weights(model: Any) -> Any:
    """Return a copy in which each weight is an input, since shape inference copies all that it is given."""
    graph = model.graph
    inputs = {value.name: value for value in graph.input}
    small = []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _LARGEST_SHAPE_TENSOR and tensor.data_location != onnx.TensorProto.EXTERNAL:
            small.append(tensor)
        else:
            inputs[tensor.name] = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
    light = onnx.helper.make_graph(
        graph.node, graph.name, list(inputs.values()), graph.output, small, value_info=graph.value_info
    )
    return onnx.helper.make_model(light, opset_imports=model.opset_import, ir_version=model.ir_version)
