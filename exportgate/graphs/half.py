"""Mixed precision: weights, matrix products and the cache in fp16.

Norms, softmax, RoPE angles and the residual stream stay in fp32, since those are what overflow or drift in fp16.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append, linear_layers, lookups, tidy

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Operators that only move their first input's values about.
_MOVES = ("Expand", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def to_half(model: Any) -> None:
    graph = model.graph
    layers, tables = list(linear_layers(model)), list(lookups(model))
    tidy(model)
    stacks = [value for value in graph.initializers.values() if _is_stack_of_experts(value)]
    weights = {*(weight for _, weight, _ in layers), *(table for _, table in tables), *stacks}
    weights = {weight for weight in weights if weight.const_value.dtype == _FLOAT}
    caches = {value for value in graph.inputs if value.dtype == _FLOAT and len(value.shape) == 4}
    for weight in weights:
        weight.const_value = ir.tensor(weight.const_value.numpy().astype(np.float16), name=weight.name)
    # `halves` are fp16. Of those, `carried` are weights or caches, which take the product they reach with them.
    halves, carried = weights | caches, weights | caches
    casts: dict[Any, Any] = {}
    for node in list(graph):
        data = range(len(node.inputs)) if node.op_type in ("Concat", "MatMul") else range(1)
        in_half = node.op_type in ("Concat", "Gather", "MatMul", *_MOVES) and any(
            node.inputs[i] in carried for i in data
        )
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
        if value in halves and value not in carried:
            widened = graph.outputs[index] = append(graph, "Cast", value, to=_FLOAT)
            widened.name, value.name = value.name, f"{value.name}/fp16"
            widened.type, widened.shape = ir.TensorType(_FLOAT), value.shape
    tidy(model)


def _is_stack_of_experts(value: Any) -> bool:
    shape = value.const_value.shape
    return len(shape) == 3 and min(shape) > 1 and any(use.node.op_type == "MatMul" for use in value.uses())
