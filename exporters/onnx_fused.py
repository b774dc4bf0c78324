"""`onnx-fused`: the graphs of `onnx`, with norms, RoPE and attention each as one operator."""

from exportgate.make.target import Job, Option, Target

from .onnx import ONNX


def export(job: Job) -> None:
    """Fuse each of the parent's graphs, and log what was fused."""
    from exportgate.make.deriving import apply_last_logits, edited
    from exportgate.make.rewrites.fused_experts import fuse_experts
    from exportgate.make.rewrites.fusing import fuse

    with edited(job) as models:
        for file, model in models.items():
            operators = fuse(model, job.options["opset"])
            expert_layers = fuse_experts(model)
            print(f"{file}: fused {dict(operators)} and {expert_layers} sets of experts")
    apply_last_logits(job)


# With this option, a causal model's graph gives logits for the last position only.
LAST_LOGITS = {"last_logits": Option(None, bool)}
FUSED = Target(
    name="onnx-fused",
    export=export,
    runtime=ONNX.runtime,
    parent=ONNX,
    options={"opset": Option(23, int, (23, 24)), **LAST_LOGITS},
)
TARGETS = [FUSED]
