"""Small helpers for reading and building ONNX nodes, which several rewrites share."""

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append

# As the end of a Slice, this means the end of the axis, however long that is.
TO_THE_END = 2**62


def made_by(value: ir.Value, operator: str) -> ir.Node | None:
    """Return the node that makes a value, if it is of this operator."""
    node = value.producer()
    if node is None or node.op_type != operator:
        return None
    return node


def sole_reader(value: ir.Value, operator: str) -> ir.Node | None:
    """Return the only node that reads a value's data, if it is of this operator. A graph's output has no such node."""
    if value.is_graph_output():
        return None
    readers = [use.node for use in value.uses() if use.node.op_type != "Shape"]
    if len(readers) != 1 or readers[0].op_type != operator:
        return None
    return readers[0]


def nodes_of(graph: ir.Graph, *operators: str) -> list[ir.Node]:
    """Return a graph's nodes of these operators, in a list that stays as it is while the graph is edited."""
    return [node for node in graph if node.op_type in operators]


def scalar_of(value: ir.Value) -> float | None:
    """Return the number that a value holds, if it is a constant of one element."""
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1:
        return None
    return float(tensor.numpy().item())


def axis_size(graph: ir.Graph, value: ir.Value, axis: int) -> ir.Value:
    """Add a node that gives the size of one axis of a value, as a vector of one element."""
    return append(graph, "Shape", value, start=axis, end=axis + 1)


def int_vector(graph: ir.Graph, *numbers: int) -> ir.Value:
    """Add a Constant node that gives a vector of int64. Unlike an initializer, it needs no name."""
    return append(graph, "Constant", value=ir.tensor(np.array(numbers, np.int64)))


def arange(graph: ir.Graph, size: ir.Value) -> ir.Value:
    """Add nodes that count from 0 up to `size`, which is a vector of one element."""
    zero = append(graph, "Constant", value=ir.tensor(np.array(0, np.int64)))
    one = append(graph, "Constant", value=ir.tensor(np.array(1, np.int64)))
    return append(graph, "Range", zero, append(graph, "Squeeze", size), one)
