"""Makes a decoder work out logits for the last position alone, which is all that a server reads."""

from pathlib import Path
from typing import Any

from exportgate.core.errors import GateError

# The name of the Slice that is put before the head.
NODE = "last position"
# Operators that may come after the head, and that act on each position by itself.
_AFTER_THE_HEAD = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")
# The Slice's start, end and axis.
_BOUNDS = (-1, 2**62, 1)


def keep_last_position(file: Path) -> None:
    """Rewrite a decoder's graph so that its head gets only the last position. The weights' file stays as it is."""
    import numpy as np
    import onnx_ir as ir

    from exportgate.graphs.editing import append, constant

    model = ir.load(file)
    graph = model.graph
    values = _from_logits_to_head(graph)
    head = values[-1].producer() if values else None
    if not head or head.op_type not in ("MatMul", "MatMulNBits") or len(values[0].shape) != 3:
        raise GateError("its logits do not come straight from one product, so `last_logits` cannot be had. Remove it.")
    bounds = [constant(graph, f"{NODE}/{number}", np.array([number])) for number in _BOUNDS]
    last = append(graph, "Slice", head.inputs[0], *bounds)
    last.producer().name = NODE
    head.replace_input_with(0, last)
    for value in values:
        if value.shape:
            # onnxruntime-genai reads from this size that there is only one position.
            value.shape = ir.Shape([value.shape[0], 1, *value.shape[2:]])
    graph.sort()
    ir.save(model, file)


def with_every_position(graph: Any) -> None:
    """Undo `keep_last_position` in a graph's protobuf, so that the checks can compare each position."""
    for node in graph.node:
        if node.name != NODE:
            continue
        node.op_type = "Identity"
        del node.input[1:]
        del graph.value_info[:]
        logits = next(value for value in graph.output if value.name == "logits")
        logits.type.tensor_type.ClearField("shape")


def _from_logits_to_head(graph: Any) -> list[Any]:
    """Return the logits, and each value before them back to the output of the head."""
    values = [value for value in graph.outputs if value.name == "logits"]
    while values and values[-1].producer().op_type in _AFTER_THE_HEAD:
        computed = [value for value in values[-1].producer().inputs if not value.is_initializer()]
        if not computed:
            break
        values.append(computed[0])
    return values
