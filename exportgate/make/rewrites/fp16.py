"""Mixed precision: weights, matrix products and the cache in fp16.

Norms, softmax, RoPE angles, recurrent state and the residual stream stay in fp32, since those are what overflow or
drift in fp16. So does any product that comes near fp16's largest number on typical input, as T5's do.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append, linear_layers, lookups, tidy
from exportgate.graphs.ports import PAST, PRESENT, is_replaced
from exportgate.make.rewrites.grouped_products import store_in_fp16
from exportgate.make.rewrites.nodes import nodes_of

_FP32 = ir.DataType.FLOAT
_FP16 = ir.DataType.FLOAT16
# These operators only move values about, so a weight or a cache that goes through one is still a weight or a cache.
_MOVES = ("Concat", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# These turn a weight or a cache into activations.
_READS = ("Gather", "MatMul")


def values_around_products(model: ir.Model) -> list[str]:
    """Return the names of what goes into each matrix product and of what comes out, whose sizes are to be watched."""
    names = []
    for product in nodes_of(model.graph, "MatMul", "Gemm"):
        names.append(product.inputs[0].name)
        names.append(product.outputs[0].name)
    return list(dict.fromkeys(names))


def to_fp16(model: ir.Model, large: Collection[str]) -> None:
    """Convert a graph to mixed precision. A product stays in fp32 if its input or its result is named in `large`."""
    graph = model.graph
    weights = {weight for _, weight, _ in linear_layers(model)}
    weights.update(table for _, table in lookups(model))
    store_in_fp16(model)
    tidy(model)
    weights.update(value for value in graph.initializers.values() if _is_stack_of_experts(value))

    weights = {weight for weight in weights if weight.const_value.dtype == _FP32}
    for weight in weights:
        weight.const_value = ir.tensor(weight.const_value.numpy().astype(np.float16), name=weight.name)
    caches = {port for port in graph.inputs if _is_cache(port, PAST) and port.dtype == _FP32}
    fp32_products = {node for node in nodes_of(graph, "MatMul") if _touches(node, large)}

    _spread_fp16(graph, weights | caches, fp32_products)
    _cast_outputs(graph)
    tidy(model)


def _spread_fp16(graph: ir.Graph, weights_and_caches: set[ir.Value], fp32_products: set[ir.Node]) -> None:
    """Run in fp16 each node that moves or reads a weight or a cache, and add a Cast wherever the two types meet."""
    # A node that moves or reads one of the `sources` runs in fp16. What a move gives is a source too.
    sources = set(weights_and_caches)
    in_fp16 = set(weights_and_caches)
    casts: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        if node.op_type == "Shape":
            continue
        fp16_inputs = range(0) if node in fp32_products else _fp16_inputs(node, sources)
        for index, value in enumerate(node.inputs):
            needs_fp16 = index in fp16_inputs
            if value is None or needs_fp16 == (value in in_fp16):
                continue
            if value not in casts:
                casts[value] = append(graph, "Cast", value, to=_FP16 if needs_fp16 else _FP32)
            node.replace_input_with(index, casts[value])
        if fp16_inputs:
            in_fp16.update(node.outputs)
            if node.op_type in _MOVES:
                sources.update(node.outputs)
    for value in in_fp16:
        value.type = ir.TensorType(_FP16)


def _fp16_inputs(node: ir.Node, sources: set[ir.Value]) -> range:
    """Return the places of the inputs that a node is to take in fp16. There are none if it stays in fp32."""
    if node.op_type not in _MOVES and node.op_type not in _READS:
        return range(0)
    # The other operators' further inputs are shapes and indices.
    data_inputs = range(len(node.inputs) if node.op_type in ("Concat", "MatMul") else 1)
    if any(node.inputs[index] in sources for index in data_inputs):
        return data_inputs
    return range(0)


def _cast_outputs(graph: ir.Graph) -> None:
    """Make the cache's outputs fp16, and every other output of floats fp32."""
    for index, output in enumerate(graph.outputs):
        wanted = _FP16 if _is_cache(output, PRESENT) else _FP32
        if output.dtype not in (_FP16, _FP32) or output.dtype == wanted:
            continue
        cast = append(graph, "Cast", output, to=wanted)
        graph.outputs[index] = cast
        cast.name = output.name
        cast.type = ir.TensorType(wanted)
        cast.shape = output.shape
        output.name = f"{output.name}/uncast"


def _is_cache(port: ir.Value, prefix: str) -> bool:
    """Return whether a port holds keys or values, as opposed to recurrent state or anything else."""
    return port.name.startswith(prefix) and not is_replaced(port.name)


def _touches(product: ir.Node, names: Collection[str]) -> bool:
    """Return whether a product's input or its result has one of these names."""
    result = product.outputs[0]
    # What was a Gemm has left its name to the addition of its bias.
    biased = [use.node.outputs[0] for use in result.uses() if use.node.op_type == "Add"]
    return any(value.name in names for value in (product.inputs[0], result, *biased))


def _is_stack_of_experts(weight: ir.Value) -> bool:
    shape = weight.const_value.shape
    is_multiplied = any(use.node.op_type == "MatMul" for use in weight.uses())
    return len(shape) == 3 and min(shape) > 1 and is_multiplied
