"""Rows that are sorted by expert, each times its own expert's matrix, in standard operators.

A Scan walks the stack, and an If passes over the experts that have no rows. ONNX Runtime hands a Scan's body a view of
each matrix, where a Gather would copy it and take twice as long. A Scan's results must all have one size, so each
expert takes a tile of its rows at a time, and a Loop goes round again while any has some left.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append, take_over, tidy

# What a trace holds until it is lowered. It takes the rows, the stack and the ends.
PLACEHOLDER = "exportgate::GroupedProduct"
# Each Loop's name starts so, by which it is known after a conversion.
NAME = "grouped_product"
# A tile has this many times an even share of the rows, and some more, so that most calls take one round.
_SHARES, _MORE_ROWS = 3, 16
_FLOAT, _INT, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
# Given a graph, one expert's rows and its part of each stored tensor: their product.
Multiply = Callable[..., Any]


@dataclass(frozen=True)
class GroupedProduct:
    # [rows, inputs], [experts, outputs, inputs], and for each expert the number of rows up to its last.
    rows: Any
    stack: Any
    ends: Any
    result: Any

    def replace(self, new: Any) -> None:
        take_over(self.result, new)
        self.release()

    def release(self) -> None:
        """A removed node's body would go on using outer values, and so keep them in the graph."""
        body = self.result.producer().attributes.get_graph("body")
        for node in ir.traversal.RecursiveGraphIterator(body) if body else ():
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)


def lower_grouped_products(model: Any) -> None:
    nodes = [node for node in model.graph if f"{node.domain}::{node.op_type}" == PLACEHOLDER]
    for node in nodes:
        rows, stack, ends = node.inputs
        rebuild(GroupedProduct(rows, stack, ends, node.outputs[0]), [stack], _plain)
    if nodes:
        tidy(model)
        if not any(node.domain == nodes[0].domain for node in model.graph):
            model.opset_imports.pop(nodes[0].domain, None)


def grouped_products(model: Any) -> Iterator[GroupedProduct]:
    """Those whose stack is still one tensor of floats."""
    for loop in [node for node in model.graph if node.op_type == "Loop" and node.name.startswith(NAME)]:
        inner = {node.op_type: node for node in ir.traversal.RecursiveGraphIterator(loop.attributes["body"].value)}
        if "Gemm" in inner and inner["Scan"].inputs[-1].is_initializer():
            yield GroupedProduct(
                inner["Slice"].inputs[0], inner["Scan"].inputs[-1], inner["Min"].inputs[1], *loop.outputs
            )


def store_in_fp16(model: Any) -> None:
    """The arithmetic stays in fp32, since its range cannot be watched inside a Loop."""
    for product in grouped_products(model):
        stack = product.stack
        stack.const_value = ir.tensor(stack.const_value.numpy().astype(np.float16), name=stack.name)
        stack.type = ir.TensorType(ir.DataType.FLOAT16)
        rebuild(product, [stack], lambda g, rows, matrix: _plain(g, rows, append(g, "Cast", matrix, to=_FLOAT)))


def rebuild(product: GroupedProduct, stored: Sequence[Any], multiply: Multiply) -> None:
    """Work the product out from these tensors, which each have the experts as their first axis."""
    graph, ends, (count, width, _) = product.result.graph, product.ends, product.stack.shape
    one, total = numbers(graph, 1), append(graph, "Shape", product.rows, end=1)
    starts = starts_of(graph, ends)
    most = append(graph, "ReduceMax", append(graph, "Sub", ends, starts))
    share = append(graph, "Div", append(graph, "Mul", total, numbers(graph, _SHARES)), numbers(graph, count))
    tile = append(graph, "Min", most, append(graph, "Add", share, numbers(graph, _MORE_ROWS)))
    rounds = append(graph, "Add", append(graph, "Div", append(graph, "Sub", most, one), tile), one)
    body = _round(
        product, starts, tile, _tiles(product.rows, stored, multiply, tile, _zeros(graph, tile, width)), stored
    )
    result = append(graph, "Loop", append(graph, "Squeeze", rounds), None, _zeros(graph, total, width), body=body)
    result.producer().name = name = f"{NAME}/{product.result.name}/{len(graph)}"
    # ONNX Runtime refuses a name in a body that any value of the outer graph has, even a later one.
    nodes = ir.traversal.RecursiveGraphIterator(body)
    for number, value in enumerate(output for node in nodes for output in node.outputs):
        value.name = f"{name}/{number}"
    product.replace(result)


