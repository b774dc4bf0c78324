"""Recognises attention, RoPE and RMS norms in the graphs that torch.export makes of transformers' eager code.

The patterns are written for onnxscript's matcher. Each `find_` function says why onnxscript's own rule is not used.

onnxscript 0.7 skips the checks on a named variable, and those inside an OrValue unless each of its alternatives is a
different operator. Such conditions are tested after the match.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter.pattern import ANY_VALUE, OrValue, Pattern, Var

from exportgate.make.rewrites.nodes import scalar_of, sole_reader

# A condition inside a pattern. It takes the matcher's context, and a value or a node.
_Condition = Callable[[Any, Any], bool]


@dataclass(frozen=True)
class AttentionMatch:
    """The parts of softmax(softcap(query @ key.T * scale) + mask) @ value."""

    # Each is [batch, heads, length, head size]. Keys and values are taken before their heads are repeated.
    query: ir.Value
    key: ir.Value
    value: ir.Value
    mask: ir.Value | None
    scale: float
    softcap: float | None
    result: ir.Value


@dataclass(frozen=True)
class RopeMatch:
    """The parts of x * cos + rotate_half(x) * sin."""

    # [batch, heads, length, head size].
    x: ir.Value
    # Each is [batch, length, head size], and its two halves are the same.
    cos: ir.Value
    sin: ir.Value


@dataclass(frozen=True)
class RmsNormMatch:
    """The parts of x / sqrt(mean(x ** 2) + epsilon) * weight."""

    x: ir.Value
    weight: ir.Value | None
    epsilon: float
    result: ir.Value


def find_attention(result: ir.Value) -> AttentionMatch | None:
    """Return the attention that makes a value, if ONNX Runtime's kernel can compute it.

    onnxscript 0.7.2 has no rule that makes opset 23's Attention from MatMul and Softmax. Its rule for ONNX Runtime's
    operators refuses repeated heads (Llama, Qwen 3, Gemma 3), since it cannot tell from our graphs' shapes that keys
    and values are of one length. It has no pattern for a soft cap (Gemma 2).
    """
    found = _match(_attention_pattern, result)
    if not found or not sole_reader(found["weights"], "MatMul"):
        return None

    numbers = {}
    for name in ("scale", "divisor", "softcap"):
        if name in found:
            number = scalar_of(found[name])
            if number is None or number <= 0:
                return None
            numbers[name] = number
    if numbers.get("divisor") != numbers.get("softcap"):
        return None

    query = found["query"]
    key = _before_repeating_heads(found["key"])
    value = _before_repeating_heads(found["value"])
    if not all(map(_is_split_into_heads, (query, key, value))) or key.shape[1] != value.shape[1]:
        return None
    mask = found.get("mask")
    if mask is not None and not _covers_all_positions(mask):
        return None
    return AttentionMatch(query, key, value, mask, numbers.get("scale", 1.0), numbers.get("softcap"), result)


def find_rope(result: ir.Value) -> RopeMatch | None:
    """Return the rotation that makes a value, if ONNX Runtime's kernel can compute it.

    onnxscript 0.7.2's rule for opset 23 does not match tables that are multiplied by a factor, as Phi-3's LongRoPE's
    are. It does match one row of angles for a whole batch, and ONNX Runtime then refuses to run the result. Its rules
    for ONNX Runtime's own RotaryEmbedding want the angles from a MatMul, and transformers 5.27 makes them by a Mul.
    """
    if not _is_split_into_heads(result):
        return None
    found = _match(lambda op: _rope_pattern(op, head_size=result.shape[3]), result)
    if not found or not _is_split_into_heads(found["x"]):
        return None
    # The kernel does not spread one row of angles over a batch.
    for table in (found["cos"], found["sin"]):
        if table.shape is None or table.shape[0] == 1:
            return None
    return RopeMatch(found["x"], found["cos"], found["sin"])


def find_rms_norm(normalised: ir.Value) -> RmsNormMatch | None:
    """Return the RMS norm whose result, before any weight is applied, is this value.

    onnxscript 0.7.2's rule is right for Llama, Qwen 3, Gemma 3 and Phi-3, but matches none of Gemma 4's norms: it
    knows neither a power of -0.5 nor a norm with no weight. It also takes any factor for the weight, and ONNX Runtime
    refuses to run the result if that factor has an axis that is longer than the input's.
    """
    found = _match(_rms_norm_pattern, normalised)
    if not found:
        return None
    x = found["x"]
    epsilon = scalar_of(found["epsilon"])
    if epsilon is None or not x.shape or not isinstance(x.shape[-1], int):
        return None

    scaling = sole_reader(normalised, "Mul")
    if scaling is not None:
        for factor in scaling.inputs:
            is_one_per_channel = factor.shape is not None and list(factor.shape) == [x.shape[-1]]
            if factor is not normalised and is_one_per_channel:
                return RmsNormMatch(x, factor, epsilon, scaling.outputs[0])
    return RmsNormMatch(x, None, epsilon, normalised)


def _attention_pattern(op: Any) -> Any:
    scores = op.MatMul(Var("query"), op.Transpose(Var("key"), perm=[0, 1, 3, 2]))
    scaled = OrValue([scores * Var("scale"), scores])
    capped = OrValue([op.Tanh(scaled / Var("divisor")) * Var("softcap"), scaled])
    masked = OrValue([capped + Var("mask"), capped])
    weights = op.Softmax(masked, _check=_on_axis(-1, 3), _outputs=["weights"])
    return op.MatMul(weights, Var("value"))


def _repeated_heads_pattern(op: Any) -> Any:
    """Return the pattern of transformers' `repeat_kv`."""
    with_new_axis = op.Unsqueeze(Var("unrepeated"), _equals(2))
    return op.Reshape(op.Expand(with_new_axis, ANY_VALUE), ANY_VALUE)


