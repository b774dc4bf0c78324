"""Recurrences over the tokens of a step, each as one ONNX Scan, and as ONNX Runtime's own kernel where it has one.

A trace holds only a placeholder for each recurrence, so the graph is the same at every length.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from exportgate.graphs.editing import append, constant, take_over
from exportgate.make.rewrites.nodes import TO_THE_END, made_by, nodes_of

# The domain of the placeholders. Each one's operator is a key of `_BODIES`.
DOMAIN = "exportgate.scan"

# A body takes its state, then one token of each sequence [batch, length, ...]. It gives its next state and one output.

# The state is [batch, heads, key, value], and the logarithm of its decay is one for each head or for each key.
_DELTA_RULE = """(state, query, key, value, decay, rate) => (next, output) {
    row = Constant<value_ints = [-2]>()
    column = Constant<value_ints = [-1]>()
    factor = Exp(decay)
    factors = Unsqueeze(factor, column)
    kept = Mul(state, factors)
    key_row = Unsqueeze(key, row)
    known = MatMul(key_row, kept)
    value_row = Unsqueeze(value, row)
    missing = Sub(value_row, known)
    weighted = Mul(key, rate)
    key_column = Unsqueeze(weighted, column)
    written = Mul(key_column, missing)
    next = Add(kept, written)
    query_row = Unsqueeze(query, row)
    read = MatMul(query_row, next)
    output = Squeeze(read, row)
}"""
# The state is [batch, heads, value, key], and the logarithm of its decay has the same axes, or 1 for some.
_GATED_SUM = """(state, query, key, value, decay) => (next, output) {
    row = Constant<value_ints = [-2]>()
    column = Constant<value_ints = [-1]>()
    factors = Exp(decay)
    kept = Mul(state, factors)
    key_row = Unsqueeze(key, row)
    value_column = Unsqueeze(value, column)
    written = Mul(value_column, key_row)
    next = Add(kept, written)
    query_column = Unsqueeze(query, column)
    read = MatMul(next, query_column)
    output = Squeeze(read, column)
}"""
# The greater of the decayed state and the new value, which keeps exponential gates from overflowing.
_RUNNING_PEAK = """(state, value, decay) => (next, output) {
    kept = Add(state, decay)
    next = Max(kept, value)
    output = Identity(next)
}"""
# Channel by channel. Here a decay may be 0, so it comes as a factor.
_DECAYING_SUM = """(state, value, factors) => (next, output) {
    kept = Mul(state, factors)
    next = Add(kept, value)
    output = Identity(next)
}"""
_BODIES = {"DeltaRule": _DELTA_RULE, "GatedSum": _GATED_SUM, "RunningPeak": _RUNNING_PEAK, "DecayingSum": _DECAYING_SUM}
_TOKEN_AXIS = 1


def lower_scans(model: ir.Model) -> None:
    """Turn each of a trace's placeholders for a recurrence into a Scan."""
    for node in model.graph:
        if node.domain == DOMAIN:
            _turn_into_scan(node)
    model.opset_imports.pop(DOMAIN, None)


def fuse_scans(graph: ir.Graph) -> None:
    """Replace each Scan for which ONNX Runtime has a kernel. A decay for each value, as Mamba's is, has none."""
    for scan in nodes_of(graph, "Scan"):
        body_name = scan.attributes["body"].value.name
        if body_name == f"{DOMAIN}.DeltaRule":
            _fuse_delta_rule(scan)
        elif body_name == f"{DOMAIN}.GatedSum" and _has_one_decay_per_head(scan):
            _fuse_gated_sum(scan)


def fuse_convolutions(graph: ir.Graph) -> None:
    """Replace each depthwise convolution over a window, which is its state and then the step's tokens."""
    for node in nodes_of(graph, "Conv"):
        if _is_depthwise_over_window(node):
            _fuse_convolution(node)


def _turn_into_scan(placeholder: ir.Node) -> None:
    sequences = len(placeholder.inputs) - 1
    attributes = {
        "body": _body_for(placeholder),
        "num_scan_inputs": sequences,
        "scan_input_axes": [_TOKEN_AXIS] * sequences,
        "scan_output_axes": [_TOKEN_AXIS],
    }
    for attribute in ir.convenience.convert_attributes(attributes):
        placeholder.attributes[attribute.name] = attribute
    placeholder.domain = ""
    placeholder.op_type = "Scan"
    placeholder.version = None


