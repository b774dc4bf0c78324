"""Tells from an ONNX graph's operators how it rounds the values that pass between its layers."""

from collections.abc import Sequence
from typing import Any

import onnx

from exportgate.audit.weights.onnx_scopes import OnnxScope, attributes_of
from exportgate.core.precision import Activations

# From the finest to the coarsest. None is a rounding that a twin cannot follow.
_ROUNDINGS: tuple[Activations | None, ...] = ("fp32", "fp16", "int8-block", "int8-tensor", None)
# At this accuracy_level, MatMulNBits rounds its input to int8, a block at a time.
_INT8_ACCURACY_LEVEL = 4


def activation_rounding(scopes: Sequence[OnnxScope]) -> Activations | None:
    """Return the coarsest rounding of any operator, or None if a twin cannot follow it or there is no operator."""
    roundings = {_rounding_of(node, scope) for scope in scopes for node in scope.nodes}
    return max(roundings, key=_ROUNDINGS.index, default=None)


def computes_in_half_floats(scopes: Sequence[OnnxScope]) -> bool:
    """Return whether any constant of 16-bit floats is used as it is, and not only cast to fp32."""
    for scope in scopes:
        for name, tensor in scope.tensors.items():
            if tensor.dtype in ("f16", "bf16") and not all(map(_is_cast_to_fp32, scope.consumers.get(name, ()))):
                return True
    return False


def _is_cast_to_fp32(node: Any) -> bool:
    return bool(node.op_type == "Cast" and attributes_of(node)["to"] == onnx.TensorProto.FLOAT)


def _rounding_of(node: Any, scope: OnnxScope) -> Activations | None:
    """Return how one node rounds its activations: "fp32" if it does not, and None if a twin cannot do the same."""
    operator = node.op_type
    # These have static scales, which come from calibration.
    if operator == "QuantizeLinear" or operator.startswith("QLinear"):
        return None
    # A twin rounds only what goes into linear layers, so not a convolution's input or a product of two activations.
    if operator == "ConvInteger":
        return None
    if operator == "MatMulInteger" and scope.origin(node.input[1]) not in scope.tensors:
        return None

    if operator in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul"):
        return "int8-tensor"
    if operator == "QMoE":
        return "int8-block"
    if operator == "MatMulNBits" and attributes_of(node).get("accuracy_level") == _INT8_ACCURACY_LEVEL:
        return "int8-block"
    if operator in ("MatMul", "Gemm"):
        producer = scope.producers.get(node.input[1])
        # ONNX Runtime fuses the pair into a MatMulNBits of accuracy level 4.
        if producer and producer.op_type == "DequantizeLinear":
            return "int8-block"
    if operator in ("MatMul", "Gemm", "Conv", "MatMulNBits"):
        constants = [scope.tensors[name] for name in node.input if name in scope.tensors]
        if any(tensor.dtype == "f16" for tensor in constants):
            return "fp16"
    return "fp32"
