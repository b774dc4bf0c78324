"""Recurrences over the tokens of a step, each as one ONNX Scan, and as ONNX Runtime's own kernel where it has one.

A trace holds only a placeholder for each, so the graph is the same at every length.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from exportgate.graphs.editing import append, constant, take_over
from exportgate.make.rewrites.patterns import made_by

DOMAIN = "exportgate.scan"
# Each takes its states, then one token of each sequence [batch, length, ...]. It gives its states, then one output.
_BODIES = {
    # The state is [batch, heads, key, value], and the logarithm of its decay is one for each head or for each key.
    "DeltaRule": """(state, query, key, value, decay, rate) => (next, output) {
        row = Constant<value_ints = [-2]>()  column = Constant<value_ints = [-1]>()
        factor = Exp(decay)  factors = Unsqueeze(factor, column)  kept = Mul(state, factors)
        key_row = Unsqueeze(key, row)  known = MatMul(key_row, kept)
        value_row = Unsqueeze(value, row)  missing = Sub(value_row, known)
        weighted = Mul(key, rate)  key_column = Unsqueeze(weighted, column)
        written = Mul(key_column, missing)  next = Add(kept, written)
        query_row = Unsqueeze(query, row)  read = MatMul(query_row, next)  output = Squeeze(read, row)
    }""",
    # The state is [batch, heads, value, key], and the logarithm of its decay has the same axes, or 1 for some.
    "GatedSum": """(state, query, key, value, decay) => (next, output) {
        row = Constant<value_ints = [-2]>()  column = Constant<value_ints = [-1]>()
        factors = Exp(decay)  kept = Mul(state, factors)
        key_row = Unsqueeze(key, row)  value_column = Unsqueeze(value, column)
        written = Mul(value_column, key_row)  next = Add(kept, written)
        query_column = Unsqueeze(query, column)  read = MatMul(next, query_column)  output = Squeeze(read, column)
    }""",
    # The greater of the decayed state and the new value, which keeps exponential gates from overflowing.
    "RunningPeak": """(state, value, decay) => (next, output) {
        kept = Add(state, decay)  next = Max(kept, value)  output = Identity(next)
    }""",
    # Channel by channel. Here a decay may be 0, so it comes as a factor.
    "DecayingSum": """(state, value, factors) => (next, output) {
        kept = Mul(state, factors)  next = Add(kept, value)  output = Identity(next)
    }""",
}


def lower_scans(model: Any) -> None:
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        text = f'<ir_version: 10, opset_import: ["": 18]> {node.op_type} {_BODIES[node.op_type]}'
        body = ir.from_proto(onnx.parser.parse_model(text)).graph
        body.name = f"{DOMAIN}.{node.op_type}"
        for inner, outer in ((body.inputs, node.inputs), (body.outputs, node.outputs)):
            for index, (value, whole) in enumerate(zip(inner, outer, strict=True)):
                sizes = [size if isinstance(size, int) else None for size in whole.shape]
                value.type, value.shape = whole.type, ir.Shape([None, *sizes[2 if index else 1 :]])
        for value in (*body.inputs, *(output for part in body for output in part.outputs)):
            value.name = f"{node.name}/{value.name}"
        count = len(node.inputs) - 1
        settings = {"body": body, "num_scan_inputs": count, "scan_input_axes": [1] * count, "scan_output_axes": [1]}
        node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(settings)})
        node.domain, node.op_type, node.version = "", "Scan", None
    model.opset_imports.pop(DOMAIN, None)


def fuse_convolutions(graph: Any) -> None:
    """Those of each channel by itself over a window, which is their state and then the step's tokens."""
    for node in [node for node in graph if node.op_type == "Conv"]:
        window, weight, *bias = node.inputs
        spacing = [*node.attributes.get_ints("dilations", [1]), *node.attributes.get_ints("strides", [1])]
        plain = spacing == [1, 1] and not any(node.attributes.get_ints("pads", ())) and weight.shape[1] == 1
        if plain and made_by(window, "GatherElements") and node.attributes.get_int("group", 1) == weight.shape[0]:
            zero, size, end, axis = (
                constant(graph, f"{node.name}/{index}", np.array([number]))
                for index, number in enumerate((0, weight.shape[2] - 1, 2**62, 2))
            )
            new, state = (
                append(graph, "Slice", window, size, end, axis),
                append(graph, "Slice", window, zero, size, axis),
            )
            fused = append(graph, "com.microsoft::CausalConvWithState", new, weight, *(bias or [None]), state)
            fused.producer().resize_outputs(2)
            take_over(node.outputs[0], fused)


def fuse_scans(graph: Any) -> None:
    """A decay for each value, as Mamba's is, has no kernel."""
    for node in [node for node in graph if node.op_type == "Scan"]:
        kind, (state, query, *rest) = node.attributes["body"].value.name, node.inputs

        def shaped(value: Any, *sizes: int, node: Any = node) -> Any:
            name = f"{node.name}/shape/{len(graph.initializers)}"
            return append(graph, "Reshape", value, constant(graph, name, np.array([0, 0, *sizes])))

        if kind == f"{DOMAIN}.DeltaRule":
            flat, heads = [shaped(value, -1) for value in (query, *rest)], query.shape[2]
            settings = {"q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0, "update_rule": "gated_delta"}
            fused = append(graph, "com.microsoft::LinearAttention", *flat[:3], state, *flat[3:], **settings)
            output = shaped(fused, heads, -1)
        elif kind == f"{DOMAIN}.GatedSum" and tuple(rest[2].shape[3:]) == (1, 1):
            inputs = query, *rest[:2], None, shaped(rest[2], -1), None, state
            output = fused = append(graph, "com.microsoft::GatedDeltaNet", *inputs, scale=1.0, update_rule="gated")
        else:
            continue
        fused.producer().resize_outputs(2)
        take_over(node.outputs[0], fused.producer().outputs[1])
        take_over(node.outputs[1], output)
