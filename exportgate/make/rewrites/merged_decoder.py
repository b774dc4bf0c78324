"""Our decoder and its cross-attention graph as the one decoder that optimum drives. It reads their weight file."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append, constant, tidy
from exportgate.graphs.ports import PAST, PRESENT, is_cross

# optimum takes ports by their order: for each layer these, and then the next layer's.
_ORDER = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")


def merge_decoder(decoder: Path, cross: Path, merged: Path) -> None:
    model, first = ir.load(decoder), ir.load(cross).graph
    graph, states = model.graph, first.inputs.pop()
    for value in (*first.initializers.values(), *(value for node in first for value in node.outputs)):
        value.name = f"cross/{value.name}"
    for node in first:
        node.name = f"cross/{node.name}"
    for value in [first.initializers.pop(name) for name in list(first.initializers)]:
        graph.register_initializer(value)
    graph.opset_imports.update(first.opset_imports)
    pasts = {value.name: value for value in graph.inputs if value.name.startswith(PAST)}
    ports = {name: _loose(value) for name, value in pasts.items()}
    kept = [value.name.removeprefix("cross/").replace(PRESENT, PAST) for value in first.outputs]
    passed = [ir.node("Identity", [ports[name]]) for name in kept]
    for node, name in zip(passed, kept, strict=True):
        node.outputs[0].name, node.outputs[0].type = f"kept/{name}", ports[name].type
    later = ir.Graph([], [node.outputs[0] for node in passed], nodes=passed, name="later steps")
    cached = ir.val("use_cache_branch", ir.DataType.BOOL, [1])
    choice = append(graph, "If", cached, then_branch=later, else_branch=first).producer()
    choice.resize_outputs(len(kept))
    others, outputs = [value for value in graph.inputs if value.name not in pasts], list(graph.outputs)
    graph.inputs.clear()
    for name, past in pasts.items():
        if is_cross(name):
            outputs.append(fed := choice.outputs[kept.index(name)])
            fed.name, fed.type, fed.shape = name.replace(PAST, PRESENT), past.type, past.shape
        else:
            fed = _with_true_heads(graph, ports[name], past)
        past.replace_all_uses_with(fed)
    graph.inputs.extend([*others, states, *sorted(ports.values(), key=_place), cached])
    graph.outputs.clear()
    graph.outputs.extend([outputs[0], *sorted(outputs[1:], key=_place)])
    tidy(model)
    ir.save(model, merged)


def _loose(past: Any) -> Any:
    """For the first step optimum makes up empty tensors, whose other sizes it only guesses."""
    return ir.val(past.name, past.dtype, ["batch_size", *(f"{past.name} axis {axis}" for axis in (1, 2, 3))])


def _with_true_heads(graph: Any, port: Any, past: Any) -> Any:
    heads, width = (constant(graph, f"{past.name}/{axis}", np.array([past.shape[axis]])) for axis in (1, 3))
    batch, length = (append(graph, "Shape", port, start=axis, end=axis + 1) for axis in (0, 2))
    return append(graph, "Reshape", port, append(graph, "Concat", batch, heads, length, width, axis=0), allowzero=1)


def _place(port: Any) -> tuple[int, int]:
    _, layer, kind = port.name.split(".", 2)
    return int(layer), _ORDER.index(kind)