def _rope_pattern(op: Any, head_size: int) -> Any:
    x = Var("x")
    middle = head_size // 2
    # A Slice takes its starts, ends, axes and steps.
    first_half = op.Slice(x, _equals(0), _equals(middle), _equals(-1, 3), _equals(1))
    second_half = op.Slice(x, _equals(middle), _exceeds(head_size - 1), _equals(-1, 3), _equals(1))
    rotated = op.Concat(op.Neg(second_half), first_half, _check=_on_axis(-1, 3))
    return x * _rope_table_pattern(op, "cos") + rotated * _rope_table_pattern(op, "sin")


def _rope_table_pattern(op: Any, name: str) -> Any:
    # The kernel reads half of a table, so its two halves must be the same.
    angles = Var(f"angles of {name}")
    both_halves = op.Concat(angles, angles, _check=_on_axis(-1, 2))
    waves = [op.Cos(both_halves), op.Sin(both_halves)]
    # LongRoPE and YaRN multiply the table by a factor.
    scaled = OrValue(waves) * _exceeds(0)
    table = OrValue([*waves, scaled], name)
    return op.Unsqueeze(table, _equals(1))


def _rms_norm_pattern(op: Any) -> Any:
    mean_square = op.ReduceMean(Var("x") ** _equals(2), _equals(-1)) + Var("epsilon")
    inverse_root = OrValue([op.Reciprocal(op.Sqrt(mean_square)), mean_square ** _equals(-0.5)])
    return Var("x") * inverse_root


def _match(pattern: Callable[[Any], Any], value: ir.Value) -> dict[str, ir.Value]:
    """Return the pattern's variables if it describes how the value is made. Its parts may have other readers."""
    node = value.producer()
    if node is None:
        return {}
    found = Pattern(pattern).match(None, node.graph, node, check_nodes_are_removable=False)
    return dict(found.bindings) if found else {}


def _equals(*numbers: float) -> _Condition:
    """Return the condition that a value is a constant, and one of these numbers."""
    return lambda _, value: scalar_of(value) in numbers


def _exceeds(bound: float) -> _Condition:
    """Return the condition that a value is a constant above the bound."""

    def condition(_: Any, value: ir.Value) -> bool:
        number = scalar_of(value)
        return number is not None and number > bound

    return condition


def _on_axis(*axes: int) -> _Condition:
    """Return the condition that a node works on one of these axes."""
    return lambda _, node: node.attributes.get_int("axis", -1) in axes


def _before_repeating_heads(value: ir.Value) -> ir.Value:
    found = _match(_repeated_heads_pattern, value)
    return found["unrepeated"] if found else value


def _is_split_into_heads(value: ir.Value) -> bool:
    """Return whether a value is [batch, heads, length, head size] in fp32, with a fixed number and size of heads."""
    if value.dtype != ir.DataType.FLOAT or value.shape is None or len(value.shape) != 4:
        return False
    _, heads, _, head_size = value.shape
    return isinstance(heads, int) and isinstance(head_size, int)


def _covers_all_positions(mask: ir.Value) -> bool:
    """Return whether a mask has an entry for each query and key. The kernel broadcasts only over rows and heads."""
    if mask.shape is None or len(mask.shape) != 4:
        return False
    _, _, queries, keys = mask.shape
    return 1 not in (queries, keys)
