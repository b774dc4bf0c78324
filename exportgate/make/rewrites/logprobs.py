"""Adds to a causal model's graph the log-probability that it gives each token of its input."""

from functools import partial

import numpy as np
import onnx_ir as ir

from exportgate.graphs.editing import append, constant
from exportgate.make.rewrites.nodes import TO_THE_END


def add_token_logprobs(graph: ir.Graph) -> None:
    """Add the output `token_logprobs`, [batch, length - 1], to a graph that has no cache."""
    add = partial(append, graph)
    ids = next(port for port in graph.inputs if port.name == "input_ids")
    logits = next(port for port in graph.outputs if port.name == "logits")

    def vector(number: int) -> ir.Value:
        return constant(graph, f"logprobs/{number}", np.array([number]))

    one = vector(1)
    vocabulary_axis = vector(2)
    zero = vector(0)
    last = vector(-1)
    end = vector(TO_THE_END)
    token_axis = one

    # The ids are rolled by one and the result is cut afterwards, so that at length 1 only the result is empty.
    after_first = add("Slice", ids, one, end, token_axis)
    first = add("Slice", ids, zero, one, token_axis)
    next_ids = add("Concat", after_first, first, axis=1)
    logprobs = add("LogSoftmax", logits, axis=-1)
    picked = add("GatherElements", logprobs, add("Unsqueeze", next_ids, vocabulary_axis), axis=2)
    result = add("Slice", add("Squeeze", picked, vocabulary_axis), zero, last, token_axis)

    batch, length = ids.shape
    result.name = "token_logprobs"
    result.type = logits.type
    result.shape = ir.Shape([batch, length - 1 if isinstance(length, int) else "sequence_length - 1"])
    graph.outputs.append(result)
