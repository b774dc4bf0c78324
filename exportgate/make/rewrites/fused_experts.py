"""Experts as ONNX Runtime's MoE and QMoE operators, where those are the same function, and experts in 8 or 4 bits.

One such operator takes the place of two grouped products and the SwiGLU between them. It is told that each row has one
expert, at a weight of 1. So the model's own router still chooses and weighs, in whatever way it does.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from exportgate.core.arrays import Array
from exportgate.core.precision import Format
from exportgate.graphs.editing import append, constant, tidy
from exportgate.make.rewrites.grouped_products import GroupedProduct, grouped_products, rebuild, starts_of
from exportgate.make.rewrites.nodes import arange, int_vector, made_by
from exportgate.make.rewrites.packing import Rounded, Rounder
from exportgate.make.rewrites.swiglu import SwiGlu, find_swiglu

# An index that puts the rows of each expert's matrix in order.
_RowOrder = Array | slice
_SAME_ORDER = slice(None)
# Takes a stack and an order of its rows, adds the stack to the graph as an operator wants it, and returns those inputs.
_AddStack = Callable[[ir.Value, _RowOrder], list[ir.Value]]
_ONE_EXPERT_WITH_SWIGLU = {"k": 1, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}


@dataclass(frozen=True)
class _ExpertLayer:
    """One layer's experts, as down(activation(gate_up(rows) + bias))."""

    gate_up: GroupedProduct
    # [experts, outputs].
    bias: ir.Value | None
    activation: SwiGlu
    down: GroupedProduct


def fuse_experts(model: ir.Model) -> int:
    """Replace each layer of experts that suits it by MoE, in floats. Return how many were replaced."""
    stacks = {product.stack for product in grouped_products(model)}
    count = 0
    for layer in _expert_layers(model, stacks, group=1):
        _replace_layer(layer, "MoE", _add_float_stack)
        count += 1
    tidy(model)
    return count


def quantise_experts(model: ir.Model, rounder: Rounder, accuracy_level: int | None) -> None:
    """Store the experts as `rounder` rounds them: in QMoE where that suits, and otherwise product by product.

    With no `accuracy_level`, activations are not rounded, which rules QMoE out.
    """
    rounded = {product.stack: rounder(product.stack.const_value.numpy()) for product in grouped_products(model)}
    if accuracy_level:
        for format in sorted({stack.format for stack in rounded.values()}):
            if format.integer:
                _fuse_as_qmoe(model, rounded, format, accuracy_level)
    for product in grouped_products(model):
        if rounded[product.stack].format.integer:
            model.opset_imports.setdefault("com.microsoft", 1)
            _quantise_product(product, rounded[product.stack])


def _fuse_as_qmoe(model: ir.Model, rounded: Mapping[ir.Value, Rounded], format: Format, accuracy_level: int) -> None:
    """Replace by QMoE each layer of experts that suits it, and whose two stacks both have this format."""

    def add_packed_stack(stack: ir.Value, order: _RowOrder) -> list[ir.Value]:
        data = rounded[stack].data[:, order]
        # QMoE takes all the groups of a row as one axis.
        flat = data.reshape(*data.shape[:2], -1)
        return _add_packed(stack, flat, rounded[stack].scales[:, order])

    stacks = {stack for stack in rounded if rounded[stack].format == format}
    attributes = {"expert_weight_bits": format.bits, "block_size": format.group, "accuracy_level": accuracy_level}
    for layer in _expert_layers(model, stacks, format.group):
        _replace_layer(layer, "QMoE", add_packed_stack, **attributes)
    tidy(model)


def _quantise_product(product: GroupedProduct, rounded: Rounded) -> None:
    """Keep a grouped product's Loop, with MatMulNBits inside it."""
    _, outputs, inputs = product.stack.shape
    attributes = {"K": inputs, "N": outputs, "bits": rounded.format.bits, "block_size": rounded.format.group}

    def multiply(graph: ir.Graph, rows: ir.Value, data: ir.Value, scales: ir.Value) -> ir.Value:
        return append(graph, "com.microsoft::MatMulNBits", rows, data, scales, **attributes)

    rebuild(product, _add_packed(product.stack, rounded.data, rounded.scales), multiply)


