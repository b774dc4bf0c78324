"""Mixed precision: weights, matrix products and the cache in fp16.

Norms, softmax, RoPE angles, recurrent state and the residual stream stay in fp32, since those are what overflow or
drift in fp16. So does any product that comes near fp16's largest number on typical input, as T5's do.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append, linear_layers, lookups, tidy
from exportgate.graphs.ports import PAST, PRESENT, is_replaced
from exportgate.make.rewrites.grouped_products import store_in_fp16

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Operators that only move their first input's values about.
_MOVES = ("Expand", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def products(model: Any) -> list[str]:
    """The names of what goes into each matrix product, and of what comes out."""
    nodes = [node for node in model.graph if node.op_type in ("MatMul", "Gemm")]
    return list(dict.fromkeys(value.name for node in nodes for value in (node.inputs[0], node.outputs[0])))


def to_fp16(model: Any, large: Collection[str]) -> None:
    """A product stays in fp32 if its input or its result is one of the `large` values."""
    graph = model.graph
    layers, tables = list(linear_layers(model)), list(lookups(model))
    store_in_fp16(model)
    tidy(model)
    wide = {node for node in graph if node.op_type == "MatMul" and _touches(node, large)}
    stacks = [value for value in graph.initializers.values() if _is_stack_of_experts(value)]
    weights = {*(weight for _, weight, _ in layers), *(table for _, table in tables), *stacks}
    weights = {weight for weight in weights if weight.const_value.dtype == _FLOAT}
    pasts = [value for value in graph.inputs if value.name.startswith(PAST) and not is_replaced(value.name)]
    caches = {value for value in pasts if value.dtype == _FLOAT}
    for weight in weights:
        weight.const_value = ir.tensor(weight.const_value.numpy().astype(np.float16), name=weight.name)
    # `halves` are fp16. Of those, `carried` are weights or caches, which take the product they reach with them.
    halves, carried = weights | caches, weights | caches
    casts: dict[Any, Any] = {}
    for node in list(graph):
        data = range(len(node.inputs)) if node.op_type in ("Concat", "MatMul") else range(1)
        follows = node.op_type in ("Concat", "Gather", "MatMul", *_MOVES) and node not in wide
        in_half = follows and any(node.inputs[index] in carried for index in data)
        for index, value in enumerate(node.inputs):
            wanted = in_half and index in data
            if value is not None and wanted != (value in halves) and node.op_type != "Shape":
                if value not in casts:
                    casts[value] = append(graph, "Cast", value, to=_HALF if wanted else _FLOAT)
                node.replace_input_with(index, casts[value])
        if in_half:
            halves.update(node.outputs)
            carried.update(node.outputs if node.op_type not in ("Gather", "MatMul") else ())
    for value in halves:
        value.type = ir.TensorType(_HALF)
    for index, value in enumerate(graph.outputs):
        wanted = _HALF if value.name.startswith(PRESENT) and not is_replaced(value.name) else _FLOAT
        if value.dtype in (_HALF, _FLOAT) and value.dtype != wanted:
            cast = graph.outputs[index] = append(graph, "Cast", value, to=wanted)
            cast.name, value.name = value.name, f"{value.name}/uncast"
            cast.type, cast.shape = ir.TensorType(wanted), value.shape
    tidy(model)


def _touches(product: Any, names: Collection[str]) -> bool:
    # What was a Gemm has left its name to the addition of its bias.
    biased = [use.node.outputs[0] for use in product.outputs[0].uses() if use.node.op_type == "Add"]
    return any(value.name in names for value in (product.inputs[0], product.outputs[0], *biased))


def _is_stack_of_experts(value: Any) -> bool:
    shape = value.const_value.shape
    return len(shape) == 3 and min(shape) > 1 and any(use.node.op_type == "MatMul" for use in value.uses())
