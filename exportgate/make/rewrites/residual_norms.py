"""Each residual sum and the norm after it as one of ONNX Runtime's own operators, which it does not fuse by itself.

onnxscript 0.7.2's rule for this matches SimplifiedLayerNormalization only, and not opset 23's RMSNormalization.
"""

import onnx_ir as ir

from exportgate.graphs.editing import append, take_over, tidy
from exportgate.make.rewrites.nodes import made_by, nodes_of


def fuse_residual_norms(model: ir.Model) -> None:
    """Replace each RMSNormalization of a residual sum, and that sum, by SkipSimplifiedLayerNormalization."""
    for norm in nodes_of(model.graph, "RMSNormalization"):
        total, weight = norm.inputs
        addition = made_by(total, "Add")
        if addition is None or not _adds_hidden_states(addition) or total.is_graph_output():
            continue
        epsilon = norm.attributes.get_float("epsilon")
        operator = "com.microsoft::SkipSimplifiedLayerNormalization"
        fused = append(model.graph, operator, *addition.inputs, weight, epsilon=epsilon).producer()
        fused.resize_outputs(4)
        normalised, _mean, _inverse_deviation, new_total = fused.outputs
        take_over(norm.outputs[0], normalised)
        take_over(total, new_total)
    tidy(model)


def _adds_hidden_states(addition: ir.Node) -> bool:
    """Return whether both terms are [batch, length, hidden size], as opposed to one being a bias."""
    first, second = (list(term.shape or ()) for term in addition.inputs)
    return len(first) == 3 and first == second