def starts_of(graph: Any, ends: Any) -> Any:
    zero = numbers(graph, 0)
    return append(graph, "Concat", zero, append(graph, "Slice", ends, zero, numbers(graph, -1)), axis=0)


def numbers(graph: Any, *values: int) -> Any:
    return append(graph, "Constant", value=ir.tensor(np.array(values, np.int64)))


def count_to(graph: Any, size: Any) -> Any:
    zero, one = (append(graph, "Constant", value=ir.tensor(np.array(n, np.int64))) for n in (0, 1))
    return append(graph, "Range", zero, append(graph, "Squeeze", size), one)


def _round(product: GroupedProduct, starts: Any, tile: Any, tiles: Any, stored: Sequence[Any]) -> Any:
    """Each expert's next tile is multiplied, and the real rows among them are written to their places."""
    width = product.stack.shape[1]
    graph = _graph("round", (_INT, ()), (_BOOL, ()), (_FLOAT, (None, width)))
    (number, going, done), one = graph.inputs, numbers(graph, 1)
    first = append(graph, "Add", starts, append(graph, "Mul", number, tile))
    last = append(graph, "Min", append(graph, "Add", first, tile), product.ends)
    spans = [append(graph, "Unsqueeze", each, one) for each in (first, last)]
    inputs = [append(graph, "Less", first, last), *spans, *stored]
    results = append(graph, "Scan", *inputs, body=tiles, num_scan_inputs=len(inputs))
    places = append(graph, "Add", spans[0], count_to(graph, tile))
    real = append(graph, "Transpose", append(graph, "NonZero", append(graph, "Less", places, spans[1])))
    places = append(graph, "Unsqueeze", append(graph, "GatherND", places, real), one)
    written = append(graph, "ScatterND", done, places, append(graph, "GatherND", results, real))
    return _returning(graph, (append(graph, "Identity", going), _BOOL, ()), (written, _FLOAT, (None, width)))


def _tiles(rows: Any, stored: Sequence[Any], multiply: Multiply, tile: Any, blank: Any) -> Any:
    """One expert's tile: its rows' product with zeros after it."""
    parts = [(tensor.dtype, tuple(tensor.shape)[1:]) for tensor in stored]
    graph, used, unused = (
        _graph("expert", (_BOOL, ()), (_INT, (1,)), (_INT, (1,)), *parts),
        _graph("run"),
        _graph("skip"),
    )
    chosen, first, last, *matrix = graph.inputs
    zero = numbers(used, 0)
    product = multiply(used, append(used, "Slice", rows, first, last, zero), *matrix)
    short = append(used, "Sub", tile, append(used, "Sub", last, first))
    padded = append(used, "Pad", product, append(used, "Concat", zero, zero, short, zero, axis=0))
    kind = _FLOAT, (None, None)
    branches = {
        "then_branch": _returning(used, (padded, *kind)),
        "else_branch": _returning(unused, (append(unused, "Identity", blank), *kind)),
    }
    return _returning(graph, (append(graph, "If", chosen, **branches), *kind))


def _plain(graph: Any, rows: Any, matrix: Any) -> Any:
    return append(graph, "Gemm", rows, matrix, transB=1)


def _zeros(graph: Any, height: Any, width: int) -> Any:
    return append(graph, "ConstantOfShape", append(graph, "Concat", height, numbers(graph, width), axis=0))


def _graph(name: str, *inputs: tuple[Any, Sequence[int | None]]) -> Any:
    ports = [ir.val(f"{name}_{index}", dtype, shape) for index, (dtype, shape) in enumerate(inputs)]
    return ir.Graph(ports, [], nodes=[], name=name)


def _returning(graph: Any, *outputs: tuple[Any, Any, Sequence[int | None]]) -> Any:
    for value, dtype, shape in outputs:
        value.type, value.shape = ir.TensorType(dtype), ir.Shape(shape)
        graph.outputs.append(value)
    return graph
