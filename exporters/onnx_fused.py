"""`onnx-fused`: the graphs of `onnx`, with norms, RoPE and attention each as one operator."""

from exportgate.make.target import Job, Option, Target

from .onnx import ONNX


def export(job: Job) -> None:
    from exportgate.make.deriving import edited, finish
    from exportgate.make.rewrites.fused_experts import fuse_experts
    from exportgate.make.rewrites.fusing import fuse

    with edited(job) as models:
        for name, model in models.items():
            print(f"{name}: fused {dict(fuse(model, job.options['opset']))} and {fuse_experts(model)} sets of experts")
    finish(job)


LAST_LOGITS = {"last_logits": Option(None, bool)}
TARGETS = [
    Target("onnx-fused", export, ONNX.runtime, ONNX, options={"opset": Option(23, int, (23, 24)), **LAST_LOGITS})
]