def _body_for(placeholder: ir.Node) -> ir.Graph:
    text = f'<ir_version: 10, opset_import: ["": 18]> {placeholder.op_type} {_BODIES[placeholder.op_type]}'
    body = ir.from_proto(onnx.parser.parse_model(text)).graph
    body.name = f"{DOMAIN}.{placeholder.op_type}"
    _copy_types(body.inputs, placeholder.inputs)
    _copy_types(body.outputs, placeholder.outputs)
    made_inside = [output for node in body for output in node.outputs]
    for value in (*body.inputs, *made_inside):
        value.name = f"{placeholder.name}/{value.name}"
    return body


def _copy_types(inner_ports: Sequence[ir.Value], outer_ports: Sequence[ir.Value]) -> None:
    """Give a body's ports the types of the Scan's. The first is the state, and the others lose their axis of tokens."""
    for index, (inner, outer) in enumerate(zip(inner_ports, outer_ports, strict=True)):
        sizes = [size if isinstance(size, int) else None for size in outer.shape]
        if index > 0:
            del sizes[_TOKEN_AXIS]
        inner.type = outer.type
        inner.shape = ir.Shape([None, *sizes[1:]])


def _fuse_delta_rule(scan: ir.Node) -> None:
    state, *sequences = scan.inputs
    heads = sequences[0].shape[2]
    query, key, value, decay, rate = [_reshape_tokens(scan, sequence, -1) for sequence in sequences]
    attributes = {"q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0, "update_rule": "gated_delta"}
    fused = append(scan.graph, "com.microsoft::LinearAttention", query, key, value, state, decay, rate, **attributes)
    _replace_scan(scan, fused.producer(), _reshape_tokens(scan, fused, heads, -1))


def _has_one_decay_per_head(scan: ir.Node) -> bool:
    decay = scan.inputs[-1]
    return tuple(decay.shape[3:]) == (1, 1)


def _fuse_gated_sum(scan: ir.Node) -> None:
    state, query, key, value, decay = scan.inputs
    inputs = [query, key, value, None, _reshape_tokens(scan, decay, -1), None, state]
    fused = append(scan.graph, "com.microsoft::GatedDeltaNet", *inputs, scale=1.0, update_rule="gated")
    _replace_scan(scan, fused.producer(), fused)


def _reshape_tokens(scan: ir.Node, sequence: ir.Value, *sizes: int) -> ir.Value:
    """Return a sequence as [batch, length, *sizes]."""
    graph = scan.graph
    shape = constant(graph, f"{scan.name}/shape/{len(graph.initializers)}", np.array([0, 0, *sizes]))
    return append(graph, "Reshape", sequence, shape)


def _replace_scan(scan: ir.Node, kernel: ir.Node, output: ir.Value) -> None:
    """Give a Scan's readers the kernel's results. A Scan gives its state first, and a kernel gives it second."""
    kernel.resize_outputs(2)
    take_over(scan.outputs[0], kernel.outputs[1])
    take_over(scan.outputs[1], output)


def _is_depthwise_over_window(convolution: ir.Node) -> bool:
    window, weight = convolution.inputs[:2]
    attributes = convolution.attributes
    if list(attributes.get_ints("dilations", [1])) != [1] or list(attributes.get_ints("strides", [1])) != [1]:
        return False
    if any(attributes.get_ints("pads", ())) or not made_by(window, "GatherElements"):
        return False
    return bool(weight.shape[1] == 1 and attributes.get_int("group", 1) == weight.shape[0])


def _fuse_convolution(convolution: ir.Node) -> None:
    graph = convolution.graph
    window, weight = convolution.inputs[:2]
    bias = convolution.inputs[2] if len(convolution.inputs) > 2 else None
    zero = constant(graph, f"{convolution.name}/0", np.array([0]))
    state_length = constant(graph, f"{convolution.name}/1", np.array([weight.shape[2] - 1]))
    end = constant(graph, f"{convolution.name}/2", np.array([TO_THE_END]))
    time_axis = constant(graph, f"{convolution.name}/3", np.array([2]))

    tokens = append(graph, "Slice", window, state_length, end, time_axis)
    state = append(graph, "Slice", window, zero, state_length, time_axis)
    fused = append(graph, "com.microsoft::CausalConvWithState", tokens, weight, bias, state)
    fused.producer().resize_outputs(2)
    take_over(convolution.outputs[0], fused)
