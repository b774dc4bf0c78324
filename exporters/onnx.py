"""`onnx`: the task's graphs, traced by torch.export. One decoder serves the prompt and every later step."""

from exportgate.graphs.module_outputs import write_modules
from exportgate.make.target import Job, Option, Target
from exportgate.runtimes.onnxruntime import OnnxRuntime


def export(job: Job) -> None:
    """Trace the checkpoint, and write its graphs with the names of its modules' outputs."""
    from exportgate.make.rewrites.saving import save
    from exportgate.make.tracing.exporting import make_graphs

    traced = make_graphs(job)
    save(traced.graphs, job.folder)
    write_modules(job.folder, traced.module_outputs)


ONNX = Target(
    name="onnx",
    export=export,
    runtime=OnnxRuntime(),
    options={
        "opset": Option(18, int, tuple(range(18, 25))),
        # The length of the example that is traced.
        "trace_length": Option(3, int),
        # Whether to trace every layer, and not one of each kind.
        "trace_whole": Option(False, bool),
        # Whether every expert runs for every token, so that the graph has no control flow.
        "dense_experts": Option(None, bool),
        # Whether a vision encoder that would drop the features of its padding keeps them, so that its shapes are fixed.
        "pad_image_features": Option(None, bool),
        "cache": Option(True, bool),
        # For a graph of one shape, with no cache: the batch size, and then each other free size, such as the length.
        "static_shape": Option(None, list),
    },
    requires=("onnx", "onnx-ir", "onnxscript"),
    extra="onnx",
)
TARGETS = [ONNX]
