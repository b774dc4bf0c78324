"""Edits to a graph that OpenVINO has converted, into the form that its CPU plugin runs best."""

from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops
from openvino.op import util

from exportgate.graphs.ports import PAST, PRESENT, is_cross


def store_outputs_first(model: Any) -> None:
    """OpenVINO wants weights as [outputs, inputs], and would hold one more copy of each that it has to turn."""
    for product in [op for op in model.get_ordered_ops() if op.get_type_name() == "MatMul"]:
        weight, settings = product.input_value(1).get_node(), product.get_attributes()
        plain = weight.get_type_name() == "Constant" and len(weight.shape) == 2 and not settings["transpose_b"]
        if plain and len(weight.output(0).get_target_inputs()) == 1:
            turned = ops.constant(np.ascontiguousarray(weight.data.T), name=weight.friendly_name)
            product.output(0).replace(
                ops.matmul(product.input_value(0), turned, settings["transpose_a"], True).output(0)
            )


def fuse_attention(model: Any) -> None:
    """Only as one operator does OpenVINO join attention to its cache, and so not copy that in each step."""

    def source(node: Any, kind: str, index: int = 0) -> Any:
        maker = node and node.input_value(index).get_node()
        return maker if maker and maker.get_type_name() == kind else None

    for softmax in [op for op in model.get_ordered_ops() if op.get_type_name() == "Softmax"]:
        masking = source(softmax, "Add")
        scaling = source(masking, "Multiply")
        product, scale = source(scaling, "MatMul"), source(scaling, "Constant", 1)
        turn, (reader, *others) = source(product, "Transpose", 1), softmax.output(0).get_target_inputs()
        order, weighted = source(turn, "Constant", 1), reader.get_node()
        if not (order and scale) or others or weighted.get_type_name() != "MatMul" or reader.get_index():
            continue
        if order.data.tolist() == [0, 1, 3, 2] and scale.data.size == 1 and softmax.get_attributes()["axis"] in (-1, 3):
            inputs = product.input_value(0), turn.input_value(0), weighted.input_value(1), masking.input_value(1)
            fused = ops.scaled_dot_product_attention(*inputs, ops.constant(scale.data.reshape(())))
            weighted.output(0).replace(fused.output(0))


def keep_cache_inside(model: Any) -> None:
    """Turn each past and present pair into a variable that starts empty or as zeros, and that `beam_idx` reorders."""
    ports = {past.friendly_name: past for past in model.get_parameters()}
    pasts = [past for name, past in ports.items() if name.startswith(PAST) and not is_cross(name)]
    if not pasts:
        return
    beams = ops.parameter([-1], openvino.Type.i32, name="beam_idx")
    beams.output(0).get_tensor().set_names({"beam_idx"})
    tokens = model.input("inputs_embeds" if "inputs_embeds" in ports else "input_ids")
    batch = ops.gather(ops.shape_of(tokens), np.array([0]), np.array(0))
    model.add_parameters([beams])
    shapes = [str(past.get_partial_shape()) for past in pasts]
    for past in pasts:
        name = past.friendly_name
        present = name.replace(PAST, PRESENT)
        result = next(result for result in model.get_results() if present in result.output(0).get_names())
        shape, dtype = past.get_partial_shape(), past.get_element_type()
        info = util.VariableInfo()
        info.data_shape, info.data_type, info.variable_id = shape, dtype, name + present
        variable = util.Variable(info)
        sizes = [size.get_length() if size.is_static else 0 for size in list(shape)[1:]]
        empty = ops.concat([batch, ops.constant(np.array(sizes))], 0)
        start = ops.broadcast(ops.constant(0, dtype), empty)
        # After a reset, OpenVINO 2026.5 keeps the old length of a variable whose start no other shares, unless it has
        # to work that start's shape out again. A slice that takes all of it makes it do so.
        if 0 in sizes and shapes.count(str(shape)) == 1:
            start = ops.slice(start, np.array([0]), batch, np.array([1]), np.array([0]))
        reordered = ops.gather(ops.read_value(start, variable), beams, np.array(0))
        for consumer in past.output(0).get_target_inputs():
            consumer.replace_source_output(reordered.output(0))
        model.add_variables([variable])
        # An Assign takes a node, and a scan has several outputs.
        made = result.input_value(0)
        maker = made.get_node() if made.get_node().get_output_size() == 1 else ops.convert(made, dtype)
        model.add_sinks([ops.assign(maker, variable)])
        model.remove_result(result)
        model.remove_parameter(past)
    model.validate_nodes_and_infer_types()


def keep_cross_inside(decoder: Any, cross: Any) -> None:
    """The decoder takes the encoder's states, and keeps what `cross` makes of them in the first step."""
    ports = {past.friendly_name: past for past in decoder.get_parameters()}
    decoder.add_parameters(cross.get_parameters())
    for result in cross.get_results():
        name = next(name for name in result.output(0).get_names() if is_cross(name)).replace(PRESENT, PAST)
        past, info = ports[name], util.VariableInfo()
        info.data_shape, info.data_type, info.variable_id = past.get_partial_shape(), past.get_element_type(), name
        variable = util.Variable(info)
        kept = ops.read_value(result.input_value(0), variable)
        for consumer in past.output(0).get_target_inputs():
            consumer.replace_source_output(kept.output(0))
        decoder.add_variables([variable])
        decoder.add_sinks([ops.assign(kept, variable)])
        decoder.remove_parameter(past)
    decoder.validate_nodes_and_infer_types()


def anchor_positions(decoder: Any) -> None:
    """Shift each row of position_ids so that it ends at the number of tokens in its attention_mask, less one."""
    positions, mask = decoder.input("position_ids"), decoder.input("attention_mask")
    consumers = positions.get_target_inputs()
    # The rank of beam_idx is 1. A constant would change the weight file, which could then not be shared.
    one = ops.shape_of(ops.shape_of(decoder.input("beam_idx")))
    last = ops.subtract(ops.reduce_sum(mask, one, keep_dims=True), one)
    shift = ops.subtract(last, ops.reduce_max(positions, one, keep_dims=True))
    anchored = ops.add(positions, shift)
    for consumer in consumers:
        consumer.replace_source_output(anchored.output(0))
    decoder.validate_nodes_and_infer_types()
