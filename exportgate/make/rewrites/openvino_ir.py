"""Edits to a graph that OpenVINO has converted, into the form that its CPU plugin and OpenVINO GenAI run best."""

from collections import Counter

import numpy as np
import openvino
from openvino import opset13 as ops
from openvino.op import util

from exportgate.graphs.ports import PAST, PRESENT, is_cross

_SWAP_LAST_AXES = [0, 1, 3, 2]


def store_outputs_first(model: openvino.Model) -> None:
    """Store each linear layer's weight as [outputs, inputs]. OpenVINO would keep a second copy of any other."""
    for product in _ops_of(model, "MatMul"):
        attributes = product.get_attributes()
        weight = _input_from(product, 1, "Constant")
        if weight is None or len(weight.shape) != 2 or attributes["transpose_b"]:
            continue
        if len(weight.output(0).get_target_inputs()) != 1:
            continue
        transposed = ops.constant(np.ascontiguousarray(weight.data.T), name=weight.friendly_name)
        new_product = ops.matmul(product.input_value(0), transposed, attributes["transpose_a"], True)
        product.output(0).replace(new_product.output(0))


def fuse_attention(model: openvino.Model) -> None:
    """Replace each softmax(query @ key.T * scale + mask) @ value by ScaledDotProductAttention.

    Only as one operator does OpenVINO join attention to its cache, and so not copy the cache in each step.
    """
    for softmax in _ops_of(model, "Softmax"):
        _fuse_attention_around(softmax)


def keep_cache_inside(model: openvino.Model) -> None:
    """Turn each past and present pair into a variable that starts empty or as zeros, and that `beam_idx` reorders."""
    ports = _parameters_by_name(model)
    pasts = [past for name, past in ports.items() if name.startswith(PAST) and not is_cross(name)]
    if not pasts:
        return
    beam_index = ops.parameter([-1], openvino.Type.i32, name="beam_idx")
    beam_index.output(0).get_tensor().set_names({"beam_idx"})
    tokens = model.input("inputs_embeds" if "inputs_embeds" in ports else "input_ids")
    batch = ops.gather(ops.shape_of(tokens), np.array([0]), np.array(0))
    model.add_parameters([beam_index])

    shape_counts = Counter(str(past.get_partial_shape()) for past in pasts)
    for past in pasts:
        present_name = past.friendly_name.replace(PAST, PRESENT)
        variable = _variable_like(past, past.friendly_name + present_name)
        has_own_shape = shape_counts[str(past.get_partial_shape())] == 1
        state = ops.read_value(_initial_state(past, batch, has_own_shape), variable)
        reordered = ops.gather(state, beam_index, np.array(0))
        _redirect(past.output(0).get_target_inputs(), reordered)
        model.add_variables([variable])

        present = next(result for result in model.get_results() if present_name in result.output(0).get_names())
        model.add_sinks([ops.assign(_as_node(present.input_value(0), past.get_element_type()), variable)])
        model.remove_result(present)
        model.remove_parameter(past)
    model.validate_nodes_and_infer_types()


def keep_cross_inside(decoder: openvino.Model, cross: openvino.Model) -> None:
    """Make the decoder take the encoder's states, and keep what the graph `cross` makes of them in the first step."""
    ports = _parameters_by_name(decoder)
    decoder.add_parameters(cross.get_parameters())
    for result in cross.get_results():
        present_name = next(name for name in result.output(0).get_names() if is_cross(name))
        past_name = present_name.replace(PRESENT, PAST)
        past = ports[past_name]
        variable = _variable_like(past, past_name)
        kept = ops.read_value(result.input_value(0), variable)
        _redirect(past.output(0).get_target_inputs(), kept)
        decoder.add_variables([variable])
        decoder.add_sinks([ops.assign(kept, variable)])
        decoder.remove_parameter(past)
    decoder.validate_nodes_and_infer_types()


