"""Reads the weights of the ONNX operators that take integers, with their scales and zero points."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from exportgate.audit.weights.matrix import WeightMatrix, matrices
from exportgate.audit.weights.onnx_scopes import OnnxScope, attributes_of
from exportgate.audit.weights.raw_tensor import UNDECODABLE, MemoryRange, RawTensor, decode
from exportgate.audit.weights.scale_grid import ScaleGrid
from exportgate.core.arrays import Array


@dataclass(frozen=True)
class _WeightInputs:
    """The indices, among an operator's inputs, of one weight's codes, its scales and its zero points."""

    weight: int
    # None if the scale is applied by a later node.
    scale: int | None
    zero: int
    # For QMoE, the attribute that may give this stack a width of its own.
    bits_attribute: str = ""


_WEIGHT_INPUTS = {
    "DequantizeLinear": [_WeightInputs(0, 1, 2)],
    "GatherBlockQuantized": [_WeightInputs(0, 2, 3)],
    "MatMulNBits": [_WeightInputs(1, 2, 3)],
    "MatMulInteger": [_WeightInputs(1, None, 3)],
    "ConvInteger": [_WeightInputs(1, None, 3)],
    "DynamicQuantizeMatMul": [_WeightInputs(1, 2, 3)],
    "MatMulIntegerToFloat": [_WeightInputs(1, 3, 5)],
    "QAttention": [_WeightInputs(1, 4, 7)],
    "QLinearMatMul": [_WeightInputs(3, 4, 5)],
    "QLinearConv": [_WeightInputs(3, 4, 5)],
    "QGemm": [_WeightInputs(3, 4, 5)],
    "QMoE": [
        _WeightInputs(2, 3, 11, "fc1_expert_weight_bits"),
        _WeightInputs(5, 6, 12, "fc2_expert_weight_bits"),
        _WeightInputs(8, 9, 13, "fc3_expert_weight_bits"),
    ],
}
# These declare their weights as uint8, and pack several values into each byte.
_PACKING_OPERATORS = ("MatMulNBits", "GatherBlockQuantized", "QMoE")
# The input of MatMulNBits that puts its groups in an order of their own.
_G_IDX_INPUT = 4
# ONNX Runtime's defaults for attributes that are left out.
_DEFAULT_BITS = 4
_DEFAULT_GATHER_BLOCK = 128


@dataclass(frozen=True)
class QuantisedConstant:
    """The matrices of one quantised weight."""

    # Where the tensors that it is made from lie: its codes first, then its scales and any zero points.
    parts: tuple[MemoryRange, ...]
    matrices: tuple[WeightMatrix, ...]


def quantised_constants(node: Any, scope: OnnxScope) -> list[QuantisedConstant]:
    """Return the quantised weights that a node takes. Most nodes take none, and QMoE takes up to three."""
    found = []
    for inputs in _WEIGHT_INPUTS.get(node.op_type, ()):
        try:
            found.append(_read_weight(node, scope, inputs))
        except (LookupError, ValueError, ZeroDivisionError):
            # Activations pass through these operators too, and end here as a missing constant. A real weight that
            # cannot be read is left unclaimed, and so is reported as unread.
            continue
    return found


def _read_weight(node: Any, scope: OnnxScope, inputs: _WeightInputs) -> QuantisedConstant:
    """Return one of a node's weights. It raises if that input is not a constant, or is in a form that is not read."""
    attributes = attributes_of(node)
    weight = scope.constant(node.input[inputs.weight])
    scale = _later_scale(node, scope) if inputs.scale is None else scope.constant(node.input[inputs.scale])
    zero = scope.constant(node.input[inputs.zero]) if _has_input(node, inputs.zero) else None
    if UNDECODABLE in (weight.dtype, scale.dtype):
        raise ValueError("a float of 8 bits or fewer")
    if node.op_type == "MatMulNBits" and _has_input(node, _G_IDX_INPUT):
        raise ValueError("groups in an order of their own")
    parts = tuple(tensor.memory_range for tensor in (weight, scale, zero) if tensor)

    scales = scale.decoded()
    zeros = zero.decoded() if zero else None
    if node.op_type in _PACKING_OPERATORS and weight.dtype == "u8":
        if node.op_type == "QMoE":
            weight = _as_packed_experts(weight, scale, attributes, inputs.bits_attribute)
        else:
            weight = _as_packed_matrix(weight, attributes)
        scales = scales.reshape(*weight.shape[:-1], -1)
        # With one zero point for each row, QMoE packs those of an expert's rows together.
        zero_rows = scale.shape[:-1] if node.op_type == "QMoE" else weight.shape[:-1]
        zeros = _packed_zero_points(zero, zero_rows, weight, scales)

    scale_grid = _grid(scales, weight, node.op_type, attributes)
    zero_grid = None if zeros is None else _grid(zeros, weight, node.op_type, attributes)
    return QuantisedConstant(parts, tuple(matrices(weight, scale_grid, zero_grid)))


