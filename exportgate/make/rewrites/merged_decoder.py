"""Joins our decoder and its cross-attention graph into the one "merged" decoder that optimum drives.

The merged graph has an If on `use_cache_branch`. In the first step it works out cross-attention's keys and values from
the encoder's states, and in later steps it passes on those that it is given. It reads the two graphs' weight file.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append, constant, tidy
from exportgate.graphs.ports import PAST, PRESENT, is_cross
from exportgate.make.rewrites.nodes import axis_size

# optimum takes the cache's ports by their order: for each layer these, and then the next layer's.
_PORT_ORDER = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
_CROSS_PREFIX = "cross/"


def merge_decoder(decoder: Path, cross: Path, merged: Path) -> None:
    """Read the files `decoder` and `cross`, and write the file `merged`."""
    model = ir.load(decoder)
    graph = model.graph
    first_step = ir.load(cross).graph
    encoder_states = first_step.inputs.pop()
    _make_subgraph(first_step, graph)

    old_pasts = {port.name: port for port in graph.inputs if port.name.startswith(PAST)}
    new_pasts = {name: _with_free_sizes(port) for name, port in old_pasts.items()}
    cross_names = [port.name.removeprefix(_CROSS_PREFIX).replace(PRESENT, PAST) for port in first_step.outputs]
    later_steps = _passing_on([new_pasts[name] for name in cross_names])
    use_cache = ir.val("use_cache_branch", ir.DataType.BOOL, [1])
    branch = append(graph, "If", use_cache, then_branch=later_steps, else_branch=first_step).producer()
    branch.resize_outputs(len(cross_names))

    other_inputs = [port for port in graph.inputs if port.name not in old_pasts]
    logits, *presents = graph.outputs
    graph.inputs.clear()
    for name, past in old_pasts.items():
        if is_cross(name):
            replacement = branch.outputs[cross_names.index(name)]
            replacement.name = name.replace(PAST, PRESENT)
            replacement.type = past.type
            replacement.shape = past.shape
            presents.append(replacement)
        else:
            replacement = _reshaped_like(graph, new_pasts[name], past)
        past.replace_all_uses_with(replacement)

    graph.inputs.extend([*other_inputs, encoder_states, *sorted(new_pasts.values(), key=_optimum_order), use_cache])
    graph.outputs.clear()
    graph.outputs.extend([logits, *sorted(presents, key=_optimum_order)])
    tidy(model)
    ir.save(model, merged)


def _make_subgraph(inner: ir.Graph, outer: ir.Graph) -> None:
    """Rename all that is in `inner` so that no name clashes with one in `outer`, and move its weights there."""
    weights = list(inner.initializers.values())
    for weight in weights:
        weight.name = _CROSS_PREFIX + weight.name
    for node in inner:
        node.name = f"{_CROSS_PREFIX}{node.name}"
        for output in node.outputs:
            output.name = _CROSS_PREFIX + output.name
    for weight in weights:
        inner.initializers.pop(weight.name)
        outer.register_initializer(weight)
    outer.opset_imports.update(inner.opset_imports)


def _passing_on(ports: list[ir.Value]) -> ir.Graph:
    """Return a branch that gives these ports' values as they are."""
    nodes = []
    for port in ports:
        node = ir.node("Identity", [port])
        node.outputs[0].name = f"kept/{port.name}"
        node.outputs[0].type = port.type
        nodes.append(node)
    return ir.Graph([], [node.outputs[0] for node in nodes], nodes=nodes, name="later steps")


def _with_free_sizes(past: ir.Value) -> ir.Value:
    """Return a port like `past` with no fixed size. optimum only guesses those of its first step's empty tensors."""
    sizes = [f"{past.name} axis {axis}" for axis in (1, 2, 3)]
    return ir.val(past.name, past.dtype, ["batch_size", *sizes])


def _reshaped_like(graph: ir.Graph, port: ir.Value, past: ir.Value) -> ir.Value:
    """Return `port` with the true number and size of heads, which are those of `past`."""
    heads = constant(graph, f"{past.name}/1", np.array([past.shape[1]]))
    head_size = constant(graph, f"{past.name}/3", np.array([past.shape[3]]))
    batch = axis_size(graph, port, 0)
    length = axis_size(graph, port, 2)
    shape = append(graph, "Concat", batch, heads, length, head_size, axis=0)
    return append(graph, "Reshape", port, shape, allowzero=1)


def _optimum_order(port: ir.Value) -> tuple[int, int]:
    """Return the key that sorts the cache's ports into optimum's order."""
    _, layer, kind = port.name.split(".", 2)
    return int(layer), _PORT_ORDER.index(kind)
