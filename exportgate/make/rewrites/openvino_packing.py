"""An OpenVINO graph's weights in a format that is chosen for each, behind the operators that NNCF would write.

The runtime knows that pattern, and keeps such weights compressed in memory.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import openvino
from openvino import Type
from openvino import opset13 as ops

from exportgate.core.arrays import Array
from exportgate.core.precision import Format
from exportgate.core.quantisation_plan import FP16, FP32
from exportgate.make.rewrites.packing import GROUP, Rounded, Slot, Store, grouped_formats, nibbles

_SCORING = ("Add", "Convert", "Divide", "Multiply", "Reshape", "Sigmoid", "Softmax", "SoftPlus", "Sqrt", "Tanh")
_STEPS_TO_A_CHOICE = 6
_NARROWEST = 16


def slots(model: Any) -> Iterator[Slot]:
    return (slot for _, slot in _weights(model))


def store_weights(model: Any, store: Store) -> None:
    for port, slot in list(_weights(model)):
        if (rounded := store(slot.rows)).format == FP32:
            continue
        shape = list(port.get_shape()) if slot.kind == "kernel" else list(slot.rows.shape)
        if rounded.format == FP16:
            weight = ops.convert(ops.constant(slot.rows.astype(np.float16, order="C").reshape(shape)), Type.f32)
            weight.get_rt_info()["decompression_0"] = ""
        else:
            weight = ops.convert(_dequantised(rounded, shape, slot), Type.f32)
        port.replace_source_output(weight.output(0))
        if (op := port.get_node()).get_type_name() == "MatMul":
            op.set_attribute("transpose_b", True)


def _weights(model: Any) -> Iterator[tuple[Any, Slot]]:
    """Each with the input that reads it."""
    for op in model.get_ordered_ops():
        kind = op.get_type_name()
        if kind not in ("MatMul", "GroupedMatMul", "Gather", "Convolution"):
            continue
        port = op.input(int(kind != "Gather"))
        name, rows = _constant_behind(port.get_source_output().get_node())
        if rows is None or rows.ndim < 2 or rows.dtype != np.float32:
            continue
        if kind == "MatMul" and not op.get_attributes()["transpose_b"]:
            rows = rows.swapaxes(-1, -2)
        rows = rows.reshape(len(rows), -1) if kind == "Convolution" else rows
        if (width := rows.shape[-1]) < _NARROWEST or rows.ndim > 3:
            continue
        # It cannot pad a row.
        groups = grouped_formats(width) if width % GROUP == 0 else [Format(4, _NARROWEST)] * (width % _NARROWEST == 0)
        formats = (*groups, Format(8), FP16, FP32)
        if kind == "Convolution":
            yield port, Slot(name, rows, "kernel", formats[-3:])
        elif kind == "Gather":
            axis = _constant_behind(op.input_value(2).get_node())[1]
            if rows.ndim == 2 and axis == 0 and not _is_chosen(op.input_value(1).get_node()):
                yield port, Slot(name, rows, "table", formats)
        elif not _is_router(op):
            yield port, Slot(name, rows, "stack" if rows.ndim == 3 else "product", formats)


def _constant_behind(op: Any) -> tuple[str, Array | None]:
    if op.get_type_name() == "Transpose":
        (name, array), (_, order) = (_constant_behind(value.get_node()) for value in op.input_values())
        return name, None if array is None or order is None else array.transpose(order.tolist() or None)
    if op.get_type_name() == "Identity":
        return _constant_behind(op.input_value(0).get_node())
    return op.get_friendly_name(), op.data if op.get_type_name() == "Constant" else None


def _is_router(product: Any) -> bool:
    """A router is small, and its rounding would send tokens to other experts. Its scores go straight to a choice."""
    nodes = [product]
    for _ in range(_STEPS_TO_A_CHOICE):
        readers = [port.get_node() for node in nodes for value in node.outputs() for port in value.get_target_inputs()]
        nodes = [node for node in readers if node.get_type_name() in _SCORING]
        if any(node.get_type_name() == "TopK" for node in readers):
            return True
    return False


def _is_chosen(maker: Any) -> bool:
    """What is looked up by an expert's number is its bias or its norm."""
    kind = maker.get_type_name()
    return kind == "TopK" or (kind in ("Reshape", "Convert") and _is_chosen(maker.input_value(0).get_node()))


def _dequantised(rounded: Rounded, shape: list[int], slot: Slot) -> Any:
    (bits, group), name = (rounded.format.bits, rounded.format.group), slot.name
    if group:
        stored, beside = [*rounded.scales.shape, group], [*rounded.scales.shape, 1]
    else:
        rows = shape[:1] if slot.kind == "kernel" else shape[:-1]
        stored, beside = shape, rows + [1] * (len(shape) - len(rows))
    if rounded.zeros is None:
        # With the top bit turned over, an integer around half the range is one in two's complement.
        kind, tops = (Type.i4, 0x88) if bits == 4 else (Type.i8, 0x80)
        steps = ops.convert(_constant(rounded.data ^ tops, kind, stored, name), Type.f16)
    else:
        zeros = _constant(nibbles(rounded.zeros.ravel()), Type.u4, beside, f"{name}/zero_point")
        steps = ops.convert(_constant(rounded.data, Type.u4, stored, name), Type.f16)
        steps = ops.subtract(steps, ops.convert(zeros, Type.f16))
    values = ops.multiply(steps, _constant(rounded.scales.astype(np.float16), Type.f16, beside, f"{name}/scale"))
    return ops.reshape(values, shape, False) if group else values


def _constant(array: Array, kind: Any, shape: list[int], name: str) -> Any:
    tensor = openvino.Tensor(kind, openvino.Shape(shape))
    tensor.data.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(array).view(np.uint8).ravel()
    op = openvino.op.Constant(tensor, True)
    op.set_friendly_name(name)
    return op
