"""Experts as ONNX Runtime's MoE and QMoE, where those are the same function, and experts in 8 or 4 bits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from exportgate.core.arrays import Array
from exportgate.graphs.editing import append, constant, tidy
from exportgate.make.rewrites.grouped_products import (
    GroupedProduct,
    count_to,
    grouped_products,
    numbers,
    rebuild,
    starts_of,
)
from exportgate.make.rewrites.packing import Store
from exportgate.make.rewrites.patterns import made_by

# Of a matrix's rows.
Order = Array | slice
_AS_IT_IS = slice(None)
_ONE_SWIGLU = {"k": 1, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}


@dataclass(frozen=True)
class _Gate:
    """gate * sigmoid(alpha * gate) * (up + beta), with both first held to the limit. They are parts of `both`."""

    both: Any
    interleaved: bool
    alpha: float
    beta: float
    limit: float


def fuse_experts(model: Any) -> int:
    """As MoE, in floats. How many layers that suited."""

    def whole(stack: Any, order: Order) -> list[Any]:
        return [constant(model.graph, f"{stack.name}/ordered", stack.const_value.numpy()[:, order])]

    count = _fuse(model, "MoE", whole, 1, {product.stack for product in grouped_products(model)})
    tidy(model)
    return count


def quantise_experts(model: Any, store: Store, accuracy: int | None) -> None:
    """As QMoE, or else product by product. With no `accuracy`, activations are not rounded, which rules QMoE out."""
    rounded = {product.stack: store(product.stack.const_value.numpy()) for product in grouped_products(model)}

    def packed(stack: Any, order: Order, flat: bool = True) -> list[Any]:
        data, scales = rounded[stack].data[:, order], rounded[stack].scales[:, order].astype(stack.dtype.numpy())
        parts = {"packed": data.reshape(*data.shape[:2], -1) if flat else data, "scales": scales}
        return [constant(stack.graph, f"{stack.name}/{name}", array) for name, array in parts.items()]

    for format in sorted({each.format for each in rounded.values() if accuracy and each.format.integer}):
        settings = {"expert_weight_bits": format.bits, "block_size": format.group, "accuracy_level": accuracy or 0}
        stacks = {stack for stack, each in rounded.items() if each.format == format}
        _fuse(model, "QMoE", packed, format.group, stacks, **settings)
        tidy(model)
    for product in grouped_products(model):
        (_, outputs, inputs), format = product.stack.shape, rounded[product.stack].format
        if format.integer:
            sizes = {"K": inputs, "N": outputs, "bits": format.bits, "block_size": format.group}
            model.opset_imports.setdefault("com.microsoft", 1)
            rebuild(product, packed(product.stack, _AS_IT_IS, flat=False), partial(_multiply, sizes))


def _multiply(sizes: dict[str, int], graph: Any, *inputs: Any) -> Any:
    return append(graph, "com.microsoft::MatMulNBits", *inputs, **sizes)


def _fuse(
    model: Any, operator: str, store: Callable[[Any, Order], list[Any]], block: int, stacks: set[Any], **settings: int
) -> int:
    """Each row has one expert, at a weight of 1. So the model's own router still chooses and weighs, in any way."""
    graph, count = model.graph, 0
    products = {product.result: product for product in grouped_products(model) if product.stack in stacks}
    for last in products.values():
        gate = _find_gate(last.rows)
        inner, bias = _unbiased(gate.both) if gate else (None, None)
        if not (gate and (first := products.get(inner)) and _fit_the_kernel(first, last, block)):
            continue
        # The kernels take gates and their partners in turns.
        order: Order = _AS_IT_IS if gate.interleaved else np.arange(first.stack.shape[1]).reshape(2, -1).T.ravel()
        biases = bias and constant(graph, f"{bias.name}/ordered", bias.const_value.numpy()[:, order])
        inputs = first.rows, _owners(first), *store(first.stack, order), biases, *store(last.stack, _AS_IT_IS)
        function = {"activation_alpha": gate.alpha, "activation_beta": gate.beta}
        function |= {"swiglu_limit": gate.limit} if gate.limit < math.inf else {}
        last.replace(append(graph, f"com.microsoft::{operator}", *inputs, **_ONE_SWIGLU, **function, **settings))
        first.release()
        count += 1
    return count


