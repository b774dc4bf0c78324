"""Small pieces that the graph edits share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from exportgate.core.arrays import Array


def constant(graph: Any, name: str, array: Array) -> Any:
    tensor = ir.tensor(array, name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def append(graph: Any, operator: str, *inputs: Any, **attributes: Any) -> Any:
    """Add a node and return its output. `tidy` puts it in its place."""
    domain, _, name = operator.rpartition("::")
    node = ir.node(name, inputs, attributes, domain=domain)
    graph.append(node)
    if domain:
        graph.opset_imports.setdefault(domain, 1)
    return node.outputs[0]


def take_over(old: Any, new: Any) -> None:
    """`new` gets the name and the consumers of `old`."""
    new.name, old.name = old.name, f"{old.name}/replaced"
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def tidy(model: Any) -> None:
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def weight_behind(value: Any) -> tuple[Any, bool] | None:
    """The matrix that a value is, and whether it is transposed on the way, as a tied head's is."""
    producer, transposed = value.producer(), False
    while producer is not None and producer.op_type in ("Transpose", "Identity"):
        transposed ^= producer.op_type == "Transpose"
        value = producer.inputs[0]
        producer = value.producer()
    tensor = value.const_value if value.is_initializer() else None
    return (
        (value, transposed)
        if tensor is not None and len(tensor.shape) == 2 and tensor.dtype.is_floating_point()
        else None
    )


def linear_layers(model: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Each MatMul by a weight, with that weight and whether it is stored as [outputs, inputs]. A Gemm becomes one."""
    for node in list(model.graph):
        found = weight_behind(node.inputs[1]) if node.op_type in ("MatMul", "Gemm") else None
        if found is None:
            continue
        weight, transposed = found
        if node.op_type == "Gemm":
            scales = [node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")]
            if node.attributes.get_int("transA", 0) or scales != [1.0, 1.0]:
                continue
            matrix = node.inputs[1]
            if node.attributes.get_int("transB", 0):
                matrix, transposed = append(model.graph, "Transpose", matrix, perm=[1, 0]), not transposed
            product = append(model.graph, "MatMul", node.inputs[0], matrix)
            biases = [bias for bias in node.inputs[2:] if bias is not None]
            take_over(node.outputs[0], append(model.graph, "Add", product, *biases) if biases else product)
            node = product.producer()
        yield node, weight, transposed


def lookups(model: Any) -> Iterator[tuple[Any, Any]]:
    """Each Gather of rows from an embedding, with that embedding."""
    for node in list(model.graph):
        found = weight_behind(node.inputs[0]) if node.op_type == "Gather" else None
        if found and not found[1] and node.attributes.get_int("axis", 0) == 0:
            yield node, found[0]


def untie(model: Any) -> list[str]:
    """Give each linear layer a plain constant, which is all that ONNX Runtime's quantisers recognise. Their names."""
    layers = list(linear_layers(model))
    for node, weight, transposed in layers:
        if node.inputs[1] is not weight:
            array = weight.const_value.numpy()
            own = constant(model.graph, f"{node.name}/weight", np.ascontiguousarray(array.T if transposed else array))
            node.replace_input_with(1, own)
    tidy(model)
    return [node.name for node, _, _ in layers]
