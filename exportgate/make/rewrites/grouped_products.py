"""The grouped product of a mixture of experts, in standard ONNX operators.

A grouped product takes rows that are sorted by expert, and multiplies each by its own expert's matrix:

    Loop over rounds
        Scan over the stack of experts
            If the expert has rows left: multiply its next tile of them
        write the real rows of each tile to their places in the result

ONNX Runtime hands a Scan's body a view of each matrix, where a Gather would copy it and take twice as long. A Scan's
results must all have one size, which is why each expert takes a tile of its rows at a time, and why the Loop goes round
again while any has some left.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append, take_over, tidy
from exportgate.make.rewrites.nodes import arange, int_vector, nodes_of

# The operator that a trace holds until it is lowered. It takes the rows, the stack and the ends.
PLACEHOLDER = "exportgate::GroupedProduct"
# The beginning of each such Loop's name, by which `grouped_products` finds it again.
NAME = "grouped_product"
# A tile has at most rows / experts * _SHARES_IN_A_TILE + _SPARE_ROWS rows, so that most calls take one round.
_SHARES_IN_A_TILE = 3
_SPARE_ROWS = 16

_FLOAT = ir.DataType.FLOAT
_INT = ir.DataType.INT64
_BOOL = ir.DataType.BOOL

# Takes a graph, one expert's rows, and that expert's part of each stored tensor. Adds their product to the graph.
Multiply = Callable[..., ir.Value]


@dataclass(frozen=True)
class GroupedProduct:
    """The inputs and the result of one grouped product in a graph."""

    # [rows, inputs], sorted by expert.
    rows: ir.Value
    # [experts, outputs, inputs].
    stack: ir.Value
    # For each expert, the number of rows up to and with its last.
    ends: ir.Value
    result: ir.Value

    def replace(self, new: ir.Value) -> None:
        """Put another value in the place of the result."""
        take_over(self.result, new)
        self.release()

    def release(self) -> None:
        """Disconnect the Loop's body. Once removed it would go on using outer values, and keep them in the graph."""
        body = self.result.producer().attributes.get_graph("body")
        if body is None:
            return
        for node in ir.traversal.RecursiveGraphIterator(body):
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)


def lower_grouped_products(model: ir.Model) -> None:
    """Replace each of a trace's placeholders by a Loop."""
    domain, _, operator = PLACEHOLDER.partition("::")
    placeholders = [node for node in nodes_of(model.graph, operator) if node.domain == domain]
    if not placeholders:
        return
    for node in placeholders:
        rows, stack, ends = node.inputs
        rebuild(GroupedProduct(rows, stack, ends, node.outputs[0]), [stack], _multiply)
    tidy(model)
    if not any(node.domain == domain for node in model.graph):
        model.opset_imports.pop(domain, None)


def grouped_products(model: ir.Model) -> Iterator[GroupedProduct]:
    """Yield a graph's grouped products whose stack is still one tensor of floats."""
    for loop in nodes_of(model.graph, "Loop"):
        if not loop.name.startswith(NAME):
            continue
        # `rebuild` writes one Slice, one Scan and one Min into each body.
        inner = {node.op_type: node for node in ir.traversal.RecursiveGraphIterator(loop.attributes["body"].value)}
        if "Gemm" in inner and inner["Scan"].inputs[-1].is_initializer():
            yield GroupedProduct(
                rows=inner["Slice"].inputs[0],
                stack=inner["Scan"].inputs[-1],
                ends=inner["Min"].inputs[1],
                result=loop.outputs[0],
            )


def store_in_fp16(model: ir.Model) -> None:
    """Store the experts in fp16. The arithmetic stays in fp32, since its range cannot be watched inside a Loop."""
    for product in grouped_products(model):
        stack = product.stack
        stack.const_value = ir.tensor(stack.const_value.numpy().astype(np.float16), name=stack.name)
        stack.type = ir.TensorType(ir.DataType.FLOAT16)
        rebuild(product, [stack], _cast_and_multiply)


def rebuild(product: GroupedProduct, stored: Sequence[ir.Value], multiply: Multiply) -> None:
    """Replace a product by a Loop that works it out from the `stored` tensors, whose first axis is the experts."""
    graph = product.result.graph
    add = partial(append, graph)
    experts, width, _ = product.stack.shape
    one = int_vector(graph, 1)
    row_count = add("Shape", product.rows, end=1)
    starts = starts_of(graph, product.ends)

    most_rows = add("ReduceMax", add("Sub", product.ends, starts))
    all_shares = add("Mul", row_count, int_vector(graph, _SHARES_IN_A_TILE))
    shares = add("Div", all_shares, int_vector(graph, experts))
    tile_rows = add("Min", most_rows, add("Add", shares, int_vector(graph, _SPARE_ROWS)))
    # This is most_rows / tile_rows, rounded up.
    rounds = add("Add", add("Div", add("Sub", most_rows, one), tile_rows), one)

    empty_tile = _zeros(graph, tile_rows, width)
    scan_body = _scan_body(product.rows, stored, multiply, tile_rows, empty_tile)
    loop_body = _loop_body(product, starts, tile_rows, scan_body, stored)
    result = add("Loop", add("Squeeze", rounds), None, _zeros(graph, row_count, width), body=loop_body)
    _name_loop(result.producer(), f"{NAME}/{product.result.name}/{len(graph)}")
    product.replace(result)


