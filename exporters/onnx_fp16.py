"""`onnx-fp16`: mixed precision. Inputs and logits keep their types; the cache is fp16."""

from exportgate.precision import Precision
from exportgate.targets import Job, Target

from .onnx import ONNX


def export(job: Job) -> None:
    from exportgate.graphs.deriving import edited
    from exportgate.graphs.half import to_half

    with edited(job) as model:
        to_half(model)


FP16 = Target("onnx-fp16", export, ONNX.runtime, ONNX, precision=Precision.claimed("fp16"), extra="onnx")
TARGETS = [FP16]
