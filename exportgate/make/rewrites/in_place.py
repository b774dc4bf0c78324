"""Attention that writes its cache in place, where the caller gives it one buffer for past and present.

Each Attention of a fused graph becomes ONNX Runtime's GroupQueryAttention. That gets the graph's own mask as its bias,
and every row is told that it has all the columns. So padding and windows work as they do in the fused graph, and so
does a caller whose cache grows. RoPE stays outside it: in a first step the kernel turns every row by the first row's
positions, which is wrong under left padding.

onnxscript 0.7.2's rule for GroupQueryAttention matches none of our graphs. It would also put RoPE inside the kernel,
drop the mask, and take each row's length from its positions, which leaves no way to mask padding.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from exportgate.core.errors import GateError
from exportgate.graphs.editing import append, constant, take_over, tidy
from exportgate.graphs.ports import PAST, is_replaced
from exportgate.make.rewrites.nodes import axis_size, nodes_of

# The kernel takes only heads whose size is a multiple of this.
_HEAD_SIZE_MULTIPLE = 8
# An Attention's inputs are the query, key, value and mask, and from this place on the past keys and values.
_FIRST_PAST_INPUT = 4


@dataclass(frozen=True)
class _StepSizes:
    """The sizes of one step, as values in the graph. They come from the mask, since a buffer's shape does not tell."""

    # Each is a vector of one int64.
    batch: ir.Value
    past_length: ir.Value
    total_length: ir.Value
    # The kernel's inputs of these names, in int32: each row's last column, and the total length as a scalar.
    seqlens_k: ir.Value
    total_sequence_length: ir.Value


def write_in_place(model: ir.Model) -> None:
    """Rewrite a fused graph's attention to write its cache in place, or raise a GateError that says why it cannot."""
    graph = model.graph
    pasts = [port for port in graph.inputs if port.name.startswith(PAST) and not is_replaced(port.name)]
    attentions = [node for node in nodes_of(graph, "Attention") if _reads_any(node, pasts)]
    each_past_has_its_attention = len(pasts) == 2 * len(attentions)
    if not pasts or not each_past_has_its_attention or not all(map(_fits_the_kernel, attentions)):
        raise GateError(
            "its attention is not of a form that GroupQueryAttention has. Use onnx-fused, onnx-int8 or onnx-int4, "
            "which onnxruntime-genai runs with a growing cache."
        )

    sizes = _step_sizes(graph)
    for past in pasts:
        _replace_shape_readers(graph, past, sizes)
    for attention in attentions:
        _replace_attention(graph, attention, sizes)
    tidy(model)

    if any(use.node.op_type != "GroupQueryAttention" for past in pasts for use in past.uses()):
        raise GateError("more than its attention reads its cache, so that cannot be written in place. Use onnx-fused.")


def _reads_any(attention: ir.Node, pasts: list[ir.Value]) -> bool:
    return any(value in pasts for value in attention.inputs[_FIRST_PAST_INPUT:])


def _fits_the_kernel(attention: ir.Node) -> bool:
    """Return whether an Attention has a mask, and keys and values of one head size that the kernel takes."""
    _, _, _, mask, past_key, past_value = attention.inputs
    head_size = past_key.shape[3]
    return mask is not None and head_size == past_value.shape[3] and head_size % _HEAD_SIZE_MULTIPLE == 0


def _step_sizes(graph: ir.Graph) -> _StepSizes:
    add = partial(append, graph)
    inputs = {port.name: port for port in graph.inputs}
    batch = axis_size(graph, inputs["attention_mask"], 0)
    total_length = axis_size(graph, inputs["attention_mask"], 1)
    new_length = axis_size(graph, inputs["input_ids"], 1)
    past_length = add("Sub", total_length, new_length)
    last_column = add("Sub", total_length, _vector(graph, 1))
    seqlens_k = add("Cast", add("Expand", last_column, batch), to=ir.DataType.INT32)
    total_sequence_length = add("Cast", add("Squeeze", total_length), to=ir.DataType.INT32)
    return _StepSizes(batch, past_length, total_length, seqlens_k, total_sequence_length)


def _replace_shape_readers(graph: ir.Graph, past: ir.Value, sizes: _StepSizes) -> None:
    """Give whatever asks for the cache's shape that of its filled part, and not that of the buffer."""
    _, heads, _, head_size = past.shape
    readers = [use.node for use in past.uses() if use.node.op_type == "Shape"]
    for reader in readers:
        filled_shape = [sizes.batch, _vector(graph, heads), sizes.past_length, _vector(graph, head_size)]
        start = reader.attributes.get_int("start", 0)
        end = reader.attributes.get_int("end", len(filled_shape))
        take_over(reader.outputs[0], append(graph, "Concat", *filled_shape[start:end], axis=0))


def _replace_attention(graph: ir.Graph, attention: ir.Node, sizes: _StepSizes) -> None:
    query, key, value, mask, past_key, past_value = attention.inputs
    attributes = {name: attribute.value for name, attribute in attention.attributes.items()}
    heads = attributes.pop("q_num_heads")
    # The kernel is not given RoPE's cosines, sines and positions.
    no_rope = [None, None, None]
    inputs = [query, key, value, past_key, past_value, sizes.seqlens_k, sizes.total_sequence_length, *no_rope, mask]
    grouped = append(graph, "com.microsoft::GroupQueryAttention", *inputs, num_heads=heads, **attributes).producer()
    grouped.resize_outputs(3)

    # Layers that share this one's cache must read only what is filled.
    for present, buffer in zip(attention.outputs[1:], grouped.outputs[1:], strict=True):
        uses = list(present.uses())
        if uses:
            filled = append(graph, "Slice", buffer, _vector(graph, 0), sizes.total_length, _vector(graph, 2))
            for use in uses:
                use.node.replace_input_with(use.idx, filled)
    for old, new in zip(attention.outputs, grouped.outputs, strict=True):
        take_over(old, new)


def _vector(graph: ir.Graph, *numbers: int) -> ir.Value:
    """Return a constant vector, which all the layers share."""
    name = f"in place/{numbers}"
    if name not in graph.initializers:
        constant(graph, name, np.array(numbers))
    return graph.initializers[name]