def starts_of(graph: ir.Graph, ends: ir.Value) -> ir.Value:
    """Add nodes that give the first row of each expert, which is where the one before it ends."""
    zero = int_vector(graph, 0)
    all_but_last = append(graph, "Slice", ends, zero, int_vector(graph, -1))
    return append(graph, "Concat", zero, all_but_last, axis=0)


def _name_loop(loop: ir.Node, name: str) -> None:
    """Name a Loop, and each value in its body after it.

    ONNX Runtime refuses a name in a body that any value of the outer graph has, even a later one.
    """
    loop.name = name
    nodes = ir.traversal.RecursiveGraphIterator(loop.attributes["body"].value)
    values = [output for node in nodes for output in node.outputs]
    for number, value in enumerate(values):
        value.name = f"{name}/{number}"


def _loop_body(
    product: GroupedProduct, starts: ir.Value, tile_rows: ir.Value, scan_body: ir.Graph, stored: Sequence[ir.Value]
) -> ir.Graph:
    """Return one round: each expert's next tile is multiplied, and the real rows are written to their places."""
    result_shape = (None, product.stack.shape[1])
    graph = _subgraph("round", (_INT, ()), (_BOOL, ()), (_FLOAT, result_shape))
    add = partial(append, graph)
    round_number, keep_going, result_so_far = graph.inputs
    one = int_vector(graph, 1)

    tile_starts = add("Add", starts, add("Mul", round_number, tile_rows))
    tile_ends = add("Min", add("Add", tile_starts, tile_rows), product.ends)
    start_column = add("Unsqueeze", tile_starts, one)
    end_column = add("Unsqueeze", tile_ends, one)
    has_rows = add("Less", tile_starts, tile_ends)
    scanned = [has_rows, start_column, end_column, *stored]
    tiles = add("Scan", *scanned, body=scan_body, num_scan_inputs=len(scanned))

    # [experts, tile_rows]: where in the result each row of each tile belongs. Those past a tile's end are padding.
    places = add("Add", start_column, arange(graph, tile_rows))
    real = add("Transpose", add("NonZero", add("Less", places, end_column)))
    real_places = add("Unsqueeze", add("GatherND", places, real), one)
    real_rows = add("GatherND", tiles, real)
    result = add("ScatterND", result_so_far, real_places, real_rows)

    _add_output(graph, add("Identity", keep_going), _BOOL, ())
    _add_output(graph, result, _FLOAT, result_shape)
    return graph


def _scan_body(
    rows: ir.Value, stored: Sequence[ir.Value], multiply: Multiply, tile_rows: ir.Value, empty_tile: ir.Value
) -> ir.Graph:
    """Return the graph for one expert's tile, which is the product of its rows with zeros after it."""
    parts = [(tensor.dtype, tuple(tensor.shape)[1:]) for tensor in stored]
    graph = _subgraph("expert", (_BOOL, ()), (_INT, (1,)), (_INT, (1,)), *parts)
    has_rows, start, end, *weights = graph.inputs
    tile_shape = (None, None)

    run = _subgraph("run")
    zero = int_vector(run, 0)
    own_rows = append(run, "Slice", rows, start, end, zero)
    product = multiply(run, own_rows, *weights)
    missing_rows = append(run, "Sub", tile_rows, append(run, "Sub", end, start))
    padding = append(run, "Concat", zero, zero, missing_rows, zero, axis=0)
    _add_output(run, append(run, "Pad", product, padding), _FLOAT, tile_shape)

    skip = _subgraph("skip")
    _add_output(skip, append(skip, "Identity", empty_tile), _FLOAT, tile_shape)

    _add_output(graph, append(graph, "If", has_rows, then_branch=run, else_branch=skip), _FLOAT, tile_shape)
    return graph


def _multiply(graph: ir.Graph, rows: ir.Value, matrix: ir.Value) -> ir.Value:
    return append(graph, "Gemm", rows, matrix, transB=1)


def _cast_and_multiply(graph: ir.Graph, rows: ir.Value, matrix: ir.Value) -> ir.Value:
    return _multiply(graph, rows, append(graph, "Cast", matrix, to=_FLOAT))


def _zeros(graph: ir.Graph, height: ir.Value, width: int) -> ir.Value:
    shape = append(graph, "Concat", height, int_vector(graph, width), axis=0)
    return append(graph, "ConstantOfShape", shape)


def _subgraph(name: str, *inputs: tuple[ir.DataType, Sequence[int | None]]) -> ir.Graph:
    """Return an empty graph with inputs of these types and shapes."""
    ports = [ir.val(f"{name}_{index}", dtype, shape) for index, (dtype, shape) in enumerate(inputs)]
    return ir.Graph(ports, [], nodes=[], name=name)


def _add_output(graph: ir.Graph, value: ir.Value, dtype: ir.DataType, shape: Sequence[int | None]) -> None:
    value.type = ir.TensorType(dtype)
    value.shape = ir.Shape(shape)
    graph.outputs.append(value)
