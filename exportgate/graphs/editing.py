"""Small steps that the edits of ONNX graphs share. Graphs, nodes and values are those of onnx_ir."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from exportgate.core.arrays import Array


def constant(graph: Any, name: str, array: Array) -> Any:
    """Add an initializer and return it."""
    tensor = ir.tensor(array, name=name)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def append(graph: Any, operator: str, *inputs: Any, **attributes: Any) -> Any:
    """Add a node, such as "Add" or "com.microsoft::Gelu", and return its output. `tidy` puts it in its place."""
    domain, _, name = operator.rpartition("::")
    node = ir.node(name, inputs, attributes, domain=domain)
    graph.append(node)
    if domain:
        graph.opset_imports.setdefault(domain, 1)
    return node.outputs[0]


def take_over(old: Any, new: Any) -> None:
    """Give the value `new` the name, the type and the consumers of `old`."""
    name = old.name
    old.name = f"{name}/replaced"
    new.name = name
    new.type = old.type
    new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def tidy(model: Any) -> None:
    """Sort a model's nodes after an edit, remove the unused ones, and make all names distinct."""
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)


def weight_behind(value: Any) -> tuple[Any, bool] | None:
    """Return the stored matrix that a value is, if any, and whether it is transposed on the way, as a tied head is."""
    transposed = False
    producer = value.producer()
    while producer is not None and producer.op_type in ("Transpose", "Identity"):
        if producer.op_type == "Transpose":
            transposed = not transposed
        value = producer.inputs[0]
        producer = value.producer()
    tensor = value.const_value if value.is_initializer() else None
    if tensor is None or len(tensor.shape) != 2 or not tensor.dtype.is_floating_point():
        return None
    return value, transposed


def linear_layers(model: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Yield each MatMul by a weight, that weight, and whether it is stored as [outputs, inputs].

    Each plain Gemm is turned into such a MatMul on the way.
    """
    for node in list(model.graph):
        if node.op_type not in ("MatMul", "Gemm"):
            continue
        found = weight_behind(node.inputs[1])
        if found is None:
            continue
        weight, transposed = found
        if node.op_type == "MatMul":
            yield node, weight, transposed
        elif _is_plain_gemm(node):
            gemm_transposes = bool(node.attributes.get_int("transB", 0))
            yield _as_matmul(model.graph, node), weight, transposed != gemm_transposes


def lookups(model: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each Gather of rows from an embedding, with that embedding."""
    for node in list(model.graph):
        if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
            continue
        found = weight_behind(node.inputs[0])
        if found is None:
            continue
        embedding, transposed = found
        if not transposed:
            yield node, embedding


def untie(model: Any) -> list[str]:
    """Give each linear layer a plain constant as its weight, and return the names of the layers' nodes.

    ONNX Runtime's quantisers do not recognise a weight behind a Transpose or an Identity, as a tied head's is.
    """
    layers = list(linear_layers(model))
    for node, weight, transposed in layers:
        if node.inputs[1] is not weight:
            array = weight.const_value.numpy()
            own = constant(model.graph, f"{node.name}/weight", np.ascontiguousarray(array.T if transposed else array))
            node.replace_input_with(1, own)
    tidy(model)
    return [node.name for node, _, _ in layers]


def _is_plain_gemm(gemm: Any) -> bool:
    """Return whether a Gemm neither scales anything nor transposes its input."""
    is_scaled = any(gemm.attributes.get_float(name, 1.0) != 1.0 for name in ("alpha", "beta"))
    return not is_scaled and not gemm.attributes.get_int("transA", 0)


def _as_matmul(graph: Any, gemm: Any) -> Any:
    """Put a MatMul and an Add in the place of a Gemm, and return the MatMul."""
    matrix = gemm.inputs[1]
    if gemm.attributes.get_int("transB", 0):
        matrix = append(graph, "Transpose", matrix, perm=[1, 0])
    product = append(graph, "MatMul", gemm.inputs[0], matrix)
    biases = [bias for bias in gemm.inputs[2:] if bias is not None]
    result = append(graph, "Add", product, *biases) if biases else product
    take_over(gemm.outputs[0], result)
    return product.producer()
