"""Recognises the SwiGLU activation between an expert's two products, in the form that ONNX Runtime's MoE computes."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from exportgate.make.rewrites.nodes import made_by, scalar_of

# The places of a Slice's inputs.
_STARTS = 1
_AXES = 3
_STEPS = 4
# The two names of the second axis of [rows, columns].
_COLUMNS = {1, -1}


@dataclass(frozen=True)
class SwiGlu:
    """The function gate * sigmoid(alpha * gate) * (up + beta), with gate and up first clipped to the limit."""

    # The value that gate and up are the two halves of.
    gate_and_up: ir.Value
    # Whether its columns alternate between them. Otherwise all of the gate comes first.
    interleaved: bool
    alpha: float
    beta: float
    limit: float


@dataclass(frozen=True)
class _Clipped:
    """A value before it was clipped, and the bounds."""

    value: ir.Value
    low: float = -math.inf
    high: float = math.inf


def find_swiglu(value: ir.Value) -> SwiGlu | None:
    """Return the SwiGLU that makes a value, in whichever order its three factors are multiplied."""
    for swish, up in _factor_orders(value):
        for gate, sigmoid in _factor_orders(swish):
            if found := _as_swiglu(gate, sigmoid, up):
                return found
    return None


def _factor_orders(value: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    """Return the two factors of a product in both orders, or nothing if the value is not a product."""
    product = made_by(value, "Mul")
    if product is None:
        return []
    first, second = product.inputs
    return [(first, second), (second, first)]


def _as_swiglu(gate: ir.Value, sigmoid_result: ir.Value, shifted_up: ir.Value) -> SwiGlu | None:
    sigmoid = made_by(sigmoid_result, "Sigmoid")
    if sigmoid is None:
        return None
    inside_sigmoid, alpha = _split_off_scalar(sigmoid.inputs[0], "Mul", neutral=1.0)
    if inside_sigmoid is not gate:
        return None
    up, beta = _split_off_scalar(shifted_up, "Add", neutral=0.0)

    # The kernel clips the gate from above only, and its partner on both sides, all at one limit.
    clipped_gate = _undo_clip(gate)
    clipped_up = _undo_clip(up)
    limit = clipped_gate.high
    if clipped_gate.low != -math.inf or (clipped_up.low, clipped_up.high) != (-limit, limit):
        return None

    whole = _common_source(clipped_gate.value, clipped_up.value)
    if whole is None:
        return None
    if _are_two_halves(clipped_gate.value, clipped_up.value):
        return SwiGlu(whole, False, alpha, beta, limit)
    if _are_alternate_columns(whole, clipped_gate.value, clipped_up.value):
        return SwiGlu(whole, True, alpha, beta, limit)
    return None


def _split_off_scalar(value: ir.Value, operator: str, neutral: float) -> tuple[ir.Value, float]:
    """Return x and c where the value is operator(x, c) for a constant c. Any other value comes back with `neutral`."""
    node = made_by(value, operator)
    scalar = _scalar_input(node, 1) if node else None
    if node is None or scalar is None:
        return value, neutral
    return node.inputs[0], scalar


def _undo_clip(value: ir.Value) -> _Clipped:
    """Look through a Clip with constant bounds. Any other value counts as clipped at infinity."""
    clip = made_by(value, "Clip")
    if clip is None:
        return _Clipped(value)
    low = _scalar_input(clip, 1, default=-math.inf)
    high = _scalar_input(clip, 2, default=math.inf)
    if low is None or high is None:
        return _Clipped(value)
    return _Clipped(clip.inputs[0], low, high)


def _common_source(first: ir.Value, second: ir.Value) -> ir.Value | None:
    """Return the value that both are made from, if there is one and they have the same shape."""
    if first.shape is None or first.shape != second.shape:
        return None
    if first.producer() is None or second.producer() is None:
        return None
    source = first.producer().inputs[0]
    return source if source is second.producer().inputs[0] else None


def _are_two_halves(first: ir.Value, second: ir.Value) -> bool:
    split = made_by(first, "Split")
    if split is None:
        return False
    return tuple(split.outputs) == (first, second) and split.attributes.get_int("axis") in _COLUMNS


def _are_alternate_columns(whole: ir.Value, first: ir.Value, second: ir.Value) -> bool:
    if not _takes_every_other_column(first, start=0) or not _takes_every_other_column(second, start=1):
        return False
    return bool(whole.shape[1] == 2 * first.shape[1])


def _takes_every_other_column(value: ir.Value, start: int) -> bool:
    cut = made_by(value, "Slice")
    if cut is None or _scalar_input(cut, _AXES) not in _COLUMNS:
        return False
    return _scalar_input(cut, _STARTS) == start and _scalar_input(cut, _STEPS) == 2


def _scalar_input(node: ir.Node, index: int, default: float | None = None) -> float | None:
    """Return an input as a number: `default` if it is left out, and None if it is not one fixed number."""
    if index >= len(node.inputs) or node.inputs[index] is None:
        return default
    return scalar_of(node.inputs[index])
