"""Stores an OpenVINO graph's weights in a format that is chosen for each, behind the operators that NNCF would write.

The runtime knows that pattern, and keeps such weights compressed in memory.
"""

from collections.abc import Iterator

import numpy as np
import openvino
from openvino import Type
from openvino import opset13 as ops

from exportgate.core.arrays import Array
from exportgate.core.precision import Format
from exportgate.core.quantisation_plan import FP16, FP32
from exportgate.make.rewrites.packing import GROUP, Rounded, Rounder, WeightSlot, grouped_formats, nibbles

# The operators that read a weight, and which of their inputs it is.
_WEIGHT_INPUTS = {"MatMul": 1, "GroupedMatMul": 1, "Convolution": 1, "Gather": 0}
# A router's scores reach the choice of experts through these operators, and in at most this many steps.
_ROUTER_SCORING = ("Add", "Convert", "Divide", "Multiply", "Reshape", "Sigmoid", "Softmax", "SoftPlus", "Sqrt", "Tanh")
_MOST_STEPS_TO_A_CHOICE = 6
# A matrix with narrower rows than this stays as it is.
_NARROWEST_GROUP = 16
# These suit rows of any width: 8 bits with one scale for the whole row, and floats.
_UNGROUPED_FORMATS = (Format(8), FP16, FP32)
# With its top bit flipped, an integer that counts from half the range is the same number in two's complement.
_TOP_BITS_OF_NIBBLES = 0x88
_TOP_BIT_OF_BYTE = 0x80


def slots(model: openvino.Model) -> Iterator[WeightSlot]:
    """Yield each weight that `store_weights` will ask to have rounded."""
    for _, weight in _weights(model):
        yield weight


def store_weights(model: openvino.Model, rounder: Rounder) -> None:
    """Replace each weight by what `rounder` returns for it."""
    for port, weight in list(_weights(model)):
        rounded = rounder(weight.rows)
        if rounded.format == FP32:
            continue
        shape = list(port.get_shape() if weight.kind == "kernel" else weight.rows.shape)
        if rounded.format == FP16:
            in_fp16 = weight.rows.astype(np.float16, order="C").reshape(shape)
            replacement = decompressed(ops.constant(in_fp16))
        else:
            replacement = ops.convert(_dequantised(rounded, shape, weight), Type.f32)
        port.replace_source_output(replacement.output(0))
        reader = port.get_node()
        if reader.get_type_name() == "MatMul":
            # Whichever way round it was, the weight is stored as [outputs, inputs].
            reader.set_attribute("transpose_b", True)


def decompressed(weight: openvino.Node | openvino.Output) -> openvino.Node:
    """Return an fp16 weight converted to fp32, with the mark by which OpenVINO leaves it compressed in memory."""
    converted = ops.convert(weight, Type.f32)
    converted.get_rt_info()["decompression_0"] = ""
    return converted


def _weights(model: openvino.Model) -> Iterator[tuple[openvino.Input, WeightSlot]]:
    """Yield each weight that can be compressed, with the input that reads it."""
    for op in model.get_ordered_ops():
        if op.get_type_name() not in _WEIGHT_INPUTS:
            continue
        port = op.input(_WEIGHT_INPUTS[op.get_type_name()])
        name, array = _constant_behind(port.get_source_output().get_node())
        if array is None or array.ndim < 2 or array.dtype != np.float32:
            continue
        if weight := _describe_weight(op, name, _as_rows(op, array)):
            yield port, weight


def _as_rows(reader: openvino.Node, array: Array) -> Array:
    """Return a weight with one row for each output."""
    if reader.get_type_name() == "MatMul" and not reader.get_attributes()["transpose_b"]:
        return array.swapaxes(-1, -2)
    if reader.get_type_name() == "Convolution":
        return array.reshape(len(array), -1)
    return array


def _describe_weight(reader: openvino.Node, name: str, rows: Array) -> WeightSlot | None:
    """Return a weight's kind and its possible formats, or None if it is to stay as it is."""
    width = rows.shape[-1]
    if width < _NARROWEST_GROUP or rows.ndim > 3:
        return None
    if reader.get_type_name() == "Convolution":
        return WeightSlot(name, rows, "kernel", _UNGROUPED_FORMATS)
    if reader.get_type_name() == "Gather":
        return WeightSlot(name, rows, "table", _formats(width)) if _is_embedding(reader, rows) else None
    if _is_router(reader):
        return None
    return WeightSlot(name, rows, "stack" if rows.ndim == 3 else "product", _formats(width))