def _add_float_stack(stack: ir.Value, order: _RowOrder) -> list[ir.Value]:
    return [_reordered(stack, order)]


def _add_packed(stack: ir.Value, data: Array, scales: Array) -> list[ir.Value]:
    return [
        constant(stack.graph, f"{stack.name}/packed", data),
        constant(stack.graph, f"{stack.name}/scales", scales.astype(stack.dtype.numpy())),
    ]


def _reordered(weight: ir.Value, order: _RowOrder) -> ir.Value:
    return constant(weight.graph, f"{weight.name}/ordered", weight.const_value.numpy()[:, order])


def _expert_layers(model: ir.Model, stacks: Collection[ir.Value], group: int) -> Iterator[_ExpertLayer]:
    """Yield the layers that the kernels can compute, among those whose two stacks are both in `stacks`."""
    by_result = {product.result: product for product in grouped_products(model) if product.stack in stacks}
    for down in by_result.values():
        activation = find_swiglu(down.rows)
        if activation is None:
            continue
        unbiased, bias = _split_off_bias(activation.gate_and_up)
        gate_up = by_result.get(unbiased)
        if gate_up is not None and _fit_the_kernel(gate_up, down, group):
            yield _ExpertLayer(gate_up, bias, activation, down)


def _split_off_bias(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Return the value before each row's own expert's bias was added, and the table of those biases if there is one."""
    addition = made_by(value, "Add")
    if addition is None:
        return value, None
    lookup = made_by(addition.inputs[1], "Gather")
    if lookup is None or not lookup.inputs[0].is_initializer():
        return value, None
    return addition.inputs[0], lookup.inputs[0]


def _fit_the_kernel(gate_up: GroupedProduct, down: GroupedProduct, group: int) -> bool:
    """Return whether two products are one fp32 layer that keeps its width, with sizes that `group` divides."""
    if gate_up.ends is not down.ends or gate_up.stack.dtype != ir.DataType.FLOAT:
        return False
    hidden_size = gate_up.stack.shape[2]
    _, output_size, intermediate_size = down.stack.shape
    return bool(hidden_size == output_size and hidden_size % group == 0 and intermediate_size % group == 0)


def _replace_layer(layer: _ExpertLayer, operator: str, add_stack: _AddStack, **attributes: int) -> None:
    """Replace a layer's two grouped products and its activation by one `operator`, which is MoE or QMoE."""
    activation = layer.activation
    # The kernels take each gate followed by its partner.
    order: _RowOrder = _SAME_ORDER
    if not activation.interleaved:
        order = np.arange(layer.gate_up.stack.shape[1]).reshape(2, -1).T.ravel()
    bias = None if layer.bias is None else _reordered(layer.bias, order)
    inputs = [
        layer.gate_up.rows,
        _one_hot_experts(layer.gate_up),
        *add_stack(layer.gate_up.stack, order),
        bias,
        *add_stack(layer.down.stack, _SAME_ORDER),
    ]
    swiglu = {"activation_alpha": activation.alpha, "activation_beta": activation.beta}
    if activation.limit < math.inf:
        swiglu["swiglu_limit"] = activation.limit

    graph = layer.down.result.graph
    fused = append(graph, f"com.microsoft::{operator}", *inputs, **_ONE_EXPERT_WITH_SWIGLU, **swiglu, **attributes)
    layer.down.replace(fused)
    layer.gate_up.release()


def _one_hot_experts(product: GroupedProduct) -> ir.Value:
    """Add nodes that give [rows, experts], with a 1 for each row's own expert. They stand for a router's scores."""
    graph = product.result.graph
    add = partial(append, graph)
    row_count = add("Shape", product.rows, end=1)
    row_numbers = add("Unsqueeze", arange(graph, row_count), int_vector(graph, 1))
    from_start = add("GreaterOrEqual", row_numbers, starts_of(graph, product.ends))
    before_end = add("Less", row_numbers, product.ends)
    return add("Cast", add("And", from_start, before_end), to=ir.DataType.FLOAT)
