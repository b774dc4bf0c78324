"""Recognises attention, RoPE and RMS norms in the graphs that torch.export makes of transformers' eager code."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir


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


def made_by(value: Any, operator: str) -> Any:
    node = value.producer()
    return node if node is not None and node.op_type == operator else None


def sole_reader(value: Any, operator: str) -> Any:
    readers = [use.node for use in value.uses() if use.node.op_type != "Shape"]
    return readers[0] if len(readers) == 1 and readers[0].op_type == operator and not value.is_graph_output() else None


def _number(value: Any) -> float | None:
    tensor = ir.convenience.get_const_tensor(value)
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _with_number(value: Any, operator: str) -> tuple[Any, float] | None:
    """x and n, where the value is operator(x, n)."""
    node = made_by(value, operator)
    number = node and _number(node.inputs[1])
    return None if number is None else (node.inputs[0], number)


def _is_heads(value: Any) -> bool:
    shape = value.shape
    fixed = shape is not None and len(shape) == 4 and isinstance(shape[1], int) and isinstance(shape[3], int)
    return fixed and value.dtype == ir.DataType.FLOAT


def find_attention(softmax: Any) -> Attention | None:
    scores, mask, cap = softmax.inputs[0], None, None
    if masking := made_by(scores, "Add"):
        scores, mask = masking.inputs
    if (outer := _with_number(scores, "Mul")) and (tanh := made_by(outer[0], "Tanh")):
        inner = _with_number(tanh.inputs[0], "Div")
        if not inner or inner[1] != outer[1]:
            return None
        scores, cap = inner
    scores, scale = _with_number(scores, "Mul") or (scores, 1.0)
    product, weighted = made_by(scores, "MatMul"), sole_reader(softmax.outputs[0], "MatMul")
    turn = product and made_by(product.inputs[1], "Transpose")
    if not turn or not weighted or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    query, key, value = product.inputs[0], _unrepeated(turn.inputs[0]), _unrepeated(weighted.inputs[1])
    plain = list(turn.attributes.get_ints("perm", ())) == [0, 1, 3, 2] and weighted.inputs[0] is softmax.outputs[0]
    if not plain or not all(map(_is_heads, (query, key, value))) or key.shape[1] != value.shape[1] or scale <= 0:
        return None
    # The kernel spreads a mask over rows and heads, but not over positions.
    if mask is not None and (mask.shape is None or len(mask.shape) != 4 or 1 in list(mask.shape)[2:]):
        return None
    return Attention(query, key, value, mask, scale, cap, weighted.outputs[0])


def _unrepeated(value: Any) -> Any:
    merge = made_by(value, "Reshape")
    spread = merge and made_by(merge.inputs[0], "Expand")
    widen = spread and made_by(spread.inputs[0], "Unsqueeze")
    return widen.inputs[0] if widen and _number(widen.inputs[1]) == 2 else value


def find_rotation(value: Any) -> tuple[Any, Any, Any] | None:
    """x, cos and sin, where the value is x * cos + rotate_half(x) * sin. The tables are [batch, length, width]."""
    total = made_by(value, "Add")
    if not total:
        return None
    straight, turned = (made_by(part, "Mul") for part in total.inputs)
    halves = straight and turned and made_by(turned.inputs[0], "Concat")
    negated = halves and len(halves.inputs) == 2 and made_by(halves.inputs[0], "Neg")
    if not negated or not _is_heads(value) or halves.attributes.get_int("axis") not in (-1, 3):
        return None
    plain, width = straight.inputs[0], value.shape[3]
    cuts = [_cut(part, plain, width) for part in (halves.inputs[1], negated.inputs[0])]
    tables = [_table(product.inputs[1]) for product in (straight, turned)]
    fits = cuts == [(0, width // 2), (width // 2, width)] and all(table is not None for table in tables)
    return (plain, tables[0], tables[1]) if fits and _is_heads(plain) else None


def _cut(value: Any, whole: Any, width: int) -> tuple[float, float] | None:
    node = made_by(value, "Slice")
    if not node or node.inputs[0] is not whole or len(node.inputs) != 5:
        return None
    start, stop, axis, step = map(_number, node.inputs[1:])
    return (start, min(stop, width)) if start is not None and stop and axis in (-1, 3) and step == 1 else None


def _table(value: Any) -> Any:
    """Only one whose two halves are the same, with a row for each row of the batch."""
    widen = made_by(value, "Unsqueeze")
    if not widen or _number(widen.inputs[1]) != 1 or (table := widen.inputs[0]).shape is None or table.shape[0] == 1:
        return None
    wave = (_with_number(table, "Mul") or (table,))[0].producer()
    twice: Any = wave and wave.op_type in ("Cos", "Sin") and made_by(wave.inputs[0], "Concat")
    same = twice and len(twice.inputs) == 2 and twice.inputs[0] is twice.inputs[1]
    return table if same and twice.attributes.get_int("axis") in (-1, 2) else None


def find_rms_norm(product: Any) -> tuple[Any, Any, float, Any] | None:
    """The input, the weight if there is one, the epsilon and the result."""
    value, factor = product.inputs
    inverse, power = made_by(factor, "Reciprocal"), _with_number(factor, "Pow")
    root = inverse and made_by(inverse.inputs[0], "Sqrt")
    under = root.inputs[0] if root else power[0] if power and power[1] == -0.5 else None
    shifted = None if under is None else _with_number(under, "Add")
    mean = shifted and made_by(shifted[0], "ReduceMean")
    if not shifted or not mean or len(mean.inputs) != 2 or _number(mean.inputs[1]) != -1:
        return None
    if _with_number(mean.inputs[0], "Pow") != (value, 2) or not value.shape or not isinstance(value.shape[-1], int):
        return None
    if scaling := sole_reader(product.outputs[0], "Mul"):
        (weight,) = (each for each in scaling.inputs if each is not product.outputs[0])
        if weight.shape is not None and list(weight.shape) == [value.shape[-1]]:
            return value, weight, shifted[1], scaling.outputs[0]
    return value, None, shifted[1], product.outputs[0]
