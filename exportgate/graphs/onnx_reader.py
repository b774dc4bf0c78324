"""What an ONNX file holds, read without loading its weights."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from exportgate.core.errors import GateError, summarise
from exportgate.graphs.onnx_dataflow import onnx_dataflow, subgraphs
from exportgate.graphs.onnx_weights import ALIGNMENT, find_weights, inspect_weight_files
from exportgate.graphs.signature import Graph, Port, SizeThreshold, structure_digest
from exportgate.graphs.size_thresholds import find_thresholds

_STANDARD_DOMAINS = ("", "ai.onnx")
# The beginnings of the names of the operators that draw random numbers.
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


def read_graph(file: Path) -> Graph:
    """Return the ports, weights, operators and flaws of the graph in an ONNX file."""
    try:
        model = onnx.load(file, load_external_data=False)
    except Exception as error:
        raise GateError(f"{file} is not a whole ONNX file ({summarise(error, 120)}). Export it again.") from None
    nodes = [node for graph in subgraphs(model.graph) for node in graph.node]
    nodes_in_functions = [node for function in model.functions for node in function.node]
    tensors = _stored_tensors(model, nodes)
    weight_files = inspect_weight_files(file.parent, tensors.values())
    opsets = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    weights = find_weights(tensors, nodes)
    random_nodes = _random_nodes([*nodes, *nodes_in_functions], tensors)
    thresholds = _size_thresholds(model, file.parent)
    # This comes last, since it changes the model.
    problems = weight_files.problems or _checker_objections(model)
    return Graph(
        inputs={value.name: _port(value) for value in model.graph.input if value.name not in tensors},
        outputs={value.name: _port(value) for value in model.graph.output},
        files=(file, *weight_files.files),
        weights=weights,
        stray_bytes=weight_files.stray_bytes,
        operators=frozenset(node.op_type for node in nodes),
        opset=opsets[0] if opsets else None,
        random_nodes=random_nodes,
        problems=problems,
        size_thresholds=thresholds,
        structure=structure_digest((node.op_type for node in nodes), weights),
    )


def _stored_tensors(model: Any, nodes: Sequence[Any]) -> dict[str, Any]:
    """Return the initializers and the values of Constant nodes, by name."""
    tensors = {tensor.name: tensor for graph in subgraphs(model.graph) for tensor in graph.initializer}
    for node in nodes:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.name == "value":
                tensors[node.output[0]] = attribute.t
    return tensors


def _size_thresholds(model: Any, folder: Path) -> tuple[SizeThreshold, ...] | None:
    try:
        return find_thresholds(onnx_dataflow(model, folder))
    except (LookupError, ValueError, RuntimeError, onnx.checker.ValidationError):
        # A malformed graph is the checker's to describe. If it runs all the same, it is probed as an unreadable one.
        return None


def _port(value: Any) -> Port:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "float32"
    return Port(dtype, tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim))


def _random_nodes(nodes: Sequence[Any], tensors: Mapping[str, Any]) -> tuple[str, ...]:
    found = []
    for node in nodes:
        if node.op_type.startswith(_RANDOM_OPERATORS):
            found.append(f"{node.op_type} {node.name or node.output[0]}")
        elif node.op_type == "Dropout" and _drops(node, tensors):
            # ONNX Runtime's optimiser deletes a Dropout even in training mode, and other runtimes keep it.
            found.append(f"{node.op_type} {node.name or node.output[0]} (in training mode)")
    return tuple(found)


def _drops(dropout: Any, tensors: Mapping[str, Any]) -> bool:
    """Return whether a Dropout may be in training mode with a ratio above zero."""
    if len(dropout.input) < 3 or not dropout.input[2]:
        return False
    ratio, training_mode = dropout.input[1:3]
    return not _is_zero(tensors.get(training_mode)) and not _is_zero(tensors.get(ratio))


def _is_zero(tensor: Any) -> bool:
    if tensor is None or tensor.data_location == onnx.TensorProto.EXTERNAL:
        return False
    return not onnx.numpy_helper.to_array(tensor).any()


def _checker_objections(model: Any) -> tuple[str, ...]:
    """Return what the ONNX checker finds wrong with the structure. This changes `model`."""
    for graph in subgraphs(model.graph):
        # The checker would look for weight files in the working folder, and they have been checked already.
        for tensor in graph.initializer:
            if tensor.data_location == onnx.TensorProto.EXTERNAL or len(tensor.raw_data) > ALIGNMENT:
                tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, onnx.TensorProto.FLOAT, [1], [0.0]))
        for node in graph.node:
            # ONNX Runtime keeps this operator of its own in the standard domain, where the checker rejects it.
            if node.op_type == "SimplifiedLayerNormalization":
                node.domain = "onnxruntime"
    model.opset_import.add(domain="onnxruntime", version=1)
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        return (f"the ONNX checker rejects it: {summarise(error, 200)}",)
    return ()