def _has_input(node: Any, index: int) -> bool:
    """Return whether a node has an optional input. One that is left out is absent or has an empty name."""
    return index < len(node.input) and bool(node.input[index])


def _later_scale(node: Any, scope: OnnxScope) -> RawTensor:
    """Return the scale of an integer product's weight.

    quantize_dynamic writes Mul(Cast(product), Mul(activation scale, weight scale)).
    """
    while node.op_type != "Mul":
        product = node.output[0]
        node = scope.consumers[product][0]
    other_inputs = [name for name in node.input if name != product]
    both_scales = scope.producers[other_inputs[0]]
    constants = [name for name in both_scales.input if scope.origin(name) in scope.tensors]
    return scope.constant(constants[0])


def _as_packed_matrix(weight: RawTensor, attributes: Mapping[str, Any]) -> RawTensor:
    """Return the bytes of MatMulNBits or GatherBlockQuantized as the values that they hold."""
    bits = attributes.get("bits", _DEFAULT_BITS)
    rows = attributes.get("N", weight.shape[0])
    columns = attributes.get("K", weight.shape[-1] * 8 // bits)
    # The last three axes of MatMulNBits' bytes are rows, blocks and bytes. Any before them count a Scan's layers.
    stack = weight.shape[:-3]
    return _as_packed(weight, bits, (*stack, rows, columns))


def _as_packed_experts(
    weight: RawTensor, scale: RawTensor, attributes: Mapping[str, Any], bits_attribute: str
) -> RawTensor:
    """Return the bytes of one of QMoE's stacks as the values that they hold."""
    if attributes.get("quant_type", b"int") != b"int":
        raise ValueError("a float of 8 bits or fewer")
    bits = attributes.get(bits_attribute, attributes.get("expert_weight_bits", _DEFAULT_BITS))
    # Some exporters declare the last two axes the other way round, so the scales say how many rows there are.
    experts, rows = scale.shape[:2]
    values_per_expert = math.prod(weight.shape[1:]) * 8 // bits
    return _as_packed(weight, bits, (experts, rows, values_per_expert // rows))


def _as_packed(weight: RawTensor, bits: int, shape: tuple[int, ...]) -> RawTensor:
    return RawTensor(weight.name, f"u{bits}", shape, weight.data.reshape(*shape[:-1], -1))


def _packed_zero_points(zero: RawTensor | None, rows: tuple[int, ...], weight: RawTensor, scales: Array) -> Array:
    """Return the zero points of a packed weight. They are floats, or are packed as it is with each row padded."""
    if zero is None:
        middle_code = 2 ** (weight.bits - 1)
        return np.full(1, middle_code, np.float32)
    padded = decode(zero.data.reshape(*rows, -1), zero.dtype if zero.is_float else weight.dtype)
    per_row = scales.size // math.prod(rows)
    return padded[..., :per_row].reshape(scales.shape)


def _grid(values: Array, weight: RawTensor, operator: str, attributes: Mapping[str, Any]) -> ScaleGrid:
    """Return scales or zero points as a grid, along the axis and in the blocks that the operator gives them."""
    block = attributes.get("block_size", 0)
    if operator == "GatherBlockQuantized":
        axis = attributes.get("quantize_axis", 1)
        block = block or _DEFAULT_GATHER_BLOCK
    else:
        axis = attributes.get("axis", attributes.get("quantize_axis", _default_axis(operator, attributes)))
    return ScaleGrid.for_tensor(values, weight.shape, axis, block if values.size > 1 else 0)


def _default_axis(operator: str, attributes: Mapping[str, Any]) -> int:
    if "Conv" in operator or attributes.get("transB"):
        return 0
    if operator == "DequantizeLinear":
        return 1
    return -1
