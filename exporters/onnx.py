"""`onnx`: one graph for prompt and decode, traced by torch.export."""

from exportgate.modules import write_modules
from exportgate.runtimes.onnxruntime import OnnxRuntime
from exportgate.targets import Job, Option, Target
from exportgate.tasks import load_task


def export(job: Job) -> None:
    from exportgate.graphs.saving import save
    from exportgate.graphs.tracing import trace

    model, modules = trace(load_task(job.task).traceable(job.checkpoint, job.options), job.options["opset"])
    save({"model.onnx": model}, job.folder)
    write_modules(job.folder, modules)


ONNX = Target(
    name="onnx",
    export=export,
    runtime=OnnxRuntime(),
    options={
        "opset": Option(18, int, tuple(range(18, 25))),
        "trace_length": Option(3, int),
        "cache": Option(True, bool),
        "static_shape": Option(None, list),
    },
    requires=("onnx", "onnx-ir", "onnxscript"),
    extra="onnx",
)
TARGETS = [ONNX]
