"""Reads the matrices of ONNX graphs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from exportgate.audit.weights.matrix import UnreadWeights, WeightInventory, WeightMatrix, matrices
from exportgate.audit.weights.onnx_activations import activation_rounding, computes_in_half_floats
from exportgate.audit.weights.onnx_quantised import QuantisedConstant, quantised_constants
from exportgate.audit.weights.onnx_scopes import PASS_THROUGH, OnnxScope, read_scopes
from exportgate.audit.weights.raw_tensor import MemoryRange, RawTensor

_LOOKUP_OPERATORS = ("Gather", "GatherBlockQuantized", "EmbedLayerNormalization")
# A tensor of integers with fewer values than this is not a weight.
_SMALLEST_WEIGHT = 256


def read_onnx(files: Sequence[Path]) -> WeightInventory:
    """Return the matrices of these graphs. A tensor that several of them share is read once."""
    scopes, unread = read_scopes(files)
    quantised: dict[tuple[MemoryRange, ...], QuantisedConstant] = {}
    lookup_tables = set[MemoryRange]()
    for scope in scopes:
        for node in scope.nodes:
            for constant in quantised_constants(node, scope):
                quantised[constant.parts] = constant
            lookup_tables.update(table.memory_range for table in _tables_read_by(node, scope))
            unread += _rounded_at_run_time(node, scope)

    found: list[WeightMatrix] = []
    claimed = set[MemoryRange]()
    for constant in quantised.values():
        claimed.update(constant.parts)
        is_table = constant.parts[0] in lookup_tables
        found += [replace(matrix, is_lookup_table=is_table) for matrix in constant.matrices]
    for memory_range, tensor in _distinct_tensors(scopes).items():
        if memory_range in claimed:
            continue
        if tensor.is_float:
            found += matrices(tensor, is_lookup_table=memory_range in lookup_tables)
        elif _may_be_quantised_weight(tensor):
            unread.append(UnreadWeights(tensor.name, tensor.size))
    return WeightInventory(tuple(found), tuple(unread), activation_rounding(scopes), computes_in_half_floats(scopes))


def _distinct_tensors(scopes: Sequence[OnnxScope]) -> dict[MemoryRange, RawTensor]:
    return {tensor.memory_range: tensor for scope in scopes for tensor in scope.tensors.values()}


def _weight_behind(name: str, scope: OnnxScope) -> RawTensor | None:
    """Return the constant that a value is, perhaps dequantised or moved, or None if it is not one."""
    return scope.tensors.get(scope.origin(name, through=(*PASS_THROUGH, "DequantizeLinear")))


def _tables_read_by(node: Any, scope: OnnxScope) -> list[RawTensor]:
    """Return the constants that a node looks rows up in."""
    if node.op_type not in _LOOKUP_OPERATORS:
        return []
    weights = [_weight_behind(name, scope) for name in node.input]
    return [weight for weight in weights if weight]


def _rounded_at_run_time(node: Any, scope: OnnxScope) -> list[UnreadWeights]:
    """Return the matrix that a node quantises as the graph runs, if any. No file holds the values that are used."""
    if node.op_type not in ("QuantizeLinear", "DynamicQuantizeLinear"):
        return []
    weight = _weight_behind(node.input[0], scope)
    if weight is None or len(weight.shape) < 2:
        return []
    return [UnreadWeights(weight.name, weight.size)]


def _may_be_quantised_weight(tensor: RawTensor) -> bool:
    """Return whether integers that no known operator takes may be a weight. Bytes that are all 0 or 1 are a mask."""
    return tensor.size >= _SMALLEST_WEIGHT and bool(tensor.data.max() > 1)