def anchor_positions(decoder: openvino.Model) -> None:
    """Shift each row of position_ids so that it ends at the number of tokens in its attention_mask, less one."""
    positions = decoder.input("position_ids")
    mask = decoder.input("attention_mask")
    readers = positions.get_target_inputs()
    # The rank of beam_idx is 1. A constant would change the weight file, which could then not be shared.
    one = ops.shape_of(ops.shape_of(decoder.input("beam_idx")))
    last = ops.subtract(ops.reduce_sum(mask, one, keep_dims=True), one)
    shift = ops.subtract(last, ops.reduce_max(positions, one, keep_dims=True))
    _redirect(readers, ops.add(positions, shift))
    decoder.validate_nodes_and_infer_types()


def _fuse_attention_around(softmax: openvino.Node) -> None:
    """Fuse the attention that a softmax is part of. Whatever is not exactly that pattern stays as it is."""
    masking = _input_from(softmax, 0, "Add")
    scaling = _input_from(masking, 0, "Multiply")
    scale = _input_from(scaling, 1, "Constant")
    scores = _input_from(scaling, 0, "MatMul")
    key_transpose = _input_from(scores, 1, "Transpose")
    permutation = _input_from(key_transpose, 1, "Constant")
    if masking is None or scale is None or scores is None or key_transpose is None or permutation is None:
        return
    if permutation.data.tolist() != _SWAP_LAST_AXES or scale.data.size != 1:
        return
    if softmax.get_attributes()["axis"] not in (-1, 3):
        return
    reader, *other_readers = softmax.output(0).get_target_inputs()
    weighted_sum = reader.get_node()
    if other_readers or weighted_sum.get_type_name() != "MatMul" or reader.get_index() != 0:
        return

    query = scores.input_value(0)
    key = key_transpose.input_value(0)
    value = weighted_sum.input_value(1)
    mask = masking.input_value(1)
    fused = ops.scaled_dot_product_attention(query, key, value, mask, ops.constant(scale.data.reshape(())))
    weighted_sum.output(0).replace(fused.output(0))


def _initial_state(past: openvino.Node, batch: openvino.Node, has_own_shape: bool) -> openvino.Node:
    """Return zeros in the shape of `past`, with a size of 0 on any free axis after the batch."""
    sizes = [size.get_length() if size.is_static else 0 for size in list(past.get_partial_shape())[1:]]
    shape = ops.concat([batch, ops.constant(np.array(sizes))], 0)
    zeros = ops.broadcast(ops.constant(0, past.get_element_type()), shape)
    # After a reset, OpenVINO 2026.5 keeps the old length of a variable whose start no other shares, unless it has
    # to work that start's shape out again. A slice that takes all of it makes it do so.
    if 0 in sizes and has_own_shape:
        return ops.slice(zeros, np.array([0]), batch, np.array([1]), np.array([0]))
    return zeros


def _variable_like(past: openvino.Node, name: str) -> util.Variable:
    info = util.VariableInfo()
    info.data_shape = past.get_partial_shape()
    info.data_type = past.get_element_type()
    info.variable_id = name
    return util.Variable(info)


def _as_node(output: openvino.Output, dtype: openvino.Type) -> openvino.Node:
    """Return a node whose only output is this one. An Assign takes a node, and a scan has several outputs."""
    if output.get_node().get_output_size() == 1:
        return output.get_node()
    return ops.convert(output, dtype)


def _redirect(readers: set[openvino.Input], new_source: openvino.Node) -> None:
    for reader in readers:
        reader.replace_source_output(new_source.output(0))


def _ops_of(model: openvino.Model, operator: str) -> list[openvino.Node]:
    return [op for op in model.get_ordered_ops() if op.get_type_name() == operator]


def _parameters_by_name(model: openvino.Model) -> dict[str, openvino.Node]:
    return {parameter.friendly_name: parameter for parameter in model.get_parameters()}


def _input_from(node: openvino.Node | None, index: int, operator: str) -> openvino.Node | None:
    """Return the node that makes one of a node's inputs, if it is of this operator. None gives None, so calls chain."""
    if node is None:
        return None
    producer = node.input_value(index).get_node()
    return producer if producer.get_type_name() == operator else None
