"""Attention that writes its cache in place, where the caller gives it one buffer for past and present.

GroupQueryAttention gets the graph's own mask as its bias, and every row is told that it has all the columns. So padding
and windows work as they do in the fused graph, and so does a caller whose cache grows. RoPE stays outside it: in a
first step the kernel turns every row by the first row's positions, which is wrong under left padding.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from exportgate.core.errors import GateError
from exportgate.graphs.editing import append, constant, take_over, tidy
from exportgate.graphs.ports import PAST, is_replaced

# The kernel's widths of a head.
_MULTIPLE = 8


def write_in_place(model: Any) -> None:
    graph, add = model.graph, partial(append, model.graph)
    inputs = {value.name: value for value in graph.inputs}
    pasts = [value for name, value in inputs.items() if name.startswith(PAST) and not is_replaced(name)]
    layers = [node for node in graph if node.op_type == "Attention" and {*node.inputs[4:]} & {*pasts}]
    if not pasts or 2 * len(layers) != len(pasts) or not all(map(_fits, layers)):
        raise GateError(
            "its attention is not of a form that GroupQueryAttention has. Use onnx-fused, onnx-int8 or onnx-int4, "
            "which onnxruntime-genai runs with a growing cache."
        )

    def numbers(*values: int) -> Any:
        name = f"in place/{values}"
        return graph.initializers.get(name) or constant(graph, name, np.array(values))

    batch, total = (add("Shape", inputs["attention_mask"], start=axis, end=axis + 1) for axis in (0, 1))
    earlier = add("Sub", total, add("Shape", inputs["input_ids"], start=1, end=2))
    last = add("Cast", add("Expand", add("Sub", total, numbers(1)), batch), to=ir.DataType.INT32)
    length = add("Cast", add("Squeeze", total), to=ir.DataType.INT32)
    # A buffer's length no longer says how much is in it.
    for past in pasts:
        for node in [use.node for use in past.uses() if use.node.op_type == "Shape"]:
            sizes = [batch, numbers(past.shape[1]), earlier, numbers(past.shape[3])]
            wanted = sizes[node.attributes.get_int("start", 0) : node.attributes.get_int("end", 4)]
            take_over(node.outputs[0], add("Concat", *wanted, axis=0))
    for node in layers:
        query, key, value, mask, *cache = node.inputs
        given = {name: each.value for name, each in node.attributes.items()}
        settings = {"num_heads": given.pop("q_num_heads"), **given}
        fed = query, key, value, *cache, last, length, None, None, None, mask
        grouped = add("com.microsoft::GroupQueryAttention", *fed, **settings).producer()
        grouped.resize_outputs(3)
        for old, new in zip(node.outputs[1:], grouped.outputs[1:], strict=True):
            # Layers that share this one's cache read only what is filled.
            if readers := list(old.uses()):
                filled = add("Slice", new, numbers(0), total, numbers(2))
                for use in readers:
                    use.node.replace_input_with(use.idx, filled)
        for old, new in zip(node.outputs, grouped.outputs, strict=True):
            take_over(old, new)
    tidy(model)
    if any(use.node.op_type != "GroupQueryAttention" for past in pasts for use in past.uses()):
        raise GateError("more than its attention reads its cache, so that cannot be written in place. Use onnx-fused.")


def _fits(attention: Any) -> bool:
    mask, key, value = attention.inputs[3:]
    return mask is not None and key.shape[3] == value.shape[3] and not key.shape[3] % _MULTIPLE
