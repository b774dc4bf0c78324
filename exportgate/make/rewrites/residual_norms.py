"""Each residual sum and the norm after it as one of ONNX Runtime's own operators, which it does not fuse by itself."""

from typing import Any

from exportgate.graphs.editing import append, take_over, tidy
from exportgate.make.rewrites.patterns import made_by


def add_inside_norms(model: Any) -> None:
    for norm in [node for node in model.graph if node.op_type == "RMSNormalization"]:
        total, weight = norm.inputs
        residual = made_by(total, "Add")
        shapes = [list(value.shape or ()) for value in residual.inputs] if residual else []
        if shapes and shapes[0] == shapes[1] and len(shapes[0]) == 3 and not total.is_graph_output():
            operator, epsilon = "com.microsoft::SkipSimplifiedLayerNormalization", norm.attributes.get_float("epsilon")
            fused = append(model.graph, operator, *residual.inputs, weight, epsilon=epsilon)
            fused.producer().resize_outputs(4)
            take_over(norm.outputs[0], fused)
            take_over(total, fused.producer().outputs[3])
    tidy(model)
