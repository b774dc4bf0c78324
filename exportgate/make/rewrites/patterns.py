"""Recognises attention, RoPE and RMS norms in the graphs that torch.export makes of transformers' eager code.

onnxscript 0.7 skips the checks on a named variable, and those inside an OrValue unless each of its alternatives is a
different operator. Such conditions are tested after the match.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter.pattern import ANY_VALUE, OrValue, Pattern, Var

Check = Callable[[Any, Any], bool]


@dataclass(frozen=True)
class Attention:
    # Each is [batch, heads, length, width]. Keys and values are taken before their heads are repeated.
    query: Any
    key: Any
    value: Any
    mask: Any
    scale: float
    cap: float | None
    result: Any


def find_attention(result: Any) -> Attention | None:
    def pattern(op: Any) -> Any:
        product = op.MatMul(Var("query"), op.Transpose(Var("key"), perm=[0, 1, 3, 2]))
        scaled = OrValue([product * Var("scale"), product])
        capped = OrValue([op.Tanh(scaled / Var("divisor")) * Var("cap"), scaled])
        weights = op.Softmax(OrValue([capped + Var("mask"), capped]), _check=_on_axis(-1, 3), _outputs=["weights"])
        return op.MatMul(weights, Var("value"))

    if not (found := _match(pattern, result)) or not sole_reader(found["weights"], "MatMul"):
        return None
    numbers = {name: _number(found[name]) or 0.0 for name in ("scale", "divisor", "cap") if name in found}
    if min(numbers.values(), default=1) <= 0 or numbers.get("divisor") != numbers.get("cap"):
        return None
    query, key, value, mask = found["query"], _unrepeated(found["key"]), _unrepeated(found["value"]), found.get("mask")
    if not all(map(_is_heads, (query, key, value))) or key.shape[1] != value.shape[1]:
        return None
    # The kernel spreads a mask over rows and heads, but not over positions.
    if mask is not None and (mask.shape is None or len(mask.shape) != 4 or 1 in list(mask.shape)[2:]):
        return None
    return Attention(query, key, value, mask, numbers.get("scale", 1.0), numbers.get("cap"), result)


def _unrepeated(value: Any) -> Any:
    found = _match(lambda op: op.Reshape(op.Expand(op.Unsqueeze(Var("once"), _is(2)), ANY_VALUE), ANY_VALUE), value)
    return found["once"] if found else value


def find_rotation(value: Any) -> tuple[Any, Any, Any] | None:
    """x, cos and sin, where the value is x * cos + rotate_half(x) * sin. The tables are [batch, length, width]."""

    def table(op: Any, name: str) -> Any:
        # The kernel reads half of a table, so its two halves must be the same.
        twice = op.Concat(*[Var(f"angles of {name}")] * 2, _check=_on_axis(-1, 2))
        waves = [op.Cos(twice), op.Sin(twice)]
        return op.Unsqueeze(OrValue([*waves, OrValue(waves) * _is_over(0)], name), _is(1))

    def pattern(op: Any) -> Any:
        x, width = Var("x"), value.shape[3]
        first = op.Slice(x, _is(0), _is(width // 2), _is(-1, 3), _is(1))
        second = op.Slice(x, _is(width // 2), _is_over(width - 1), _is(-1, 3), _is(1))
        return x * table(op, "cos") + op.Concat(op.Neg(second), first, _check=_on_axis(-1, 3)) * table(op, "sin")

    if not _is_heads(value) or not (found := _match(pattern, value)) or not _is_heads(found["x"]):
        return None
    by_row = all(found[name].shape is not None and found[name].shape[0] != 1 for name in ("cos", "sin"))
    return (found["x"], found["cos"], found["sin"]) if by_row else None


def find_rms_norm(result: Any) -> tuple[Any, Any, float, Any] | None:
    """The input, the weight if there is one, the epsilon and the result."""

    def pattern(op: Any) -> Any:
        square = op.ReduceMean(Var("x") ** _is(2), _is(-1)) + Var("epsilon")
        return Var("x") * OrValue([op.Reciprocal(op.Sqrt(square)), square ** _is(-0.5)])

    if not (found := _match(pattern, result)) or (epsilon := _number(found["epsilon"])) is None:
        return None
    if not (x := found["x"]).shape or not isinstance(x.shape[-1], int):
        return None
    scaling = sole_reader(result, "Mul")
    for weight in scaling.inputs if scaling else ():
        if weight is not result and weight.shape is not None and list(weight.shape) == [x.shape[-1]]:
            return x, weight, epsilon, scaling.outputs[0]
    return x, None, epsilon, result


def made_by(value: Any, operator: str) -> Any:
    node = value.producer()
    return node if node is not None and node.op_type == operator else None


def sole_reader(value: Any, operator: str) -> Any:
    readers = [use.node for use in value.uses() if use.node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 and readers[0].op_type == operator and not value.is_graph_output() else None


def _match(pattern: Callable[[Any], Any], value: Any) -> dict[str, Any]:
    """The pattern's variables, if it describes how the value is made. Its parts may have other readers."""
    node = value.producer()
    found = node and Pattern(pattern).match(None, node.graph, node, check_nodes_are_removable=False)
    return dict(found.bindings) if found else {}


def _number(value: Any) -> float | None:
    tensor = ir.convenience.get_const_tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _is(*numbers: float) -> Check:
    return lambda _, value: _number(value) in numbers


def _is_over(bound: float) -> Check:
    return lambda _, value: (_number(value) or bound) > bound


def _on_axis(*axes: int) -> Check:
    return lambda _, node: node.attributes.get_int("axis", -1) in axes


def _is_heads(value: Any) -> bool:
    shape = value.shape
    fixed = shape is not None and len(shape) == 4 and isinstance(shape[1], int) and isinstance(shape[3], int)
    return fixed and value.dtype == ir.DataType.FLOAT