def _fit_the_kernel(first: GroupedProduct, last: GroupedProduct, block: int) -> bool:
    width, inner = first.stack.shape[2], last.stack.shape[2]
    alike = first.ends is last.ends and first.stack.dtype == ir.DataType.FLOAT
    return bool(alike and width == last.stack.shape[1] and width % block == inner % block == 0)


def _owners(product: GroupedProduct) -> Any:
    """[rows, experts], with a 1 for each row's own."""
    add, graph = partial(append, product.result.graph), product.result.graph
    rows = add("Unsqueeze", count_to(graph, add("Shape", product.rows, end=1)), numbers(graph, 1))
    inside = add("And", add("GreaterOrEqual", rows, starts_of(graph, product.ends)), add("Less", rows, product.ends))
    return add("Cast", inside, to=ir.DataType.FLOAT)


def _unbiased(value: Any) -> tuple[Any, Any]:
    """The value before each row's own bias was added, and the table of those biases."""
    addition = made_by(value, "Add")
    lookup = addition and made_by(addition.inputs[1], "Gather")
    return (addition.inputs[0], lookup.inputs[0]) if lookup and lookup.inputs[0].is_initializer() else (value, None)


def _find_gate(value: Any) -> _Gate | None:
    for glu, up in _factors(value):
        for gate, other in _factors(glu):
            if not (sigmoid := made_by(other, "Sigmoid")):
                continue
            scaled, alpha = _before(sigmoid.inputs[0], "Mul", 1.0)
            up, beta = _before(up, "Add", 0.0)
            (first, low, limit), (second, *bounds) = _unclipped(gate), _unclipped(up)
            if scaled is gate and low == -math.inf and bounds == [-limit, limit] and (halves := _halves(first, second)):
                return _Gate(*halves, alpha, beta, limit)
    return None


def _factors(value: Any) -> list[tuple[Any, ...]]:
    node = made_by(value, "Mul")
    return [tuple(node.inputs), tuple(node.inputs)[::-1]] if node else []


def _before(value: Any, operator: str, neutral: float) -> tuple[Any, float]:
    node = made_by(value, operator)
    number = node and _number(node, 1)
    return (value, neutral) if number is None else (node.inputs[0], number)


def _unclipped(value: Any) -> tuple[Any, float | None, float]:
    node = made_by(value, "Clip")
    high = node and _number(node, 2, math.inf)
    return (value, -math.inf, math.inf) if high is None else (node.inputs[0], _number(node, 1, -math.inf), high)


def _halves(first: Any, second: Any) -> tuple[Any, bool] | None:
    """What they are the two halves of, and whether its columns alternate between them."""
    one, other = first.producer(), second.producer()
    if (
        not one
        or not other
        or one.inputs[0] is not other.inputs[0]
        or first.shape is None
        or first.shape != second.shape
    ):
        return None
    both = one.inputs[0]
    if one.op_type == "Split" and tuple(one.outputs) == (first, second) and one.attributes.get_int("axis") in (1, -1):
        return both, False
    if one.op_type == other.op_type == "Slice" and both.shape[1] == 2 * first.shape[1]:
        starts, axes, steps = ([_number(node, index) for node in (one, other)] for index in (1, 3, 4))
        return (both, True) if starts == [0, 1] and steps == [2, 2] and set(axes) <= {1, -1} else None
    return None


def _number(node: Any, index: int, absent: float | None = None) -> float | None:
    """None for an input that is not one fixed number."""
    if index >= len(node.inputs) or node.inputs[index] is None:
        return absent
    tensor = ir.convenience.get_const_tensor(node.inputs[index])
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None