def _formats(width: int) -> tuple[Format, ...]:
    """Return the formats for rows of this width. OpenVINO cannot pad a row, so a group must divide it."""
    if width % GROUP == 0:
        return (*grouped_formats(width), *_UNGROUPED_FORMATS)
    if width % _NARROWEST_GROUP == 0:
        return (Format(4, _NARROWEST_GROUP), *_UNGROUPED_FORMATS)
    return _UNGROUPED_FORMATS


def _constant_behind(op: openvino.Node) -> tuple[str, Array | None]:
    """Return the name and the values of the constant that a node gives, through any Identity and Transpose."""
    if op.get_type_name() == "Constant":
        return op.get_friendly_name(), op.data
    if op.get_type_name() == "Identity":
        return _constant_behind(op.input_value(0).get_node())
    if op.get_type_name() == "Transpose":
        name, array = _constant_behind(op.input_value(0).get_node())
        _, permutation = _constant_behind(op.input_value(1).get_node())
        if array is not None and permutation is not None:
            # An empty permutation reverses the axes.
            return name, array.transpose(permutation.tolist() or None)
    return op.get_friendly_name(), None


def _is_embedding(gather: openvino.Node, table: Array) -> bool:
    _, axis = _constant_behind(gather.input_value(2).get_node())
    return bool(table.ndim == 2 and axis == 0 and not _is_expert_index(gather.input_value(1).get_node()))


def _is_router(product: openvino.Node) -> bool:
    """Return whether a product's scores go straight to a choice of experts.

    A router is left in floats: it is small, and its rounding would send tokens to other experts.
    """
    nodes = [product]
    for _ in range(_MOST_STEPS_TO_A_CHOICE):
        outputs = [output for node in nodes for output in node.outputs()]
        readers = [port.get_node() for output in outputs for port in output.get_target_inputs()]
        if any(reader.get_type_name() == "TopK" for reader in readers):
            return True
        nodes = [reader for reader in readers if reader.get_type_name() in _ROUTER_SCORING]
    return False


def _is_expert_index(op: openvino.Node) -> bool:
    """Return whether a node gives a router's choice. What is looked up by that is a bias or a norm."""
    if op.get_type_name() in ("Reshape", "Convert"):
        return _is_expert_index(op.input_value(0).get_node())
    return bool(op.get_type_name() == "TopK")


def _dequantised(rounded: Rounded, shape: list[int], weight: WeightSlot) -> openvino.Node:
    """Return the nodes that work a weight of this shape out, in fp16, from its integers, zero points and scales."""
    group = rounded.format.group
    if group:
        data_shape = [*rounded.scales.shape, group]
        scale_shape = [*rounded.scales.shape, 1]
    else:
        row_axes = shape[:1] if weight.kind == "kernel" else shape[:-1]
        data_shape = shape
        scale_shape = row_axes + [1] * (len(shape) - len(row_axes))

    if rounded.zeros is None:
        integers = ops.convert(_signed_constant(rounded, data_shape, weight.name), Type.f16)
    else:
        zeros = _constant(nibbles(rounded.zeros.ravel()), Type.u4, scale_shape, f"{weight.name}/zero_point")
        unsigned = _constant(rounded.data, Type.u4, data_shape, weight.name)
        integers = ops.subtract(ops.convert(unsigned, Type.f16), ops.convert(zeros, Type.f16))
    scales = _constant(rounded.scales.astype(np.float16), Type.f16, scale_shape, f"{weight.name}/scale")
    values = ops.multiply(integers, scales)
    return ops.reshape(values, shape, False) if group else values


def _signed_constant(rounded: Rounded, shape: list[int], name: str) -> openvino.Node:
    if rounded.format.bits == 4:
        return _constant(rounded.data ^ _TOP_BITS_OF_NIBBLES, Type.i4, shape, name)
    return _constant(rounded.data ^ _TOP_BIT_OF_BYTE, Type.i8, shape, name)


def _constant(array: Array, dtype: openvino.Type, shape: list[int], name: str) -> openvino.Node:
    """Return a constant that holds an array's bytes as they are, read as `dtype`."""
    tensor = openvino.Tensor(dtype, openvino.Shape(shape))
    tensor_bytes = tensor.data.reshape(-1).view(np.uint8)
    tensor_bytes[:] = np.ascontiguousarray(array).view(np.uint8).ravel()
    op = openvino.op.Constant(tensor, True)
    op.set_friendly_name(name)
    return op
